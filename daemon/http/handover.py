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

from treadle.daemon.http.listener import listen

QUIET_SECONDS = 1.0  # A client that has just had a reply may be sending its next call on the same connection.

_SO_ATTACH_REUSEPORT_CBPF = 51  # Linux's
_BPF_RETURN = 0x06
_SECOND_LISTENER = 1  # its index, in the order in which they began to listen


class Handover:
    """Both ends of one daemon's hold on a shared port."""

    def __init__(self, app: web.Application, listener: socket.socket) -> None:
        self.has_taken_over = asyncio.Event()
        self.has_begun = asyncio.Event()  # handing on. Each reply then tells its client to connect again
        self._listener = listener
        self._last_busy_at = 0.0
        app.on_response_prepare.append(self._ask_to_reconnect)

    def take_over(self) -> None:
        """Listen, and have the kernel choose the second of the port's listeners, or the only one.

        Otherwise the kernel shares connections out, and resets those that reach the old listener just as it closes.
        """
        listen(self._listener)
        program = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, _SECOND_LISTENER))
        length_and_address = struct.pack("HP", 1, ctypes.addressof(program))
        with suppress(OSError):  # A kernel that cannot do this still hands over, with that small risk.
            self._listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, length_and_address)
        self.has_taken_over.set()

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
