"""Tidies up after a daemon that was killed outright: `janitor.py FOLDER PID...`, with a pipe from the daemon as stdin.

Ray's agents would spend a minute trying to tell their dead head the news, and its folder would stay for ever.
This runs as a script on the standard library alone, so that it takes little memory while it waits.
"""

import os
import select
import shutil
import signal
import sys
from contextlib import suppress

DYING_SECONDS = 5


def tidy_when_orphaned(folder: str, pids: list[int]) -> None:
    handles = []  # unlike a pid, a handle can never come to mean another process
    for pid in pids:
        with suppress(OSError):
            handles.append(os.pidfd_open(pid))
    sys.stdin.buffer.read()
    for handle in handles:
        with suppress(OSError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            select.select([handle], [], [], DYING_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    tidy_when_orphaned(sys.argv[1], [int(pid) for pid in sys.argv[2:]])
