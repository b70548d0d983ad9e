"""Files' SHA-256, each worked out once and remembered for as long as the file is untouched."""

import hashlib
import os
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.workers.files.private_files import make_private_folder, open_private
from treadle.workers.files.sources.conversion_cache import cache_folder

BLOCK_BYTES = 8 << 20

# Size, inode, and the times of the last write and change. No copy has them all, and a shared volume shows the same.
Stamp = tuple[int, int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def absorb(descriptor: int, digest: Any) -> Generator[int, None, int]:
    """Feed a whole file to the digest. Yields, and then returns, the bytes so far."""
    done_bytes = 0
    while block := os.pread(descriptor, BLOCK_BYTES, done_bytes):
        digest.update(block)
        done_bytes += len(block)
        yield done_bytes
    return done_bytes


def digest_of(path: Path, descriptor: int) -> Generator[int, None, str]:
    """Yields the bytes read so far."""
    stamp = stamp_of(os.fstat(descriptor))
    with suppress(OSError, ValueError):
        known, _, text = _note(path).read_text().partition("\n")
        if known == repr(stamp) and len(bytes.fromhex(text)) == 32:
            return text
    digest = hashlib.sha256()
    yield from absorb(descriptor, digest)
    remember(path, stamp, digest.hexdigest())
    return digest.hexdigest()


def remember(path: Path, stamp: Stamp, digest: str) -> None:
    with suppress(OSError):  # it only saves time
        make_private_folder(notes_folder())
        with open(_note(path), "w", opener=open_private) as note:
            note.write(f"{stamp!r}\n{digest}")


def notes_folder() -> Path:
    return cache_folder() / "digests-v1"


def _note(path: Path) -> Path:
    return notes_folder() / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
