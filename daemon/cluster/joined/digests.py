"""The SHA-256 of whole files, worked out a block at a time so that the caller can report progress."""

import hashlib
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple, Self

from treadle.workers.files.digest_notes import recall_digest, remember_digest
from treadle.workers.files.sources.conversion_cache import cache_folder

BLOCK_BYTES = 8 << 20


class FileIdentity(NamedTuple):
    """Tells a file from its copies and its later versions. On a shared volume, it is the same on every machine."""

    size_bytes: int
    inode: int
    modified_ns: int
    changed_ns: int  # moves too when the file is deleted, renamed or given another mode

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def stamp(self) -> str:
        """This identity as text, which `digest_notes.py` stores beside the file's digest."""
        return repr(tuple(self))

    def was_written_since(self, earlier: Self) -> bool:
        return self._replace(changed_ns=earlier.changed_ns) != earlier


def notes_folder() -> Path:
    return cache_folder() / "digests-v1"


def feed_file(descriptor: int, digest: Any) -> Generator[int, None, int]:
    """Feed a whole file to a hashlib object. Yields the bytes read so far, and returns the total."""
    done_bytes = 0
    while block := os.pread(descriptor, BLOCK_BYTES, done_bytes):
        digest.update(block)
        done_bytes += len(block)
        yield done_bytes
    return done_bytes


def file_digest(path: Path, descriptor: int) -> Generator[int, None, str]:
    """Return an open file's SHA-256 in hex. Unless that is remembered, it reads the file, yielding the bytes so far."""
    stamp = FileIdentity.of(os.fstat(descriptor)).stamp
    if remembered := recall_digest(notes_folder(), path, stamp):
        return remembered
    digest = hashlib.sha256()
    yield from feed_file(descriptor, digest)
    remember_digest(notes_folder(), path, stamp, digest.hexdigest())
    return digest.hexdigest()
