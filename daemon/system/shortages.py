"""Names what this process is short of, since a full disk or a low ulimit shows up as some other failure."""

import logging
import os
import re
import resource
from contextlib import suppress

log = logging.getLogger(__name__)

MIN_FREE_BYTES = 1 << 20  # A file system with less than this left is called full.
# Matches the messages of failures that a limit on memory or processes can cause.
_ALLOCATION_FAILURE = (
    r"(?i)allocat|out of memory|MemoryError|new thread|failed to map|temporarily unavailable"
    r"|process (died|ended)|Ray (did not start|failed)"
)
_MEMORY_LIMITS = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}


def with_memory_limits(cause: str) -> str:
    """The cause of a failure, followed by the limits on this process's memory, if they can explain it."""
    if not re.search(_ALLOCATION_FAILURE, cause):
        return cause
    return "; ".join([cause, *(f"{limit}: raise it" for limit in _memory_limits() if limit not in cause)])


def warn_of_memory_limits() -> None:
    """Log the memory limits at the start, since native code that reaches one may abort the process with no message."""
    for limit in _memory_limits():
        log.warning("WARNING: %s, and a process that reaches that may end without a word", limit)


def is_disk_full(folder: str) -> bool:
    """Whether the folder's file system is out of space or of inodes."""
    with suppress(OSError):
        usage = os.statvfs(folder)
        lacks_space = usage.f_blocks > 0 and usage.f_bavail * usage.f_frsize < MIN_FREE_BYTES
        lacks_inodes = usage.f_files > 0 and usage.f_favail == 0
        return lacks_space or lacks_inodes
    return False


def _memory_limits() -> list[str]:
    """A phrase for each limit that is set."""
    limits_bytes = {command: resource.getrlimit(limit)[0] for command, limit in _MEMORY_LIMITS.items()}
    return [
        f"`{command}` allows each process only {limit_bytes >> 20:,} MiB"
        for command, limit_bytes in limits_bytes.items()
        if limit_bytes != resource.RLIM_INFINITY
    ]
