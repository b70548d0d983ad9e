"""Accepts connections, limits their number, and closes those that stay idle or never finish sending their headers."""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any, NoReturn

from aiohttp import web
from aiohttp.http_exceptions import BadHttpMethod, HttpProcessingError, LineTooLong
from aiohttp.typedefs import Handler

from treadle.daemon.http.errors import error_response
from treadle.daemon.http.request_context import ServerState
from treadle.daemon.http.request_log import log_unparsed_request
from treadle.daemon.tenants.proxies import plain_address

log = logging.getLogger(__name__)

HEADER_SECONDS = 20.0  # for a TLS handshake, and for a request's line and headers
IDLE_SECONDS = 120.0  # between two requests; longer than proxies keep an idle connection, so that they close first
MAX_HEADER_BYTES = 32 << 10  # of the request's line, and of each header
MAX_CONNECTIONS = 65536
RESERVED_FILES = 256  # for Ray, the model's files and the sandboxes
DISCARD_BYTES_PER_SECOND = 32 << 20  # of refused requests' bodies, over all connections
SWEEP_SECONDS = 1.0
ACCEPT_BATCH = 1024  # connections in one turn of the event loop, at most
ACCEPT_RETRY_SECONDS = 0.1
WARNING_SECONDS = 60.0  # the least time between two copies of a warning in the log


