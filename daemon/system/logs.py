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
FLUSH_SECONDS = 2  # at the exit


def json_line(level: str, message: str, **fields: Any) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "message": message} | fields) + "\n"


class JsonLines(io.TextIOBase):
    """Makes a record of each line that is merely printed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._rest = stream, ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        self._stream.write("".join(json_line("info", line.strip()) for line in lines if line.strip()))
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


class Unblocked(io.TextIOBase):
    """A thread does the writing. What finds the backlog full is dropped, and counted."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        self._descriptor, self._encoding = descriptor, encoding
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._changed = threading.Condition()
        self.dropped_lines = 0
        threading.Thread(target=self._run, name="log", daemon=True).start()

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
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog_bytes, FLUSH_SECONDS)

    def _run(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                pieces, self._backlog = self._backlog, deque()
            lost = self._send(data := b"".join(pieces))
            with self._changed:
                self.dropped_lines += lost.count(b"\n")
                self._backlog_bytes -= len(data)
                self._changed.notify_all()
            if not lost and (count := self.dropped_lines - reported):
                reported += count
                logging.getLogger(__name__).warning("%d lines were dropped, because stderr did not take them", count)

    def _send(self, data: bytes) -> bytes:
        """Returns what a full disk or a closed pipe refused."""
        rest = memoryview(data)
        with suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
        return bytes(rest)


class _Handler(logging.Handler):
    """A record's `fields`, given through `extra`, follow its message."""

    def __init__(self, stream: Unblocked, is_json: bool) -> None:
        super().__init__()
        self.stream, self._is_json = stream, is_json

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.stream.write(self.format(record))
        except Exception:
            self.handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        if self._is_json:
            return json_line(
                record.levelname.lower(), record.getMessage(), **fields | ({"trace": trace} if trace else {})
            )
        words = (f"{name}={_quoted(str(value))}" for name, value in fields.items())
        lines = [" ".join([time.strftime("%H:%M:%S"), record.getMessage(), *words])]
        lines += [f"    {line}" for line in trace.splitlines()]
        return "".join(f"{_printable(line)}\n" for line in lines)


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w./:#@{}+-]+", text) else json.dumps(text, ensure_ascii=False)


def _printable(line: str) -> str:
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def dropped_lines() -> int:
    return sum(each.stream.dropped_lines for each in logging.getLogger().handlers if isinstance(each, _Handler))


@contextmanager
def logging_to_stderr(is_json: bool) -> Iterator[None]:
    """Takes over `sys.stderr` too, so that the summary, warnings and libraries keep to the same rules."""
    stream = Unblocked(2, getattr(sys.__stderr__, "encoding", "utf-8"))
    logging.getLogger().addHandler(_Handler(stream, is_json))
    logging.captureWarnings(True)
    if is_json:
        os.environ["TTY_COMPATIBLE"] = "0"  # no bar and no colours, despite FORCE_COLOR
    try:
        with redirect_stderr(cast(TextIO, JsonLines(cast(TextIO, stream)) if is_json else stream)):
            yield
    finally:
        stream.finish()
