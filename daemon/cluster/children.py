"""Ends the processes below this one, so that none outlives it. Ray's own shutdown leaves its agents running."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from treadle.daemon.cluster import reaper

PR_SET_CHILD_SUBREAPER = 36


class ChildProcesses:
    """Every descendant started from now on. Earlier children, such as a shell's `2> >(tee log)`, are not ours."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # Orphans now become our children, where `kill` finds them, and not init's.
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._inherited_pids = _children_of({os.getpid()})

    def start_reaper(self, folder: str, logs_json: bool) -> None:
        """Start a process that ends the present descendants and removes the folder, if this process is killed."""
        descendants: set[int] = set()
        generation = self._own_children()
        while generation:
            descendants |= generation
            generation = _children_of(generation)
        log_format = "json" if logs_json else "text"
        command = [sys.executable, "-I", "-S", reaper.__file__, folder, log_format, *map(str, descendants)]
        # Kept, because the reaper acts when this pipe closes. In its own process group, it misses our signals.
        self._reaper = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)

    def kill(self) -> None:
        """Kill every descendant, and wait for it.

        It takes one generation at a time, since a child's pid cannot pass to a stranger until we have waited for it.
        """
        while pids := self._own_children():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for pid in pids:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)

    def _own_children(self) -> set[int]:
        return _children_of({os.getpid()}) - self._inherited_pids


def _children_of(parent_pids: set[int]) -> set[int]:
    """The pids of these processes' children, zombies included."""
    children = set()
    for pid in psutil.pids():  # `Process.children` would give up at the first process that it may not read.
        with suppress(psutil.Error):
            if psutil.Process(pid).ppid() in parent_pids:
                children.add(pid)
    return children
