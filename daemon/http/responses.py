"""JSON and server-sent events, and how they are written to a client that may not be reading."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Any, Self

from aiohttp import web

STALL_SECONDS = 10  # a client that takes nothing for this long, with the buffers full, is dropped
KEEP_ALIVE_SECONDS = 10.0  # a stream is silent for less than twice this; proxies give up at 30 or 60
PIECE_BYTES = 64 << 10
SMALL_BYTES = 16 << 10  # well below the 64 KiB at which a transport makes its writer wait
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# ASCII only: clients that split a stream with `splitlines` would break a line at a raw U+2028.
dump_flat = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def dump(value: Any) -> str:
    """As JSON, where an iterator is a list whose items are made and encoded one by one.

    The standard encoder holds the GIL from start to end, so a long list must come as an iterator to spare the loop.
    """
    if isinstance(value, dict):
        return "{" + ",".join([f'"{name}":{dump(each)}' for name, each in value.items()]) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(dump, value))}]"
    if isinstance(value, Iterator):
        return f"[{','.join(map(dump_flat, value))}]"
    return dump_flat(value)


def sse(value: Any, name: str = "") -> str:
    return (f"event: {name}\n" if name else "") + f"data: {dump(value)}\n\n"


class KeepAlive:
    """Gives a silent stream a comment to send. One timer runs for the whole stream, so that a token sets none."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake  # makes the writer call `or_comment`
        self._is_silent, self._is_due = True, False

    def __enter__(self) -> Self:
        self._wind()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def or_comment(self, data: bytes) -> bytes:
        if data:
            self._is_silent = False
        elif self._is_due:
            data = b": keep-alive\n\n"
        self._is_due = False
        return data

    def _wind(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)

    def _tick(self) -> None:
        if self._is_silent:
            self._is_due = True
            self._wake()
        self._is_silent = True
        self._wind()


async def write(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """Raises `ConnectionError` if the client has left, or is dropped."""
    # A small write to an empty buffer cannot wait, and a timer would cost each token more than the rest of its way.
    if 0 < len(data) <= SMALL_BYTES and request.transport and not request.transport.get_write_buffer_size():
        return await response.write(data)
    try:
        for start in range(0, len(data), PIECE_BYTES):
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(data[start : start + PIECE_BYTES])
    except TimeoutError:
        if request.transport:
            request.transport.abort()  # `close` would wait for the client to take what is buffered
        raise ConnectionError("the client stopped reading") from None


async def send_json(request: web.Request, data: bytes) -> web.StreamResponse:
    if len(data) <= PIECE_BYTES:
        return web.Response(body=data, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": str(len(data))})
    await response.prepare(request)
    await write(request, response, data)
    return response
