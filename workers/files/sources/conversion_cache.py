"""Keeps converted models, so that each checkpoint is converted once."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.workers.files.convert.checkpoint import SETTINGS_FILES, SETTINGS_PATTERNS, weight_file_names
from treadle.workers.files.convert.layout import read_layout
from treadle.workers.files.convert.weights import native_precision
from treadle.workers.files.private_files import FILE_MODE, make_private_folder, make_tree_private
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.protocol.errors import ModelError

# Raise this whenever the converter would write something different for the same checkpoint.
_CONVERTER_VERSION = 4


def cache_folder() -> Path:
    """The root of all that Treadle caches on disk."""
    if chosen := os.environ.get("TREADLE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "treadle"


def make_cache_folder(folder: Path) -> None:
    """Make a folder within the cache. It is private, and so are the new folders that lead to it from the root."""
    root = cache_folder()
    for relative_folder in (*reversed(folder.relative_to(root).parents), folder):
        make_private_folder(root / relative_folder)


def protect_conversions() -> None:
    """Make every cached conversion private, since older releases left theirs readable by all."""
    with suppress(OSError):
        for version_folder in cache_folder().glob("converted-v*"):
            make_tree_private(version_folder)


def convert_cached(folder: Path, name: str, quant: str | None, progress: ProgressCallback) -> Path:
    """The path of the checkpoint as a GGUF file, which is made if need be. Without `quant`, it keeps its precision.

    Of several processes that ask at once, one converts and the rest wait.
    """
    read_layout(folder)  # refuse before making anything in the cache
    quant = quant or native_precision(folder)
    target = (
        cache_folder() / f"converted-v{_CONVERTER_VERSION}" / _checkpoint_key(folder) / f"{name}-{quant.upper()}.gguf"
    )
    if os.path.exists(target):  # noqa: PTH110 (Path.exists raises where the cache is unreadable)
        return target

    from treadle.workers.files.convert.converter import check_quant, convert  # the gguf package is slow to import

    check_quant(quant)
    try:
        make_cache_folder(target.parent)
        with _conversion_lock(target.parent / "lock", name, progress):
            if not target.exists():
                for abandoned in target.parent.glob("*.partial"):
                    abandoned.unlink()
                convert(folder, target, quant, progress, name)
    except OSError as error:
        raise ModelError(f"{target.parent} cannot be written ({error.strerror}): set TREADLE_CACHE") from None
    return target


@contextmanager
def _conversion_lock(path: Path, name: str, progress: ProgressCallback) -> Iterator[None]:
    """Hold a lock among processes, and report any wait for it."""
    path.touch(FILE_MODE)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"Waiting for another process to convert {name}", 0, 1)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _checkpoint_key(folder: Path) -> str:
    """A cache key that changes when any of the checkpoint's files does, judged by their paths, sizes and times.

    Hashing the weights themselves would take as long as converting them.
    """
    digest = hashlib.sha256()
    nested = sorted(str(path.relative_to(folder)) for pattern in SETTINGS_PATTERNS for path in folder.glob(pattern))
    for name in (*SETTINGS_FILES, *nested, *weight_file_names(folder)):
        path = (folder / name).resolve()  # the hub's revisions link to the files that they share
        if path.exists():
            status = path.stat()
            digest.update(repr((name, str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
