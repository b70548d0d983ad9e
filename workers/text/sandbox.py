"""Runs untrusted chat templates in the child process of `renderer.py`."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from treadle.workers.errors import InputError

# A render takes well under a millisecond, so one child serves everybody. A caller that has waited this long is behind
# a runaway, and starts a child of its own.
_PATIENCE_SECONDS = 0.5


class Sandbox:
    """Safe to share between threads. The child starts on first use, and ends with this object or this process."""

    def __init__(self, cpu_seconds: float = 2.0) -> None:
        self._cpu_seconds = cpu_seconds
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def render(self, source: str, variables: Mapping[str, Any]) -> str:
        line = json.dumps([source, variables]).encode() + b"\n"
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            spare = _Child(self._cpu_seconds)
            try:
                return spare.ask(line)
            finally:
                spare.close()
        try:
            if self._child is None or not self._child.alive():
                self._child = _Child(self._cpu_seconds)
            return self._child.ask(line)
        finally:
            self._lock.release()


class _Child:
    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "treadle.workers.text.renderer", str(cpu_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the daemon to handle
        )
        self.close = weakref.finalize(self, _end, self._process)

    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, line: bytes) -> str:
        assert self._process.stdin and self._process.stdout
        reply = b""
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(line)
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
        finally:
            if not reply.endswith(b"\n"):  # also when interrupted: a late reply must not reach the next caller
                self.close()
        if not reply.endswith(b"\n"):
            if self._process.returncode == -signal.SIGPROF:
                raise InputError(f"the chat template ran for more than {self._cpu_seconds:g} s")
            raise InputError(f"the chat template's process ended with status {self._process.returncode}")
        text, error = json.loads(reply)
        if error:
            raise InputError(f"the chat template {error}")
        return str(text)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # leaving closes the pipes and reaps it
        process.kill()
    process.wait()
