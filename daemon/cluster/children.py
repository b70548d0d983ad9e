"""The processes below this one, so that none outlives it. Ray's own shutdown leaves its agents running."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from treadle.daemon.cluster import reaper as janitor

PR_SET_CHILD_SUBREAPER = 36


class Children:
    """Every descendant started from now on. Earlier ones are not ours: a shell's `2> >(tee log)` makes one."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # orphans now become our children, where `kill` finds them, and not init's
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._inherited = _children_of({os.getpid()})

    def insure(self, folder: str) -> None:
        """If this process is killed, have a janitor end the present descendants and remove the folder."""
        pids, generation = set[int](), self._ours()
        while generation:
            pids |= generation
            generation = _children_of(generation)
        command = [sys.executable, "-I", "-S", janitor.__file__, folder, *map(str, pids)]
        # Kept, because the janitor acts when this pipe closes. Its own group spares it a signal meant for ours.
        self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)

    def kill(self) -> None:
        """One generation at a time: a child's pid cannot pass to a stranger until we have waited for it."""
        while pids := self._ours():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for pid in pids:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)

    def _ours(self) -> set[int]:
        return _children_of({os.getpid()}) - self._inherited


def _children_of(parents: set[int]) -> set[int]:
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            _state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) in parents:
                found.add(int(process.name))
    return found
