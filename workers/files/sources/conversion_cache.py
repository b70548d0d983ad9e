"""Keeps converted models, so that each checkpoint is converted once."""

import fcntl
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from treadle.workers.files.convert.checkpoint import SETTINGS_FILES, SETTINGS_PATTERNS, own_precision, weight_names
from treadle.workers.files.convert.layout import read_layout
from treadle.workers.files.private_files import make_private, make_private_folder
from treadle.workers.protocol.errors import ModelError

# Raise this whenever the converter would write something different for the same checkpoint.
_VERSION = 4


def cache_folder() -> Path:
    if chosen := os.environ.get("TREADLE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "treadle"


def make_cache_folder(folder: Path) -> None:
    """Make a private folder within the cache. So are those that lead to it from the cache's root."""
    root = cache_folder()
    for step in (*reversed(folder.relative_to(root).parents), folder):
        make_private_folder(root / step)


def protect_conversions() -> None:
    """Close every cached conversion to other users, since older releases left theirs readable by all."""
    with suppress(OSError):
        for version_folder in cache_folder().glob("converted-v*"):
            make_private(version_folder)


def converted(folder: Path, name: str, quant: str | None, progress: Callable[[str, int, int], None]) -> Path:
    """The checkpoint as a GGUF file, in its own precision unless `quant` is given.

    Of several processes that ask at once, one converts and the rest wait.
    """
    read_layout(folder)  # refuse before making anything in the cache
    quant = quant or own_precision(folder)
    target = cache_folder() / f"converted-v{_VERSION}" / _inputs_key(folder) / f"{name}-{quant.upper()}.gguf"
    if os.path.exists(target):  # noqa: PTH110 (Path.exists raises where the cache is unreadable)
        return target

    from treadle.workers.files.convert.converter import check_quant, convert  # the gguf package is slow to import

    check_quant(quant)
    try:
        make_cache_folder(target.parent)
        (target.parent / "lock").touch(0o600)
        with (target.parent / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"Waiting for another process to convert {name}", 0, 1)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                for abandoned in target.parent.glob("*.partial"):
                    abandoned.unlink()
                convert(folder, target, quant, progress, name)
    except OSError as error:
        raise ModelError(f"{target.parent} cannot be written ({error.strerror}): set TREADLE_CACHE") from None
    return target


def _inputs_key(folder: Path) -> str:
    """Changes when any input does. Hashing the weights themselves would take as long as converting them."""
    digest = hashlib.sha256()
    nested = sorted(str(path.relative_to(folder)) for pattern in SETTINGS_PATTERNS for path in folder.glob(pattern))
    for name in (*SETTINGS_FILES, *nested, *weight_names(folder)):
        path = (folder / name).resolve()  # the hub's revisions link to the files that they share
        if path.exists():
            status = path.stat()
            digest.update(repr((name, str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
