"""The private temporary folder that holds Ray's sockets and logs, and what can go wrong with it."""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from treadle.daemon.system.shortages import is_disk_full, with_memory_limits
from treadle.workers.files.private_files import FOLDER_MODE
from treadle.workers.protocol.errors import TreadleError

MAX_TEMP_PARENT_BYTES = 22  # Ray makes sockets deep inside its folder, and their paths may have 107 bytes
RAY_SUBFOLDER = "ray"
NEEDED_BY_NEW_WORKERS = ("sockets/raylet", "sockets/plasma_store", "logs")  # in the folder of Ray's session


def make_temp_folder() -> str:
    """Make the folder, with a link `session_latest` that leads to Ray's logs. The caller removes it."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > MAX_TEMP_PARENT_BYTES:
        parent = "/tmp"
    try:
        folder = tempfile.mkdtemp(prefix="treadle-", dir=parent)
        _furnish(folder)
    except OSError as error:
        raise TreadleError(f"Ray's folder cannot be made in {parent} ({error.strerror}): set TMPDIR") from None
    return folder


def restore_temp_folder(folder: str) -> None:
    """Make the folder again if it has been removed. Raises `OSError` if another user has taken its name."""
    try:
        Path(folder).mkdir(FOLDER_MODE)
    except FileExistsError:
        if Path(folder).lstat().st_uid != os.getuid():
            raise
    else:
        _furnish(folder)


def ray_temp_dir(temp_folder: str) -> str:
    """The folder to give Ray. Ray lets every user write to it, so it lies inside our private one."""
    return str(Path(temp_folder, RAY_SUBFOLDER))


def check_temp_folder(ray_session_folder: str) -> None:
    """Raise `TreadleError` if a running Ray has lost files without which it would never start another worker."""
    for name in NEEDED_BY_NEW_WORKERS:
        path = Path(ray_session_folder, name)
        if not path.exists():
            raise TreadleError(
                f"{path} has been removed, and Ray can start no worker without it: "
                "set TMPDIR to a folder that nothing cleans"
            )


def explain_ray_failure(cause: str, temp_folder: str) -> str:
    """The cause, followed by any shortage of disk or memory. Ray's processes die of a shortage without naming it."""
    if is_disk_full(temp_folder):
        cause += f"; {Path(temp_folder).parent} is full, and Ray writes there: free some space, or set TMPDIR"
    return with_memory_limits(cause)


def _furnish(folder: str) -> None:
    """Give a new folder its link to Ray's logs, and lock the folder so that systemd does not clean it."""
    Path(folder, "session_latest").symlink_to(Path(RAY_SUBFOLDER, "session_latest"))
    # systemd-tmpfiles passes over a folder that is locked. The descriptor stays open for as long as this process lives.
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_SH | fcntl.LOCK_NB)
