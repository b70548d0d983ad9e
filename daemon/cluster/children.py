"""The processes below this one, so that none outlives it. Ray's own shutdown leaves its agents running."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


class Children:
    """Every descendant started from now on. Earlier ones are not ours: a shell's `2> >(tee log)` makes one."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # orphans now become our children, where `kill` finds them, and not init's
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._inherited = _children()

    def kill(self) -> None:
        """One generation at a time: a child's pid cannot pass to a stranger until we have waited for it."""
        while pids := _children() - self._inherited:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for pid in pids:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)


def _children() -> set[int]:
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            _state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.add(int(stat.parent.name))
    return found
