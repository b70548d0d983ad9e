"""The tier on disk: a folder with a file for each entry, which any number of workers and models may share.

    treadle-kv-v1/
        usage           what the entries take, at most, in decimal. Writers take turns by locking this file
        partial         the entry that is being written. It is renamed once it is whole
        NAME.kv         an entry: `MAGIC`, a checksum of the name and the data, and then the data

A name is a hash of the namespace and the key, followed by check digits, so that no other program's file is taken for an
entry. A file's modification time is when it was last used, and its mode says whether a saved slot needs it.

Readers take no lock. Nothing is synced either: what a power cut damages fails its checksum.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np
from xxhash import xxh3_128, xxh32_hexdigest

from treadle.workers.files.private_files import FILE_MODE, FOLDER_MODE, make_private_folder, try_lock
from treadle.workers.page_store.store import KEPT_SHARE, Bytes, StoreEntry, choose_evictions

FOLDER_NAME = "treadle-kv-v1"
MAGIC = b"treadle-kv-v1\0\0\0"
HEADER_BYTES = len(MAGIC) + 16
SAVED_SLOT_MODE = 0o400

# This much of the disk is left free, or this share of a small one, so that the store is never what fills it.
RESERVE_BYTES = 1 << 30
RESERVE_SHARE = 0.05
LOCK_SECONDS = 5.0  # A writer that has been frozen must not stop the others for ever.

_HASH_DIGITS = 40
_USAGE_DIGITS = 20
_BLOCK_BYTES = 4096
_FOLDER_BYTES_PER_FILE = 256
# A link is not followed, and a pipe is not waited for.
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


class DiskPageStore:
    """A `PageStore` whose files take at most `limit_bytes`, together with those of all others in the same folder.

    It finds only what was written under the same `namespace`. Raises OSError if the folder cannot be used.
    """

    def __init__(self, parent: Path, limit_bytes: int, namespace: bytes, max_entry_bytes: int) -> None:
        self.used_bytes = 0
        self.written_bytes = 0
        self.failed_reads = 0
        self.failed_writes = 0
        self.last_write_error = ""
        self._folder = parent / FOLDER_NAME
        self._limit_bytes = limit_bytes
        self._namespace = namespace
        self._max_entry_bytes = max_entry_bytes
        self._has_counted = False  # whether it has ever checked `usage` against the files
        self._make_folder()

    def touch(self, key: bytes, used_at: int) -> bool:
        try:
            os.utime(self._path(self._name(key)), ns=(used_at, used_at), follow_symlinks=False)
        except OSError as error:
            return error.errno == errno.EROFS  # The entry is there, on a read-only disk.
        return True

    def read(self, key: bytes) -> Bytes | None:
        name = self._name(key)
        try:
            descriptor = os.open(self._path(name), os.O_RDONLY | _OPEN_FLAGS)
            try:
                status = os.fstat(descriptor)
                is_plausible = _is_own_file(status) and status.st_size <= HEADER_BYTES + self._max_entry_bytes
                contents = np.empty(status.st_size if is_plausible else 0, np.uint8)
                read_bytes = os.readv(descriptor, [contents.data]) if is_plausible else 0
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return None
        except OSError:
            self.failed_reads += 1
            return None
        data = contents[HEADER_BYTES:read_bytes]
        if contents[:HEADER_BYTES].tobytes() == _header(name, data):
            return data
        self.failed_reads += 1
        if _is_own_file(status):
            self._remove(name)
        return None

    def write(self, entries: Sequence[StoreEntry]) -> None:
        if missing := [entry for entry in entries if self.read(entry.key) is None]:
            self.replace(missing)

    def replace(self, entries: Sequence[StoreEntry]) -> bool:
        """Write entries whatever their keys hold now, and return whether all were. A failed one keeps its old data."""
        unwritten = list(entries)
        try:
            with self._locked_usage() as usage:
                self._make_room(usage, sum(_disk_bytes(HEADER_BYTES + entry.data.nbytes) for entry in entries))
                while unwritten:
                    self._write_file(unwritten[0])
                    del unwritten[0]
        except OSError as error:
            self.failed_writes += len(unwritten)
            self.last_write_error = error.strerror or str(error)
        return not unwritten

    def erase(self, key: bytes) -> None:
        """An entry that a saved slot needs stays."""
        name = self._name(key)
        with suppress(OSError):
            status = os.lstat(self._path(name))
            if _is_own_file(status) and stat.S_IMODE(status.st_mode) != SAVED_SLOT_MODE:
                self._remove(name)

    def keep_for_saved_slot(self, key: bytes) -> None:
        """Protect an entry from `erase`, though not from eviction."""
        with suppress(OSError):
            descriptor = os.open(self._path(self._name(key)), os.O_RDONLY | _OPEN_FLAGS)
            try:
                os.fchmod(descriptor, SAVED_SLOT_MODE)
            finally:
                os.close(descriptor)

    def _name(self, key: bytes) -> str:
        return _name_for(blake2b(key, digest_size=_HASH_DIGITS // 2, key=self._namespace).hexdigest())

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"  # A `Path` would take as long as the system call that it is for.

    def _remove(self, name: str) -> None:
        """This needs no lock, since `usage` may be too high."""
        with suppress(OSError):
            Path(self._path(name)).unlink()

    def _make_folder(self) -> None:
        try:
            make_private_folder(self._folder.parent)
            make_private_folder(self._folder)
        except FileExistsError as error:
            raise NotADirectoryError(f"{error.filename} is not a folder") from None
        status = self._folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{FOLDER_NAME} in it is a link, or belongs to another user")
        if stat.S_IMODE(status.st_mode) & ~FOLDER_MODE:
            self._folder.chmod(FOLDER_MODE)

    @contextmanager
    def _locked_usage(self) -> Iterator[int]:
        """Open the file `usage`, once no other writer has it. The system unlocks it if this process is killed."""
        if not self._folder.exists():  # The operator has emptied the cache.
            self._make_folder()
        usage = os.open(self._path("usage"), os.O_RDWR | os.O_CREAT | _OPEN_FLAGS, FILE_MODE)
        try:
            deadline = time.monotonic() + LOCK_SECONDS
            while not try_lock(usage):
                if time.monotonic() > deadline:
                    raise TimeoutError("another worker keeps the folder locked")
                time.sleep(0.002)
            yield usage
        finally:
            os.close(usage)

    def _make_room(self, usage: int, new_bytes: int) -> None:
        """Evict until there is room for `new_bytes`, and count them as used before they are written."""
        used_bytes = _read_usage(usage) if self._has_counted else None
        fits = True
        if used_bytes is None or used_bytes + new_bytes > self._room_bytes(used_bytes):
            used_bytes, fits = self._count_and_evict(new_bytes)
            self._has_counted = True
        self.used_bytes = used_bytes + new_bytes if fits else used_bytes
        _write_usage(usage, self.used_bytes)
        if not fits:
            raise OSError("the disk is nearly full, or --kv-cache-size is too small for one batch of pages")

    def _room_bytes(self, used_bytes: int) -> float:
        """Return how much the entries may take, if they now take `used_bytes`."""
        disk = os.statvfs(self._folder)
        reserve_bytes = min(RESERVE_BYTES, RESERVE_SHARE * disk.f_blocks * disk.f_frsize)
        return min(self._limit_bytes, used_bytes + disk.f_bavail * disk.f_frsize - reserve_bytes)

    def _count_and_evict(self, new_bytes: int) -> tuple[int, bool]:
        """Count the entries, and evict some for `new_bytes`. Return what the rest take, and whether those fit."""
        self._remove("partial")
        entries = []
        with os.scandir(self._folder) as files:
            for file in files:
                with suppress(FileNotFoundError):
                    is_entry = file.name == _name_for(file.name[:_HASH_DIGITS])
                    if is_entry and _is_own_file(status := file.stat(follow_symlinks=False)):
                        entries.append((status.st_mtime_ns, _disk_bytes(status.st_size), file.name))
        used_bytes = sum(size_bytes for _, size_bytes, _ in entries)
        room_bytes = self._room_bytes(used_bytes)
        if used_bytes + new_bytes > room_bytes:
            wanted_bytes = new_bytes if new_bytes <= room_bytes else 0
            for size_bytes, name in choose_evictions(entries, used_bytes + wanted_bytes - KEPT_SHARE * room_bytes):
                Path(self._path(name)).unlink(missing_ok=True)
                used_bytes -= size_bytes
        return used_bytes, used_bytes + new_bytes <= room_bytes

    def _write_file(self, entry: StoreEntry) -> None:
        name = self._name(entry.key)
        partial = self._path("partial")
        try:
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _OPEN_FLAGS, FILE_MODE)
            try:
                if os.writev(descriptor, [_header(name, entry.data), entry.data.data]) < HEADER_BYTES + entry.data.size:
                    raise OSError("the disk is full")
                os.utime(descriptor, ns=(entry.used_at, entry.used_at))
            finally:
                os.close(descriptor)
            os.rename(partial, self._path(name))  # noqa: PTH104
        except OSError:
            self._remove("partial")
            raise
        self.written_bytes += entry.data.nbytes


def _name_for(hash_digits: str) -> str:
    return f"{hash_digits}{xxh32_hexdigest(MAGIC + os.fsencode(hash_digits))}.kv"


def _header(name: str, data: Bytes) -> bytes:
    """The checksum covers the name, so that an entry is worthless under any other."""
    checksum = xxh3_128(name.encode())
    checksum.update(data.data)
    return MAGIC + checksum.digest()


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _disk_bytes(file_bytes: int) -> int:
    """Return what a file of this size takes of the disk."""
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES + _FOLDER_BYTES_PER_FILE


def _read_usage(usage: int) -> int | None:
    """Return the count in the file, which holds it twice, or None if that is new or damaged."""
    text = os.pread(usage, 2 * _USAGE_DIGITS, 0)
    count, copy = text[:_USAGE_DIGITS], text[_USAGE_DIGITS:]
    return int(count) if count == copy and count.isdigit() else None


def _write_usage(usage: int, used_bytes: int) -> None:
    os.pwrite(usage, 2 * str(used_bytes).zfill(_USAGE_DIGITS).encode(), 0)
