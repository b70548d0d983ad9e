"""Cleans up after a daemon that was killed or crashed, and logs the cause.

It is run as `reaper.py FOLDER text|json PID...`, with a pipe from the daemon as stdin.
Without it, Ray's agents would spend a minute trying to reach their dead head, and Ray's folder would stay for ever.
This runs as a script on the standard library alone, so that it takes little memory while it waits.
"""

import json
import os
import re
import select
import shutil
import signal
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

EXIT_WAIT_SECONDS = 5  # for each killed process
LOG_TAIL_BYTES = 1 << 16
MAX_CAUSE_CHARACTERS = 300
RAY_FATAL_LINE = r"(?m)^\[[^]]* C \d+ \d+\] (.*)"  # C is the level: [2026-01-31 12:00:00,000 C 41 41] file.cc:7: ...


def clean_up_when_orphaned(folder: str, logs_json: bool, pids: list[int]) -> None:
    """Wait until stdin closes, and then kill these processes and remove the folder."""
    pidfds = []  # Unlike a pid, a pidfd can never come to mean another process.
    for pid in pids:
        with suppress(OSError):
            pidfds.append(os.pidfd_open(pid))
    sys.stdin.buffer.read()
    cause = _cause_of_end(folder)
    for pidfd in pidfds:
        with suppress(OSError):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            select.select([pidfd], [], [], EXIT_WAIT_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    _log_error(cause, logs_json)


def _cause_of_end(folder: str) -> str:
    """Why the daemon ended. When a check fails, Ray's native code ends the process and says so only in Ray's log."""
    for path in Path(folder, "session_latest/logs").glob("python-core-driver-*.log"):
        with suppress(OSError), path.open("rb") as ray_log:
            ray_log.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
            if fatal := re.search(RAY_FATAL_LINE, ray_log.read().decode(errors="replace")):
                return f"Ray ended the daemon: {fatal[1][:MAX_CAUSE_CHARACTERS]}"
    return "the daemon was killed, as by SIGKILL or for want of memory, or crashed in native code"


def _log_error(message: str, logs_json: bool) -> None:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"time": now, "level": "error", "message": message}) if logs_json else f"treadle: {message}"
    with suppress(OSError):
        os.write(2, f"{line}\n".encode())


if __name__ == "__main__":
    clean_up_when_orphaned(sys.argv[1], sys.argv[2] == "json", [int(pid) for pid in sys.argv[3:]])
