"""The SHA-256 of files, worked out a block at a time so that the caller can report progress."""

import hashlib
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple, Self

from treadle.workers.files.digest_notes import recall_digest, remember_digest
from treadle.workers.files.sources.conversion_cache import cache_folder

BLOCK_BYTES = 8 << 20

Holes = tuple[range, ...]  # the bytes of a file that are left out, in order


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


def next_block(holes: Holes, offset_bytes: int, max_bytes: int = BLOCK_BYTES) -> range:
    """Return the first bytes from an offset on that lie together outside the holes. They may pass the file's end."""
    for hole in holes:
        if offset_bytes < hole.start:
            return range(offset_bytes, min(offset_bytes + max_bytes, hole.start))
        offset_bytes = max(offset_bytes, hole.stop)
    return range(offset_bytes, offset_bytes + max_bytes)


def feed_file(descriptor: int, digest: Any, holes: Holes = ()) -> Generator[int, None, int]:
    """Feed a file to a hashlib object, without its holes. Yields each offset reached, and returns the last."""
    done_bytes = 0
    while True:
        wanted = next_block(holes, done_bytes, BLOCK_BYTES)
        block = os.pread(descriptor, len(wanted), wanted.start)
        if not block:
            return done_bytes
        digest.update(block)
        done_bytes = wanted.start + len(block)
        yield done_bytes


def file_digest(path: Path, descriptor: int, holes: Holes = ()) -> Generator[int, None, str]:
    """Return an open file's SHA-256 in hex. Unless that is remembered, it reads the file, yielding the bytes so far."""
    stamp = FileIdentity.of(os.fstat(descriptor)).stamp
    if remembered := recall_digest(notes_folder(), note_name(path, holes), stamp):
        return remembered
    digest = hashlib.sha256()
    yield from feed_file(descriptor, digest, holes)
    remember_digest(notes_folder(), note_name(path, holes), stamp, digest.hexdigest())
    return digest.hexdigest()


def note_name(path: Path, holes: Holes) -> Path:
    """The name under which a digest is remembered. Each set of holes has its own."""
    return path.with_name(f"{path.name} without {holes}") if holes else path
