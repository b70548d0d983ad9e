"""Keeps converted models, so that each checkpoint is converted once.

A checkpoint's conversions are in a folder named by its `location_key`. A file beside them holds its `content_key`, by
which they are found once the checkpoint or the cache has been moved.
"""

import fcntl
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.workers.files.convert.layout import read_layout
from treadle.workers.files.convert.weights import native_precision
from treadle.workers.files.private_files import FILE_MODE, make_private_folder, make_tree_private, open_private
from treadle.workers.files.progress import ProgressCallback
from treadle.workers.files.sources.checkpoint_keys import content_key, location_key
from treadle.workers.protocol.errors import ModelError

# Raise this whenever the converter would write something different for the same checkpoint.
_CONVERTER_VERSION = 4
_CONTENT_KEY_FILE = "content-key-v1"


def cache_folder() -> Path:
    """The root of all that Treadle caches on disk."""
    if chosen := os.environ.get("TREADLE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "treadle"


def make_cache_folder(folder: Path) -> None:
    """Make a folder within the cache. Only its owner can read it, or any new folder on the way from the root."""
    root = cache_folder()
    for relative_folder in (*reversed(folder.relative_to(root).parents), folder):
        make_private_folder(root / relative_folder)


def protect_conversions() -> None:
    """Make every cached conversion private, since older releases left theirs readable by all."""
    with suppress(OSError):
        for version_folder in cache_folder().glob("converted-v*"):
            if re.fullmatch(r"converted-v\d+", version_folder.name):  # The cache may be a folder of the user's own.
                make_tree_private(version_folder)


def convert_cached(folder: Path, name: str, quant: str | None, progress: ProgressCallback) -> Path:
    """The path of the checkpoint as a GGUF file, which is made if need be. Without `quant`, it keeps its precision.

    Of several processes that ask at once, one converts and the rest wait.
    """
    read_layout(folder)  # refuse before making anything in the cache
    quant = quant or native_precision(folder)
    version_folder = cache_folder() / f"converted-v{_CONVERTER_VERSION}"
    target = version_folder / location_key(folder) / f"{name}-{quant.upper()}.gguf"
    if os.path.exists(target):  # noqa: PTH110 (Path.exists raises where the cache is unreadable)
        if not _stored_content_key(target.parent) and os.access(target.parent, os.W_OK):
            _store_content_key(target.parent, _content_key(folder, progress))
        return target
    key = _content_key(folder, progress)
    with suppress(OSError):
        for conversion in version_folder.glob(f"*/{glob.escape(target.name)}"):
            if _stored_content_key(conversion.parent) == key:
                return conversion

    from treadle.workers.files.convert.converter import check_quant, convert  # the gguf package is slow to import

    check_quant(quant)
    try:
        make_cache_folder(target.parent)
        with _conversion_lock(target.parent / "lock", name, progress):
            if not target.exists():
                for abandoned in target.parent.glob("*.partial"):
                    abandoned.unlink()
                convert(folder, target, quant, progress, name)
                _store_content_key(target.parent, key)
    except OSError as error:
        raise ModelError(f"{target.parent} cannot be written ({error.strerror}): set TREADLE_CACHE") from None
    return target


def _content_key(folder: Path, progress: ProgressCallback) -> str:
    return content_key(folder, cache_folder() / "checkpoint-digests-v1", progress)


def _stored_content_key(entry_folder: Path) -> str:
    with suppress(OSError, ValueError):
        return (entry_folder / _CONTENT_KEY_FILE).read_text()
    return ""


def _store_content_key(entry_folder: Path, key: str) -> None:
    """Write the `content_key` beside a conversion. A failure is ignored, since `location_key` still finds it."""
    with suppress(OSError), open(entry_folder / _CONTENT_KEY_FILE, "w", opener=open_private) as file:
        file.write(key)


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
