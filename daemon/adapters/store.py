"""The packed copies of adapters, which workers read. The operator may change or delete the originals at any time."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from treadle.workers.adapters.packing import FittedAdapter
from treadle.workers.files.private_files import make_private_folder, open_private
from treadle.workers.files.sources.conversion_cache import cache_folder
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.errors import ModelError

PACKED_FILE_NAME = "adapter.lora"


class AdapterStore:
    """A private folder in the cache, made on first use and removed at exit. Any thread may use it.

    A copy lasts as long as its `PackedAdapter`. Each request refers to that, so it can still move to another worker
    after its adapter has been replaced or removed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._by_digest = weakref.WeakValueDictionary[str, PackedAdapter]()

    def add(self, fitted: FittedAdapter) -> PackedAdapter:
        """Pack an adapter and keep its copy. It blocks, and raises ModelError."""
        content = fitted.pack().data
        digest = hashlib.sha256(content).hexdigest()
        try:
            with self._lock:
                return self._by_digest.get(digest) or self._write(content, digest, fitted.rank)
        except OSError as error:
            raise ModelError(
                f"an adapter's packed copy cannot be written in {cache_folder()} ({error.strerror}): set TREADLE_CACHE"
            ) from None

    def close(self) -> None:
        """Remove every copy. The daemon's exit runs no finaliser."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, content: memoryview, digest: str, rank: int) -> PackedAdapter:
        self._folder = self._folder or self._make_folder()
        own_folder = Path(tempfile.mkdtemp(dir=self._folder))
        packed = PackedAdapter(digest, str(own_folder / PACKED_FILE_NAME), len(content), rank)
        weakref.finalize(packed, shutil.rmtree, own_folder, ignore_errors=True)
        with open(packed.path, "wb", opener=open_private) as file:
            file.write(content)
        self._by_digest[digest] = packed
        return packed

    def _make_folder(self) -> Path:
        """Make this process's folder, which it keeps locked, and remove those that killed daemons have left."""
        parent = cache_folder() / "adapters-in-use"
        make_private_folder(parent.parent)
        make_private_folder(parent)
        parent_lock = _lock_folder(parent, fcntl.LOCK_EX)  # so that no new folder is found before it is locked
        try:
            for other in parent.iterdir():
                with suppress(OSError):
                    os.close(_lock_folder(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(dir=parent))
            _lock_folder(folder, fcntl.LOCK_EX)
        finally:
            os.close(parent_lock)
        return folder


def _lock_folder(folder: Path, operation: int) -> int:
    """Return a descriptor that holds the lock until it is closed."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
