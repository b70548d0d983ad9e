"""Cleans up after a daemon that was killed outright: `reaper.py FOLDER PID...`, with a pipe from the daemon as stdin.

Ray's agents would spend a minute trying to tell their dead head the news, and its folder would stay for ever.
This runs as a script on the standard library alone, so that it takes little memory while it waits.
"""

import os
import select
import shutil
import signal
import sys
from contextlib import suppress

EXIT_WAIT_SECONDS = 5  # for each killed process


def clean_up_when_orphaned(folder: str, pids: list[int]) -> None:
    """Wait until stdin closes, and then kill these processes and remove the folder."""
    pidfds = []  # Unlike a pid, a pidfd can never come to mean another process.
    for pid in pids:
        with suppress(OSError):
            pidfds.append(os.pidfd_open(pid))
    sys.stdin.buffer.read()
    for pidfd in pidfds:
        with suppress(OSError):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            select.select([pidfd], [], [], EXIT_WAIT_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    clean_up_when_orphaned(sys.argv[1], [int(pid) for pid in sys.argv[2:]])
