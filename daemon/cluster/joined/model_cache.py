"""How a node gets the daemon's model. Nothing here uses Ray.

In order, a node tries the daemon's own file, an equal file at the same path, a cached copy, and a new copy. The copy
for a pipeline's stage is a sparse file, with holes where the other stages' tensors would be.

`obtain_model` works in short steps. Between them it yields a `TransferRequest`, which the daemon's `ModelSender`
answers.
"""

import errno
import hashlib
import os
import shutil
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from treadle.daemon.cluster.joined.digests import (
    FileIdentity,
    Holes,
    feed_file,
    file_digest,
    next_block,
    note_name,
    notes_folder,
)
from treadle.daemon.cluster.joined.progress import map_progress
from treadle.workers.files.digest_notes import remember_digest
from treadle.workers.files.private_files import make_private_folder, make_tree_private, open_private, try_lock
from treadle.workers.files.sources.conversion_cache import cache_folder
from treadle.workers.memory.size_text import format_size
from treadle.workers.protocol.errors import ModelError

T = TypeVar("T")

FORMAT_VERSION = 1
SYNC_BYTES = 128 << 20  # so that no one step has gigabytes to flush
LOCK_POLL_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class TransferPart:
    """One of the model's GGUF files, as it is on the daemon's machine."""

    path: Path
    identity: FileIdentity
    holes: Holes = ()  # what the node has no use for, and what its digest leaves out

    @property
    def size_bytes(self) -> int:
        return self.identity.size_bytes

    @property
    def wanted_bytes(self) -> int:
        return self.wanted_bytes_before(self.size_bytes)

    def wanted_bytes_before(self, offset_bytes: int) -> int:
        return offset_bytes - sum(len(range(hole.start, min(hole.stop, offset_bytes))) for hole in self.holes)


@dataclass(frozen=True, slots=True)
class TransferRequest:
    """What a node needs from the daemon for its next step, and how far it has come."""

    kind: Literal[
        "digests",  # answered with each part's SHA-256
        "chunk",  # answered with the part's bytes from the offset
        "progress",  # answered with None: the node only needs more time
    ]
    part_index: int = 0
    offset_bytes: int = 0


TransferSteps = Generator[TransferRequest, Any, T]


def obtain_model(parts: Sequence[TransferPart]) -> TransferSteps[Path]:
    """Return a folder on this machine that holds every part under its own name, fetching them if need be."""
    copies_folder = cache_folder() / f"models-v{FORMAT_VERSION}"
    make_tree_private(copies_folder)  # Older releases left these readable by all.
    make_tree_private(notes_folder())

    daemons_folder = parts[0].path.parent
    if all(_identity(part.path) == part.identity for part in parts):
        return daemons_folder
    digests: list[str] = yield TransferRequest("digests")
    if (yield from _has_equal_files_at_same_paths(parts, digests)):
        return daemons_folder

    folder = copies_folder / hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]
    try:
        yield from _fill_folder(folder, parts, digests)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ModelError(f"{folder} cannot be written ({error.strerror}): set TREADLE_CACHE there") from None
        size = format_size(sum(part.wanted_bytes for part in parts))
        raise ModelError(
            f"the disk of {cache_folder()} has no room for the model's {size}: free some, or set TREADLE_CACHE there"
        ) from None
    return folder


def _has_equal_files_at_same_paths(parts: Sequence[TransferPart], digests: Sequence[str]) -> TransferSteps[bool]:
    for index, part in enumerate(parts):
        if not (yield from _is_copy_of_part(part.path, index, part, digests[index])):
            return False
    return True


def _fill_folder(folder: Path, parts: Sequence[TransferPart], digests: Sequence[str]) -> TransferSteps[None]:
    """Fetch the parts that the folder lacks, or holds damaged."""
    make_private_folder(folder.parent)
    make_private_folder(folder)
    targets = [folder / part.path.name for part in parts]
    with open(folder / "lock", "w", opener=open_private) as lock:
        while not try_lock(lock.fileno()):  # Another worker of this node is fetching the parts, so report its progress.
            time.sleep(LOCK_POLL_SECONDS)
            index = next((index for index, target in enumerate(targets) if not target.exists()), 0)
            yield TransferRequest("progress", index, _size_bytes(_partial_path(targets[index])))
        for index, (part, target) in enumerate(zip(parts, targets, strict=True)):
            if (yield from _is_copy_of_part(target, index, part, digests[index])):
                continue
            target.unlink(missing_ok=True)
            try:
                _check_disk_space(folder, parts, targets)
                yield from _fetch_part(target, index, part, digests[index])
            except (OSError, ModelError):
                _partial_path(target).unlink(missing_ok=True)
                raise


def _check_disk_space(folder: Path, parts: Sequence[TransferPart], targets: Sequence[Path]) -> None:
    missing_bytes = sum(
        part.wanted_bytes - part.wanted_bytes_before(_size_bytes(target) or _size_bytes(_partial_path(target)))
        for part, target in zip(parts, targets, strict=True)
    )
    if missing_bytes > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, "full")


def _fetch_part(target: Path, index: int, part: TransferPart, expected_digest: str) -> TransferSteps[None]:
    """Fetch one part, going on where an interrupted transfer stopped. Only a checked file gets the target's name."""
    digest = hashlib.sha256()
    with open(_partial_path(target), "a+b", opener=open_private) as file:
        resumed_bytes = yield from _with_progress(index, feed_file(file.fileno(), digest, part.holes))
        done_bytes = synced_bytes = resumed_bytes
        while (offset_bytes := next_block(part.holes, done_bytes).start) < part.size_bytes:
            chunk = yield TransferRequest("chunk", index, offset_bytes)
            if not chunk:
                break
            digest.update(chunk)
            if offset_bytes > done_bytes:
                file.truncate(offset_bytes)
            done_bytes = offset_bytes + file.write(chunk)
            if done_bytes >= synced_bytes + SYNC_BYTES:
                _sync(file)
                synced_bytes = done_bytes
        if part.holes:
            file.truncate(part.size_bytes)
        _sync(file)

    if digest.hexdigest() == expected_digest:
        _partial_path(target).replace(target)
        stamp = FileIdentity.of(target.stat()).stamp
        remember_digest(notes_folder(), note_name(target, part.holes), stamp, expected_digest)
    elif resumed_bytes:  # A machine that lost power may have kept the partial file's length, but not its last bytes.
        _partial_path(target).unlink()
        yield from _fetch_part(target, index, part, expected_digest)
    else:
        raise ModelError(f"the copy of {target.name} does not have the original's SHA-256, and was deleted")


def _is_copy_of_part(path: Path, index: int, part: TransferPart, expected_digest: str) -> TransferSteps[bool]:
    if _size_bytes(path) == part.size_bytes:
        with suppress(OSError), path.open("rb") as file:
            digest = yield from _with_progress(index, file_digest(path, file.fileno(), part.holes))
            return digest == expected_digest
    return False


def _with_progress(index: int, reading: Generator[int, None, T]) -> TransferSteps[T]:
    """Run a job that yields the bytes it has read of a part, telling the daemon of each step."""
    return map_progress(reading, partial(TransferRequest, "progress", index))


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _partial_path(target: Path) -> Path:
    return target.with_name(f"{target.name}.partial")


def _size_bytes(path: Path) -> int:
    """The file's size, or 0 if it is missing or cannot be read."""
    identity = _identity(path)
    return identity.size_bytes if identity else 0


def _identity(path: Path) -> FileIdentity | None:
    with suppress(OSError):
        return FileIdentity.of(path.stat()) if os.access(path, os.R_OK) else None
    return None