def connection_cap(file_limit: int) -> int:
    """How many connections may be open, given the process's limit on open files."""
    return min(MAX_CONNECTIONS, max(file_limit - RESERVED_FILES, file_limit // 2))


class ClientConnection(web.RequestHandler):
    """aiohttp's handler of one connection, with a deadline for whatever the client has yet to send."""

    def __init__(self, server: web.Server, state: ServerState, address: str, discard_turn: asyncio.Lock) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # as aiohttp's documentation says to switch it off
            auto_decompress=False,  # body.py inflates a body, within its limit and only once the caller is admitted
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self.address = address
        self.closed = asyncio.Event()
        self.deadline: float | None = monotonic() + HEADER_SECONDS  # None while a request is being served
        self._state = state
        self._discard_turn = discard_turn
        self._request: web.BaseRequest | None = None

    @property
    def is_waiting_for_client(self) -> bool:
        """Whether the connection has not received a whole request, so that closing it loses no work."""
        return self._request is None or not self._request.content.is_eof()

    def begin_request(self, request: web.BaseRequest) -> None:
        self._request = request
        self.deadline = None

    def data_received(self, data: bytes) -> None:
        if self.deadline is not None and data:  # A request has begun. Further bytes do not buy it more time.
            self.deadline = min(self.deadline, monotonic() + HEADER_SECONDS)
        super().data_received(data)

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        # The deadline runs from here, so that it also ends a client which never takes the reply's last bytes.
        self.deadline = monotonic() + IDLE_SECONDS
        try:
            response, has_client_left = await super().finish_response(request, resp, start_time)
            if not has_client_left and not request.content.is_eof():
                await self._discard_body(request)
            return response, has_client_left
        finally:
            self._request = None

    async def _discard_body(self, request: web.BaseRequest) -> None:
        """Read and drop the body of a refused request, since many clients look at no reply until they have sent it all.

        All connections share one rate, so that a flood of refused bodies takes little of the event loop's time.
        """
        with suppress(web.RequestPayloadError, HttpProcessingError, ConnectionError):
            while discarded := await request.content.readany():
                if not request.content.is_eof():
                    async with self._discard_turn:
                        await asyncio.sleep(len(discarded) / DISCARD_BYTES_PER_SECOND)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.closed.set()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Answer malformed HTTP with a JSON error, which is logged and counted like any other refusal."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong):
            status, cause = 431, f"the request's line or one of its headers is longer than {MAX_HEADER_BYTES} bytes"
        elif isinstance(exc, BadHttpMethod):
            cause = "the request is not HTTP: check whether the URL should begin with http or https"
        else:
            cause = "the request is not valid HTTP, or has too many headers"  # aiohttp's message quotes the request.
        log_unparsed_request(self._state, self.address, status, cause)
        response = error_response(status, cause)
        response.force_close()
        return response


@web.middleware
async def track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The middleware that tells a connection that a request's headers have arrived."""
    if isinstance(request.protocol, ClientConnection):
        request.protocol.begin_request(request)
    return await handler(request)


class ConnectionAcceptor:
    """Serves a listening socket, with at most `cap` connections.

    At the cap, a new connection replaces one from the address that has the most connections. So one client can use
    every connection while nobody else comes, and cannot keep anybody out.
    """

    def __init__(self, server: web.Server, state: ServerState, tls: ssl.SSLContext | None, cap: int) -> None:
        self._server = server
        self._state = state
        self._tls = tls
        self._cap = cap
        self._tasks_by_address: dict[str, dict[ClientConnection, asyncio.Task[None]]] = {}  # the oldest first
        self._discard_turn = asyncio.Lock()
        self._warned_at: dict[str, float] = {}

    async def accept(self, listener: socket.socket) -> None:
        """Accept connections until cancelled. Cancelling leaves the accepted connections open."""
        listener.setblocking(False)
        for attempt in count(1):
            # Waiting clients are accepted with no pause. One turn of a busy event loop for each would starve them.
            if attempt % ACCEPT_BATCH == 0:
                await asyncio.sleep(0)
            try:
                client, peer = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionAbortedError:
                continue
            except OSError as error:
                self._warn("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            address = plain_address(peer[0])
            if self._is_full:
                await asyncio.sleep(0)  # The latest tasks take their sockets, and closed ones give back their files.
            if not self._is_full or self._make_room_for(address):
                self._add(client, address)
            else:
                client.close()

    def accept_last(self, listener: socket.socket) -> None:
        """Accept the connections that are waiting, which closing the listener would reset."""
        with suppress(OSError):
            while True:
                client, peer = listener.accept()
                self._add(client, plain_address(peer[0]))

    @property
    def _is_full(self) -> bool:
        return self._state.ledger.total_connections >= self._cap

    def _add(self, client: socket.socket, address: str) -> None:
        connection = ClientConnection(self._server, self._state, address, self._discard_turn)
        task = asyncio.create_task(self._hold(connection, client))
        task.add_done_callback(lambda _: self._forget(connection))
        self._tasks_by_address.setdefault(address, {})[connection] = task
        self._state.ledger.open_connection(address)

    async def _hold(self, connection: ClientConnection, client: socket.socket) -> None:
        """Connect the socket to its handler, after any TLS handshake, and wait until it closes."""
        loop = asyncio.get_running_loop()
        with suppress(OSError):  # The client left, or its handshake failed.
            transport, _ = await loop.connect_accepted_socket(lambda: connection, client, ssl=self._tls)
            try:
                await connection.closed.wait()
            finally:
                if not connection.closed.is_set():  # This task was cancelled, which is how we close a connection.
                    transport.abort()

    def _forget(self, connection: ClientConnection) -> None:
        tasks = self._tasks_by_address.get(connection.address, {})
        if tasks.pop(connection, None):
            self._state.ledger.close_connection(connection.address)
            if not tasks:
                del self._tasks_by_address[connection.address]

    def _close(self, connection: ClientConnection) -> None:
        self._tasks_by_address[connection.address][connection].cancel()
        self._forget(connection)

    def _make_room_for(self, address: str) -> bool:
        """Close a connection to make room for a new one from `address`, and return whether any was closed.

        The victim is the oldest connection that waits for its client, of the address with the most connections that
        has one. If every connection is being served, the victim is the newest of the address with the most, but only
        if `address` has at least two connections fewer.
        """
        self._warn(
            "%d connections are open, which is the most: idle ones are closed to make room. Raise ulimit -n", self._cap
        )
        ledger = self._state.ledger
        addresses = sorted(self._tasks_by_address, key=ledger.connections_of, reverse=True)
        connections = (connection for holder in addresses for connection in self._tasks_by_address[holder])
        victim = next((connection for connection in connections if connection.is_waiting_for_client), None)
        if victim is None and ledger.connections_of(addresses[0]) > ledger.connections_of(address) + 1:
            victim = next(reversed(self._tasks_by_address[addresses[0]]))
        if victim:
            self._close(victim)
        return victim is not None

    async def close_overdue(self) -> NoReturn:
        """Close each connection whose client has missed its deadline."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = monotonic()
            connections = [connection for tasks in self._tasks_by_address.values() for connection in tasks]
            for connection in connections:
                if connection.deadline is not None and connection.deadline <= now:
                    self._close(connection)

    def _warn(self, message: str, *arguments: Any) -> None:
        now = monotonic()
        if message not in self._warned_at or now - self._warned_at[message] >= WARNING_SECONDS:
            self._warned_at[message] = now
            log.warning(message, *arguments)
