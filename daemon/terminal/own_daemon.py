"""A daemon that belongs to one chat or benchmark. It stops when its stdin closes, so even if its owner is killed."""

import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from treadle.workers.protocol.errors import TreadleError

DYING_SECONDS = 5
OWN_FLAGS = ("--host", "127.0.0.1", "--port", "0", "--log-format", "plain", "--no-allow-anonymous")
# These are for another daemon, and would keep this one's client out.
NOT_INHERITED = ("TREADLE_API_KEY", "TREADLE_SSL_", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY", "LLAMA_ARG_SSL_")


class OwnDaemon(NamedTuple):
    url: str
    key: str  # a random admin key, so that the machine's other users cannot call it


@contextmanager
def own_daemon(flags: list[str], say: Callable[[str], None]) -> Iterator[OwnDaemon]:
    """Start a daemon, and yield once it serves. `say` gets what it prints until then."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    plain_lines = {"TTY_COMPATIBLE": "0", "PYTHONIOENCODING": "utf-8"}  # despite FORCE_COLOR
    key = secrets.token_hex(24)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, "serve", *OWN_FLAGS, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=inherited | plain_lines | {"TREADLE_ADMIN_KEY": key},  # anyone can read a command line
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C is for the answer
    ) as process:
        assert process.stdin and process.stdout
        try:
            url = _await_url(process.stdout, say)
            threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()  # a full pipe would stall it
            yield OwnDaemon(url, key)
        finally:
            process.stdin.close()
            try:
                process.wait(DYING_SECONDS)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.kill()


def _await_url(lines: Iterator[str], say: Callable[[str], None]) -> str:
    for line in lines:
        if found := re.match(r"Serving on (https?://\S+)", line):
            return found[1]
        if line.startswith("treadle: "):
            raise TreadleError(line.removeprefix("treadle: ").rstrip())
        say(line.rstrip())
    raise TreadleError("the daemon ended before it was ready")


def _stop_when_orphaned() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(DYING_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    from treadle.daemon.cli import main

    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    main()
