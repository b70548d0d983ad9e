"""A node's way to the daemon's model: the same file, an equal one, a cached copy, or a new copy. It knows no Ray.

`obtain` works in short steps, and between them yields what it wants from the daemon, whose `Offer` answers.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from treadle.daemon.cluster.joined.digests import Stamp, absorb, digest_of, notes_folder, remember, stamp_of
from treadle.workers.files.private_files import make_private, make_private_folder, open_private
from treadle.workers.files.sources.conversion_cache import cache_folder
from treadle.workers.memory.planner import show_bytes
from treadle.workers.protocol.errors import ModelError

T = TypeVar("T")

VERSION = 1
SYNC_BYTES = 128 << 20  # so that no one step has gigabytes to flush
TURN_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Part:
    path: Path  # on the daemon's machine
    stamp: Stamp

    @property
    def size_bytes(self) -> int:
        return self.stamp[0]


@dataclass(frozen=True, slots=True)
class Want:
    what: Literal["digests", "chunk", "time"]  # answered with each part's SHA-256, with bytes, and with None
    part: int = 0
    offset_bytes: int = 0  # how far it has come in that part


Steps = Generator[Want, Any, T]


def obtain(parts: Sequence[Part]) -> Steps[Path]:
    """Returns the folder that holds every part under its own name."""
    copies = cache_folder() / f"models-v{VERSION}"
    make_private(copies)
    make_private(notes_folder())
    stamps = [_stamp(part.path) for part in parts]
    if stamps == [part.stamp for part in parts]:
        return parts[0].path.parent
    digests: list[str] = yield Want("digests")
    for index, part in enumerate(parts):
        if not (yield from _holds(part.path, index, part, digests[index])):
            break
    else:
        return parts[0].path.parent
    folder = copies / hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]
    try:
        yield from _fill(folder, parts, digests)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ModelError(f"{folder} cannot be written ({error.strerror}): set TREADLE_CACHE there") from None
        size = show_bytes(sum(part.size_bytes for part in parts))
        raise ModelError(
            f"the disk of {cache_folder()} has no room for the model's {size}: free some, or set TREADLE_CACHE there"
        ) from None
    return folder


def _fill(folder: Path, parts: Sequence[Part], digests: Sequence[str]) -> Steps[None]:
    make_private_folder(folder.parent)
    make_private_folder(folder)
    targets = [folder / part.path.name for part in parts]
    with open(folder / "lock", "w", opener=open_private) as lock:
        while not _take(lock):  # another worker of this node is fetching it
            time.sleep(TURN_SECONDS)
            index = next((index for index, target in enumerate(targets) if not target.exists()), 0)
            yield Want("time", index, _size(_draft(targets[index])))
        for index, (part, target) in enumerate(zip(parts, targets, strict=True)):
            if (yield from _holds(target, index, part, digests[index])):
                continue
            target.unlink(missing_ok=True)
            try:
                held_bytes = sum(_size(each) + _size(_draft(each)) for each in targets)
                if sum(each.size_bytes for each in parts) - held_bytes > shutil.disk_usage(folder).free:
                    raise OSError(errno.ENOSPC, "full")
                yield from _fetch(target, index, part, digests[index])
            except (OSError, ModelError):
                _draft(target).unlink(missing_ok=True)
                raise


def _fetch(target: Path, index: int, part: Part, expected: str) -> Steps[None]:
    """It goes on where an interrupted transfer stopped, and only a checked file gets the target's name."""
    digest = hashlib.sha256()
    with open(_draft(target), "a+b", opener=open_private) as file:
        done_bytes = synced_bytes = kept_bytes = yield from _taking_time(index, absorb(file.fileno(), digest))
        while done_bytes < part.size_bytes and (chunk := (yield Want("chunk", index, done_bytes))):
            digest.update(chunk)
            done_bytes += file.write(chunk)
            if done_bytes >= min(synced_bytes + SYNC_BYTES, part.size_bytes):
                file.flush()
                os.fsync(file.fileno())
                synced_bytes = done_bytes
    if digest.hexdigest() != expected:
        if kept_bytes:  # a machine that lost power may have kept the draft's length, but not its last bytes
            _draft(target).unlink()
            return (yield from _fetch(target, index, part, expected))
        raise ModelError(f"the copy of {target.name} does not have the original's SHA-256, and was deleted")
    _draft(target).replace(target)
    remember(target, stamp_of(target.stat()), expected)


def _holds(path: Path, index: int, part: Part, expected: str) -> Steps[bool]:
    if _size(path) == part.size_bytes:
        with suppress(OSError), path.open("rb") as file:
            return (yield from _taking_time(index, digest_of(path, file.fileno()))) == expected
    return False


def _taking_time(index: int, reading: Generator[int, None, T]) -> Steps[T]:
    try:
        while True:
            yield Want("time", index, next(reading))
    except StopIteration as end:
        result: T = end.value
        return result


def _take(lock: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _draft(target: Path) -> Path:
    return target.with_name(f"{target.name}.partial")


def _size(path: Path) -> int:
    return stamp[0] if (stamp := _stamp(path)) else 0


def _stamp(path: Path) -> Stamp | None:
    with suppress(OSError):
        return stamp_of(path.stat()) if os.access(path, os.R_OK) else None
    return None
