"""The daemon's stderr: one line a record, plain or JSON, and never a wait for whoever reads it."""

import io
import json
import logging
import os
import re
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from datetime import UTC, datetime
from typing import Any, TextIO, cast

MAX_BACKLOG_BYTES = 8 << 20
EXIT_FLUSH_SECONDS = 2
_BARE_WORD = re.compile(r"[\w./:#@{}+-]+")


def json_line(level: str, message: str, **fields: Any) -> str:
    """One record of the JSON log, with its newline."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "message": message} | fields) + "\n"


class JsonLogStream(io.TextIOBase):
    """A stream that turns each line that is printed to it into a record of the JSON log."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._partial_line = ""

    def write(self, text: str) -> int:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        self._stream.write("".join(json_line("info", line.strip()) for line in lines if line.strip()))
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


class NonBlockingStream(io.TextIOBase):
    """A stream whose `write` never waits: a thread does the writing. Text is dropped if the backlog is full."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        self._descriptor = descriptor
        self._encoding = encoding
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0  # including the bytes that the thread is writing
        self._changed = threading.Condition()
        self.dropped_lines = 0
        threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        data = text.encode(self._encoding, "backslashreplace")
        with self._changed:
            if self._backlog_bytes + len(data) > MAX_BACKLOG_BYTES:
                self.dropped_lines += data.count(b"\n")
            elif data:
                self._backlog.append(data)
                self._backlog_bytes += len(data)
                self._changed.notify_all()
        return len(text)

    def finish(self) -> None:
        """Waits a short while for the backlog to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog_bytes, EXIT_FLUSH_SECONDS)

    def _write_backlog(self) -> None:
        reported_lines = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                pieces = self._backlog
                self._backlog = deque()
            data = b"".join(pieces)
            unwritten = self._write_all(data)
            with self._changed:
                self.dropped_lines += unwritten.count(b"\n")
                self._backlog_bytes -= len(data)
                self._changed.notify_all()
            count = self.dropped_lines - reported_lines
            if count and not unwritten:  # stderr works again, so the warning can get through
                reported_lines += count
                logging.getLogger(__name__).warning("%d lines were dropped, because stderr did not take them", count)

    def _write_all(self, data: bytes) -> bytes:
        """Writes `data`, however long that takes. Returns what a full disk or a closed pipe refused."""
        rest = memoryview(data)
        with suppress(OSError):
            while rest:
                try:
                    written_bytes = os.write(self._descriptor, rest)
                    rest = rest[written_bytes:]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
        return bytes(rest)


class _LineHandler(logging.Handler):
    """Writes each log record as a line, plain or JSON. Its `fields`, given through `extra`, follow its message."""

    def __init__(self, stream: NonBlockingStream, is_json: bool) -> None:
        super().__init__()
        self.stream = stream
        self._is_json = is_json

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.stream.write(self.format(record))
        except Exception:
            self.handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        if self._is_json:
            if trace:
                fields["trace"] = trace
            return json_line(record.levelname.lower(), record.getMessage(), **fields)
        words = [f"{name}={_quote_if_needed(str(value))}" for name, value in fields.items()]
        lines = [" ".join([time.strftime("%H:%M:%S"), record.getMessage(), *words])]
        lines += [f"    {line}" for line in trace.splitlines()]
        return "".join(f"{_escape_unprintable(line)}\n" for line in lines)


def _quote_if_needed(text: str) -> str:
    return text if _BARE_WORD.fullmatch(text) else json.dumps(text, ensure_ascii=False)


def _escape_unprintable(line: str) -> str:
    """Escapes newlines and control codes, so that a client's words cannot forge a line or command a terminal."""
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def dropped_lines() -> int:
    """How many lines stderr has not taken since the start."""
    handlers = logging.getLogger().handlers
    return sum(handler.stream.dropped_lines for handler in handlers if isinstance(handler, _LineHandler))


@contextmanager
def logging_to_stderr(is_json: bool) -> Iterator[None]:
    """Sends the log to stderr. It takes over `sys.stderr` too, so that all other output keeps to the same rules."""
    stream = NonBlockingStream(2, getattr(sys.__stderr__, "encoding", "utf-8"))
    logging.getLogger().addHandler(_LineHandler(stream, is_json))
    logging.captureWarnings(True)
    if is_json:
        os.environ["TTY_COMPATIBLE"] = "0"  # no bar and no colours, despite FORCE_COLOR
    stderr = JsonLogStream(cast(TextIO, stream)) if is_json else stream
    try:
        with redirect_stderr(cast(TextIO, stderr)):
            yield
    finally:
        stream.finish()
