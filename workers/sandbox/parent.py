"""Runs work on untrusted text, such as a chat template or a grammar, in the child process of `sandboxed.py`."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from treadle.workers.protocol.errors import InputError

# A call takes about a millisecond, so one child serves everybody. A caller that has waited this long is behind
# a runaway, and starts a child of its own.
_PATIENCE_SECONDS = 0.5


class RunawayError(InputError):
    """The child was ended, which is too dear to try again."""


class Sandbox:
    """Safe to share between threads. The child starts on first use, and ends with this object or this process."""

    def __init__(self, function: str, subject: str, cpu_seconds: float = 2.0) -> None:
        """`function`, as MODULE:NAME, returns a text and a complaint. Errors open with `subject`."""
        self._start = partial(_Child, function, subject, cpu_seconds)
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def call(self, *arguments: Any) -> str:
        line = json.dumps(arguments).encode() + b"\n"
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            spare = self._start()
            try:
                return spare.ask(line)
            finally:
                spare.close()
        try:
            if self._child is None or not self._child.alive():
                self._child = self._start()
            return self._child.ask(line)
        finally:
            self._lock.release()


class _Child:
    def __init__(self, function: str, subject: str, cpu_seconds: float) -> None:
        self._subject, self._cpu_seconds = subject, cpu_seconds
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "treadle.workers.sandbox.child", function, str(cpu_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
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
        if reply.endswith(b"\n"):
            text, error = json.loads(reply)
        elif self._process.returncode == -signal.SIGPROF:
            text, error = "", f"ran for more than {self._cpu_seconds:g} s"
        else:
            text, error = "", f"is too large or too deeply nested: its process ended with {self._process.returncode}"
        if error:
            raise (InputError if self.alive() else RunawayError)(f"{self._subject} {error}".strip())
        return str(text)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # leaving closes the pipes and reaps it
        process.kill()
    process.wait()
