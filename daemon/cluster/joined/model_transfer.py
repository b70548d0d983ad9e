"""The daemon's end of `stock.obtain`: its model's files, held open, for any number of threads to read."""

import os
import threading
from collections.abc import Generator, Iterator
from pathlib import Path

from treadle.daemon.cluster.joined.digests import digest_of, stamp_of
from treadle.daemon.cluster.joined.model_cache import Part, Want
from treadle.workers.files.gguf.model_file import part_names
from treadle.workers.protocol.errors import ModelError

CHUNK_BYTES = 8 << 20


class Offer:
    """A file that is deleted or replaced while the daemon runs is still given as it was."""

    def __init__(self, model: Path) -> None:
        paths = [model.with_name(name) for name in part_names(model.name)]
        paths = paths if all(path.exists() for path in paths) else [model]  # its name only looks like a part's
        self._descriptors = [os.open(path, os.O_RDONLY) for path in paths]
        self.parts = [Part(path, stamp_of(os.fstat(each))) for path, each in zip(paths, self._descriptors, strict=True)]
        self.size_bytes = sum(part.size_bytes for part in self.parts)
        self._digests: list[str] = []
        self._hashing: Iterator[float] | None = None
        self._lock = threading.Lock()

    def digests(self) -> Generator[float, None, list[str]]:
        """Yields its progress. All who ask take turns at one pass over the files."""
        while len(self._digests) < len(self.parts):
            with self._lock:
                hashing, self._hashing = self._hashing or self._hash(), None  # one that raises is begun again
                progress, self._hashing = next(hashing, 1.0), hashing
            yield progress
        return self._digests

    def chunk(self, want: Want) -> bytes:
        self._check(want.part)
        return os.pread(self._descriptors[want.part], CHUNK_BYTES, want.offset_bytes)

    def progress(self, want: Want) -> float:
        return (sum(part.size_bytes for part in self.parts[: want.part]) + want.offset_bytes) / self.size_bytes

    def _hash(self) -> Iterator[float]:
        for index in range(len(self._digests), len(self.parts)):
            self._check(index)
            reading = digest_of(self.parts[index].path, self._descriptors[index])
            try:
                while True:
                    yield self.progress(Want("time", index, next(reading)))
            except StopIteration as end:
                self._check(index)
                self._digests.append(end.value)

    def _check(self, index: int) -> None:
        part = self.parts[index]
        if stamp_of(os.fstat(self._descriptors[index]))[:3] != part.stamp[:3]:
            raise ModelError(f"{part.path} has been written to since the daemon started: restart the daemon")
