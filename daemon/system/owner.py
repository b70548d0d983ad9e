"""Stops a command when the process that started it is gone.

The owner sets OWNED_VARIABLE, and holds the other end of the command's stdin. However the owner ends, the kernel closes
that pipe.
"""

import os
import signal
import threading
import time

OWNED_VARIABLE = "_TREADLE_STOP_WHEN_STDIN_CLOSES"
STOP_GRACE_SECONDS = 5


def stop_with_owner() -> None:
    """Starts to watch stdin, if this process has an owner. Its own children do not inherit the variable."""
    if os.environ.pop(OWNED_VARIABLE, None):
        threading.Thread(target=_stop_when_stdin_closes, name="owner", daemon=True).start()


def _stop_when_stdin_closes() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_GRACE_SECONDS)
    os._exit(1)
