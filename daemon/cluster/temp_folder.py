"""The private temporary folder that holds Ray's sockets and logs."""

import os
import tempfile
from pathlib import Path

MAX_TEMP_PARENT_BYTES = 22  # Ray makes sockets deep inside its folder, and their paths may have 107 bytes
RAY_SUBFOLDER = "ray"


def make_temp_folder() -> str:
    """Make the folder, with a link `session_latest` that leads to Ray's logs. The caller removes it."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > MAX_TEMP_PARENT_BYTES:
        parent = "/tmp"
    folder = tempfile.mkdtemp(prefix="treadle-", dir=parent)
    Path(folder, "session_latest").symlink_to(Path(RAY_SUBFOLDER, "session_latest"))
    return folder


def ray_temp_dir(temp_folder: str) -> str:
    """The folder to give Ray. Ray lets every user write to it, so it lies inside our private one."""
    return str(Path(temp_folder, RAY_SUBFOLDER))
