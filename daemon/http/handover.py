"""--reuse-port: how a new daemon takes a port over from an old one, with no call refused.

Both bind the port. The new one listens only once it is ready, and from then on the kernel gives it every new
connection. On its signal the old one closes its listener, and goes on answering on the connections that it has.
"""

import asyncio
import ctypes
import socket
import struct
import time
from contextlib import suppress

from aiohttp import web

QUIET_SECONDS = 1.0  # A client that has just had a reply may be sending its next call on the same connection.

_SO_ATTACH_REUSEPORT_CBPF = 51  # Linux's
_BPF_RETURN = 0x06


def take_new_connections(listener: socket.socket) -> None:
    """Have the kernel choose the second of a port's listeners, or the only one. Call it just after `listen`.

    Otherwise the kernel shares connections out, and resets those that reach the old listener just as it closes.
    """
    program = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 1))
    with suppress(OSError):  # A kernel that cannot do this still hands over, with that small risk.
        listener.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(program))
        )


class Handover:
    """An old daemon's side. Once it has begun, each reply tells its client to make a new connection for the next."""

    def __init__(self, app: web.Application) -> None:
        self.has_begun = asyncio.Event()
        app.on_response_prepare.append(self._ask_to_reconnect)
        self._last_busy_at = 0.0

    def is_over(self, is_busy: bool, has_connections: bool) -> bool:
        """Whether no client is likely to call again. Ask it often."""
        now = time.monotonic()
        is_busy = is_busy or not self._last_busy_at  # At the first look, connections may still wait to be accepted.
        if is_busy:
            self._last_busy_at = now
        return not is_busy and (not has_connections or now - self._last_busy_at >= QUIET_SECONDS)

    async def _ask_to_reconnect(self, request: web.Request, response: web.StreamResponse) -> None:
        if self.has_begun.is_set():
            response.headers["Connection"] = "close"
            response.force_close()
