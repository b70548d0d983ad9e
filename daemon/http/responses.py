"""Writes JSON, server-sent events and JSON lines to a client that may not be reading."""

import asyncio
import fcntl
import json
import sys
import termios
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from pydantic_core import to_json

# A client that takes nothing for this long, with the buffers full, is dropped. TCP reports a slow reader's progress
# only every 100 KB or so.
STALL_SECONDS = 45.0
CHUNK_BYTES = 64 << 10
SMALL_WRITE_BYTES = 16 << 10  # well below the 64 KiB at which a transport makes its writer wait
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# Encodes a value that holds no iterator as JSON, in one call.
# It is ASCII only: clients that split a stream with `splitlines` would break a line at a raw U+2028.
dump_plain = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class EncodedJson(str):
    """A value's JSON, which `dump_json` takes as it is. A large value can thus be encoded once, off the event loop."""

    __slots__ = ()


def dump_json(value: Any) -> str:
    """The value as JSON, where an iterator is a list whose items are made and encoded one by one.

    The standard encoder holds the GIL from start to end, so a long list must come as an iterator to spare the loop.
    """
    if isinstance(value, dict):
        return "{" + ",".join([f"{dump_plain(name)}:{dump_json(member)}" for name, member in value.items()]) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(dump_json, value))}]"
    if isinstance(value, Iterator):
        return f"[{','.join(map(dump_plain, value))}]"
    return value if isinstance(value, EncodedJson) else dump_plain(value)


def dump_chunk(value: dict[str, Any]) -> str:
    """`dump_plain` for the chunks of a stream, in a third of the time. Their text is valid Unicode."""
    return to_json(value, ensure_ascii=True).decode()


def sse_event(value: Any, name: str = "") -> str:
    """A server-sent event with the value's JSON as its data."""
    name_line = f"event: {name}\n" if name else ""
    return f"{name_line}data: {dump_json(value)}\n\n"


def typed_event(value: dict[str, Any]) -> str:
    """A server-sent event that is named after its value's `type`. The value holds no iterator."""
    return f"event: {value['type']}\ndata: {dump_chunk(value)}\n\n"


def json_line(value: Any) -> str:
    """One line of a stream in NDJSON."""
    return f"{dump_json(value)}\n"


async def write(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """Write to a response that has begun. Raises `ConnectionError` if the client has left, or is dropped."""
    # A small write to an empty buffer cannot wait, and a timer would cost more than all else done for a token.
    if 0 < len(data) <= SMALL_WRITE_BYTES and request.transport and not request.transport.get_write_buffer_size():
        await response.write(data)
        return
    for start in range(0, len(data), CHUNK_BYTES):
        await _write_while_client_reads(request, response, data[start : start + CHUNK_BYTES])


async def _write_while_client_reads(request: web.Request, response: web.StreamResponse, chunk: bytes) -> None:
    """Wait for the write however slowly the client reads, and drop a client that reads nothing."""
    writing = asyncio.ensure_future(response.write(chunk))
    try:
        await asyncio.sleep(0)  # The chunk joins the buffer.
        while not writing.done():
            unread_bytes = _unread_bytes(request)
            await asyncio.wait([writing], timeout=STALL_SECONDS)
            if not writing.done() and _unread_bytes(request) >= unread_bytes:
                if request.transport:
                    request.transport.abort()  # `close` would wait for the client to take what is buffered.
                raise ConnectionError("the client stopped reading")
        writing.result()
    finally:
        writing.cancel()


def _unread_bytes(request: web.Request) -> int:
    """How much has been written that the client's machine has not taken: in asyncio's buffer, and in the kernel's."""
    transport = request.transport
    if transport is None or transport.is_closing():
        return 0
    queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    return transport.get_write_buffer_size() + int.from_bytes(queued, sys.byteorder)


async def send_json(request: web.Request, data: bytes) -> web.StreamResponse:
    """Reply with JSON that is already encoded. A large reply is written in chunks, so that a stall is noticed."""
    if len(data) <= CHUNK_BYTES:
        return web.Response(body=data, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": str(len(data))})
    await response.prepare(request)
    await write(request, response, data)
    return response
