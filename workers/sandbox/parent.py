"""Runs work on untrusted text, such as a chat template or a grammar, in the process of child.py."""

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
# a runaway call, and starts a child of its own.
_MAX_WAIT_SECONDS = 0.5
# The signals with which a call can end its own process, by using up its time, its stack or its memory.
_SELF_INFLICTED_SIGNALS = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)


class SandboxLimitError(InputError):
    """A call ended the child process, by taking too long or by crashing it. Such a call is too costly to retry."""


class SandboxLostError(SandboxLimitError):
    """The child process was killed from outside, or failed to start. The same call may well succeed in another."""


class Sandbox:
    """Calls one function in a child process. It is safe to share between threads.

    The child starts on first use, and ends with this object or this process.
    """

    def __init__(self, function: str, subject: str, cpu_seconds: float = 2.0) -> None:
        """`function` is MODULE:NAME, and returns a text and an error message, which is empty if all is well.

        `subject` opens the messages of errors, and `cpu_seconds` is the processor time that one call may take.
        """
        self._start_child = partial(_SandboxProcess, function, subject, cpu_seconds)
        self._lock = threading.Lock()
        self._child: _SandboxProcess | None = None

    def call(self, *arguments: Any) -> str:
        """Return the function's text for these arguments, which must be JSON. An error raises `InputError`."""
        line = json.dumps(arguments).encode() + b"\n"
        if not self._lock.acquire(timeout=_MAX_WAIT_SECONDS):
            spare = self._start_child()
            try:
                return spare.call(line)
            finally:
                spare.close()
        try:
            if self._child is None or not self._child.is_alive():
                self._child = self._start_child()
            return self._child.call(line)
        finally:
            self._lock.release()

    def close(self) -> None:
        """End the child now, once any call has returned. A later call would start another."""
        with self._lock:
            if self._child:
                self._child.close()


class _SandboxProcess:
    """One child process, which answers one call at a time."""

    def __init__(self, function: str, subject: str, cpu_seconds: float) -> None:
        self._subject = subject
        self._cpu_seconds = cpu_seconds
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "treadle.workers.sandbox.child", function, str(cpu_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the daemon to handle
        )
        self.close = weakref.finalize(self, _kill_and_reap, self._process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, line: bytes) -> str:
        """Send one call's arguments, and return its text."""
        reply = self._exchange(line)
        if reply is not None:
            text, error = json.loads(reply)
            if not error:
                return str(text)
        elif self._process.returncode == -signal.SIGPROF:
            error = f"ran for more than {self._cpu_seconds:g} s"
        elif self._process.returncode and -self._process.returncode not in _SELF_INFLICTED_SIGNALS:
            raise SandboxLostError(
                f"{self._subject} lost its process, which ended with {self._process.returncode}".strip()
            )
        else:
            error = f"is too large or too deeply nested: its process ended with {self._process.returncode}"
        error_type = InputError if self.is_alive() else SandboxLimitError
        raise error_type(f"{self._subject} {error}".strip())

    def _exchange(self, line: bytes) -> bytes | None:
        """Send a line and read the reply. If no whole reply comes, close the child and return None."""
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
        return reply if reply.endswith(b"\n") else None


def _kill_and_reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # leaving closes the pipes and reaps it
        process.kill()
    process.wait()
