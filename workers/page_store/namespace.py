"""The digest of all that a page's bits depend on, besides its own key. Workers share pages only if theirs agree.

A page's own key (kv_cache/page_pool.py) covers its tokens and images, the tenant, the salt and the adapters.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from hashlib import blake2b
from pathlib import Path

import numpy as np

from treadle import __version__, kernels
from treadle.kernels.cpu.library import library_path
from treadle.workers import models
from treadle.workers.protocol.status import WorkerStatus

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")


def store_namespace(fingerprint: str, status: WorkerStatus, page_bytes: Sequence[int]) -> bytes:
    """`fingerprint` covers the weights, the projector, the KV types and RoPE. `status` is that of a ready worker.

    `page_bytes` has the size of a page in each cache group, which an MTP head's hidden states add to.
    """
    return blake2b(repr([fingerprint, status.kind, list(page_bytes), _build_digest()]).encode()).digest()


@cache
def _build_digest() -> str:
    """Identify the code that computes K and V. Two builds of one release may differ, and NumPy makes RoPE's tables."""
    digest = blake2b(f"{__version__} {np.__version__}".encode())
    for path in [Path(library_path()), *_sources([*kernels.__path__, *models.__path__])]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _sources(folders: Iterable[str]) -> list[Path]:
    return [path for folder in folders for path in sorted(Path(folder).rglob("*")) if path.suffix in _SOURCE_SUFFIXES]
