"""A daemon that belongs to one chat. It stops when its stdin closes, so it ends even if the chat is killed outright."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.workers.errors import TreadleError

DYING_SECONDS = 5
OWN_FLAGS = ("--host", "127.0.0.1", "--port", "0", "--log-format", "plain")
DEFAULT_VARIABLES = {"TREADLE_WORKERS": "1"}  # One stream has no use for a copy of the model on each NUMA node or GPU.
NOT_INHERITED = ("TREADLE_API_KEY_FILE", "TREADLE_ADMIN_KEY", "TREADLE_SSL_")  # Its client could not get in.


@contextmanager
def own_daemon(flags: list[str], say: Callable[[str], None]) -> Iterator[str]:
    """Its URL, once it serves. `say` gets what it prints until then."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    plain_lines = {"TTY_COMPATIBLE": "0", "PYTHONIOENCODING": "utf-8"}  # despite FORCE_COLOR
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, "serve", *OWN_FLAGS, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=DEFAULT_VARIABLES | inherited | plain_lines,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C is for the answer
    ) as process:
        assert process.stdin and process.stdout
        try:
            url = _await_url(process.stdout, say)
            threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()  # a full pipe would stall it
            yield url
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
