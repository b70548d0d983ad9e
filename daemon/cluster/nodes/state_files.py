"""The folder in which `treadle cluster` keeps its files, and how they are written."""

import os
from pathlib import Path

from treadle.workers.files.private_files import open_private
from treadle.workers.protocol.errors import TreadleError


def state_folder() -> Path:
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state_home.absolute() / "treadle/cluster"


def write_state_file(name: str, text: str) -> None:
    """Replace a file in the state folder with a private one, atomically."""
    path = state_folder() / name
    partial = state_folder() / f"{name}.partial"
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "x", opener=open_private) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise TreadleError(f"cannot write {path}: {error.strerror}") from None
