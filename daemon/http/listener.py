"""The daemon's listening socket."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.workers.protocol.errors import TreadleError

BACKLOG = 4096
# The kernel's default send buffer grows to megabytes, which hides a client that has stopped reading.
SEND_BUFFER_BYTES = 128 << 10
DEAD_PEER_MS = 60_000


def resolve(host: str) -> str:
    """The IP address to listen on. A name with IPv4 and IPv6 addresses gets the IPv4 one, which most clients try."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise TreadleError(f"cannot listen on {host!r}: it is not an address or a known host name") from None
    *_, address = min(found, key=lambda entry: entry[0])
    _, has_zone, zone = host.partition("%")  # the interface of a link-local IPv6 address
    return f"{address[0]}%{zone}" if has_zone else str(address[0])


def bind(host: str, port: int, shares_port: bool = False) -> socket.socket:
    """Bind the port, without listening yet. `host` is an IP address, as `resolve` gives it."""
    with _naming_port(host, port):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shares_port)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
        listener.bind(address)
    # Connections inherit both options.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_PEER_MS)
    return listener


def listen(listener: socket.socket) -> None:
    """Let clients connect."""
    with _naming_port(*listener.getsockname()[:2]):
        listener.listen(BACKLOG)


@contextmanager
def _naming_port(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TreadleError(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0).lower()}") from None


def url_of(listener: socket.socket, scheme: str) -> str:
    host, port, *_ = listener.getsockname()
    return f"{scheme}://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"
