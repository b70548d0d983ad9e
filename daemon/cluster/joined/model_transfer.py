"""The daemon's end of sending its model to a node. The node's end is in model_cache.py."""

import os
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from treadle.daemon.cluster.joined.digests import FileIdentity, Holes, file_digest, next_block
from treadle.daemon.cluster.joined.model_cache import TransferPart, TransferRequest
from treadle.daemon.cluster.joined.progress import map_progress
from treadle.workers.files.gguf.model_file import part_names
from treadle.workers.protocol.errors import ModelError

CHUNK_BYTES = 8 << 20


class ModelSender:
    """Answers nodes' `TransferRequest`s, on any number of threads.

    It holds the model's files open, so a file that is deleted or replaced while the daemon runs is sent as it was.
    """

    def __init__(self, model: Path) -> None:
        paths = [model.with_name(name) for name in part_names(model.name)]
        if not all(path.exists() for path in paths):  # Its name only looks like a part's.
            paths = [model]
        self._descriptors = [os.open(path, os.O_RDONLY) for path in paths]
        # An open file would keep its room on the disk after its model has been unloaded and deleted.
        self.close = weakref.finalize(self, _close_all, self._descriptors)
        self.parts = [
            TransferPart(path, FileIdentity.of(os.fstat(descriptor)))
            for path, descriptor in zip(paths, self._descriptors, strict=True)
        ]
        self.size_bytes = sum(part.size_bytes for part in self.parts)
        self._forget_digests()

    def _forget_digests(self) -> None:
        self._digests: list[str] = []  # of the parts that are hashed so far
        self._hashing: Iterator[float] | None = None
        self._hashing_lock = threading.Lock()

    @property
    def wanted_bytes(self) -> int:
        return sum(part.wanted_bytes for part in self.parts)

    def without(self, holes_by_path: Mapping[Path, Holes]) -> Self:
        """Return a sender of the same open files that leaves out these holes. This one must outlive it."""
        sender = copy(self)
        sender.parts = [replace(part, holes=holes_by_path.get(part.path.absolute(), ())) for part in self.parts]
        sender._forget_digests()
        return sender

    def digests(self) -> Generator[float, None, list[str]]:
        """Return each part's SHA-256, yielding the progress from 0 to 1. All callers share one pass over the files."""
        while len(self._digests) < len(self.parts):
            with self._hashing_lock:
                hashing = self._hashing or self._hash_remaining_parts()
                self._hashing = None  # so that a pass which raises is begun again
                progress = next(hashing, 1.0)
                self._hashing = hashing
            yield progress
        return self._digests

    def chunk(self, request: TransferRequest) -> bytes:
        self._check_unwritten(request.part_index)
        wanted = next_block(self.parts[request.part_index].holes, request.offset_bytes, CHUNK_BYTES)
        return os.pread(self._descriptors[request.part_index], len(wanted), wanted.start)

    def progress(self, part_index: int, offset_bytes: int) -> float:
        """The share of the whole model that lies before this position."""
        earlier_bytes = sum(part.size_bytes for part in self.parts[:part_index])
        return (earlier_bytes + offset_bytes) / self.size_bytes

    def _hash_remaining_parts(self) -> Iterator[float]:
        for index in range(len(self._digests), len(self.parts)):
            self._check_unwritten(index)
            reading = file_digest(self.parts[index].path, self._descriptors[index], self.parts[index].holes)
            digest = yield from map_progress(reading, partial(self.progress, index))
            self._check_unwritten(index)
            self._digests.append(digest)

    def _check_unwritten(self, index: int) -> None:
        part = self.parts[index]
        if FileIdentity.of(os.fstat(self._descriptors[index])).was_written_since(part.identity):
            raise ModelError(f"{part.path} has been written to since the daemon started: restart the daemon")


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
