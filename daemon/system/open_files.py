"""The limit on open files, whose usual 1,024 is fewer than the connections that a daemon or a load test can hold."""

import resource
from contextlib import suppress

WANTED_FILES = 1 << 20


def raise_file_limit() -> int:
    """Raises the soft limit on open files as far as this process may, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return WANTED_FILES
    wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft
