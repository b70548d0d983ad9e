"""A digest of every byte of a model's tensors, which does not depend on where they are stored or in how many parts."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from treadle.workers.files.digest_notes import recall_digest, remember_digest
from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.sources.conversion_cache import cache_folder
from treadle.workers.protocol.errors import ModelError

BLOCK_BYTES = 4 << 20  # Blocks are hashed apart, so that all cores can share the work.
MAX_THREADS = 32
LEAST_REMEMBERED_BYTES = 32 << 20  # A smaller model is hashed in a few milliseconds.


def weights_digest(file: ModelFile) -> str:
    """The tensors' SHA-256, in hex. It is cached on disk for as long as the model's files are untouched."""
    stamps = repr(list(file.stamps.values()))
    notes_folder = cache_folder() / "weight-digests-v1"
    if remembered := recall_digest(notes_folder, file.path, stamps):
        return remembered

    digest = _hash_tensors(file)
    file.check_unchanged()
    if file.size_bytes >= LEAST_REMEMBERED_BYTES:
        remember_digest(notes_folder, file.path, stamps, digest)
    return digest


def _hash_tensors(file: ModelFile) -> str:
    tensors = sorted(file.tensors.values(), key=lambda tensor: tensor.name)
    digest = hashlib.sha256(repr([(tensor.name, tensor.type, tensor.shape) for tensor in tensors]).encode())
    blocks = [(tensor, start_bytes) for tensor in tensors for start_bytes in range(0, tensor.size_bytes, BLOCK_BYTES)]
    with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0))), "digest") as threads:
        for block_digest in threads.map(_hash_block, blocks):
            digest.update(block_digest)
    return digest.hexdigest()


def _hash_block(block: tuple[TensorInfo, int]) -> bytes:
    """The digest of one block, which is given as a tensor and an offset within it."""
    tensor, start_bytes = block
    size_bytes = min(BLOCK_BYTES, tensor.size_bytes - start_bytes)
    return hashlib.sha256(_read_range(tensor.path, tensor.offset_bytes + start_bytes, size_bytes)).digest()


def _read_range(path: Path, offset_bytes: int, size_bytes: int) -> bytes:
    """Read part of a file. It is not mapped, since a mapped file that is cut short would kill the process."""
    try:
        with path.open("rb") as stream:
            stream.seek(offset_bytes)
            return stream.read(size_bytes)
    except OSError as error:
        raise ModelError(f"{path} can no longer be read: {error.strerror}") from None
