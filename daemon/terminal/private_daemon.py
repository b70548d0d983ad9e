"""Starts a private daemon for one chat or load test, as a `treadle serve` command that stops with its owner."""

import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from treadle.daemon.system.owner import OWNED_VARIABLE, STOP_GRACE_SECONDS
from treadle.workers.protocol.errors import TreadleError

SERVE_COMMAND = (sys.executable, "-P", "-m", "treadle.daemon.cli", "serve")
PRIVATE_FLAGS = (
    "--host",
    "127.0.0.1",
    "--port",
    "0",
    "--log-format",
    "plain",
    "--no-allow-anonymous",
    "--no-keep-usage",
)
# Variables with these prefixes are meant for another daemon, and would lock the private daemon's client out.
NOT_INHERITED = ("TREADLE_API_KEY", "TREADLE_SSL_", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY", "LLAMA_ARG_SSL_")


class PrivateDaemon(NamedTuple):
    """How to call a private daemon."""

    url: str
    key: str  # a random admin key, so that the machine's other users cannot call it


@contextmanager
def private_daemon(flags: list[str], say: Callable[[str], None]) -> Iterator[PrivateDaemon]:
    """Starts a daemon, and yields once it serves. `say` gets what it prints until then.

    The daemon stops when its stdin closes: at the end of the block, or when this process dies, even by SIGKILL.
    """
    key = secrets.token_hex(24)
    with subprocess.Popen(
        [*SERVE_COMMAND, *PRIVATE_FLAGS, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_daemon_environment(key),
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C stops an answer, and must not reach the daemon
    ) as process:
        assert process.stdin and process.stdout
        try:
            url = _wait_for_url(process.stdout, say)
            threading.Thread(target=_discard, args=(process.stdout,), daemon=True).start()
            yield PrivateDaemon(url, key)
        finally:
            process.stdin.close()
            try:
                process.wait(STOP_GRACE_SECONDS)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.kill()


def _daemon_environment(key: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    return inherited | {
        OWNED_VARIABLE: "1",
        "TREADLE_ADMIN_KEY": key,  # not a flag, since anyone can read a command line
        "TTY_COMPATIBLE": "0",  # plain lines, despite FORCE_COLOR
        "PYTHONIOENCODING": "utf-8",
    }


def _wait_for_url(lines: Iterator[str], say: Callable[[str], None]) -> str:
    """Reads the daemon's output until it names its URL. Raises the daemon's error, if it fails before that."""
    for line in lines:
        if serving := re.match(r"Serving on (https?://\S+)", line):
            return serving[1]
        if line.startswith("treadle: "):
            raise TreadleError(line.removeprefix("treadle: ").rstrip())
        say(line.rstrip())
    raise TreadleError("the daemon ended before it was ready")


def _discard(lines: Iterator[str]) -> None:
    """Keeps reading the daemon's output, since a full pipe would stall it."""
    for _ in lines:
        pass
