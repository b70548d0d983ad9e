"""Makes files that only their owner can read: mode 0600, in folders of mode 0700."""

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

FILE_MODE = 0o600
FOLDER_MODE = 0o700


def open_private(path: str, flags: int) -> int:
    """An `opener` for the built-in `open`, with which a new file is private from its first byte."""
    return os.open(path, flags, FILE_MODE)


def make_private_folder(folder: Path) -> None:
    folder.mkdir(FOLDER_MODE, parents=True, exist_ok=True)


def make_tree_private(folder: Path) -> None:
    """Make an existing folder private, with all that is in it. What is missing or not ours to change is skipped."""
    with suppress(OSError):
        _set_mode(folder, FOLDER_MODE)
        for path in folder.rglob("*"):
            if not path.is_symlink():
                with suppress(OSError):
                    _set_mode(path, FOLDER_MODE if path.is_dir() else FILE_MODE)


def _set_mode(path: Path, mode: int) -> None:
    # Even a chmod that changes nothing moves the file's ctime, and a model would then be hashed again.
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)


def try_lock(descriptor: int) -> bool:
    """Lock an open file against other processes, and return False if one has it. Closing the file unlocks it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
