"""Writes a stream's small pieces straight to its socket, without waking its handler's task.

Waking a task and passing through aiohttp's coroutines would cost a token more than all that the daemon does for it.
"""

import asyncio

from aiohttp import web
from aiohttp.http import StreamWriter


class DirectWrites:
    """The daemon's writers that have text to send. They send it together, once in a turn of the event loop.

    A daemon that has fallen behind handles several frames in a turn, so each system call then carries more tokens.
    """

    def __init__(self) -> None:
        self._due: list[DirectWriter] = []

    def add(self, writer: "DirectWriter") -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._flush)
        self._due.append(writer)

    def _flush(self) -> None:
        due, self._due = self._due, []
        for writer in due:
            writer.flush()


class DirectWriter:
    """Adds text to a response whose headers have been sent. Call `flush` before writing to it by other means."""

    def __init__(self, request: web.Request, writes: DirectWrites) -> None:
        if request.transport is None:
            raise ConnectionError("the client has left")
        assert isinstance(request.writer, StreamWriter)
        self.has_written = False  # The caller may reset it.
        self.is_drained = True  # The write buffer was empty after the last `flush`. If not, use `responses.write`.
        self._transport = request.transport
        self._is_chunked = request.writer.chunked  # An HTTP/1.0 client gets no chunks.
        self._writes = writes
        self._unsent = ""

    def add(self, text: str) -> None:
        if text and not self._unsent:
            self._writes.add(self)
        self._unsent += text

    def flush(self) -> None:
        data = self._unsent.encode()
        self._unsent = ""
        if self._transport.is_closing():  # The client has left, and the handler is about to be cancelled.
            return
        if data:
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
            self.has_written = True
        self.is_drained = not self._transport.get_write_buffer_size()
