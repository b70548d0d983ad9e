"""A cluster's addresses and ports. Nothing here names an address outside the cluster."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from treadle.workers.protocol.errors import TreadleError

DEFAULT_HEAD_PORT = 6379
# A node's ports are numbered up from the head's port. These services come first, named as in Ray's parameters.
# The last three are used only if `ray[default]` is installed.
SERVICE_PORTS = (
    "node_manager_port",
    "object_manager_port",
    "runtime_env_agent_port",
    "dashboard_agent_listen_port",
    "metrics_agent_port",
    "metrics_export_port",
)
# Ray's worker processes take the rest. These two are offsets from the head's port as well.
FIRST_WORKER_PORT_OFFSET = 21
LAST_PORT_OFFSET = 120
MAX_HEAD_PORT = 65535 - LAST_PORT_OFFSET

CONNECT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class HostPort:
    """A host and a TCP port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def parse_head_address(text: str) -> HostPort:
    """Parse the head's address, HOST or HOST:PORT."""
    match = re.fullmatch(r"(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::(?P<port>\d{1,5}))?", text.strip(), re.ASCII)
    if match:
        port = int(match["port"] or DEFAULT_HEAD_PORT)
        if 1 <= port <= 65535:
            return HostPort(match["host"], port)
    raise TreadleError(
        f"the address of Ray's head is HOST:PORT, such as 10.0.0.1:{DEFAULT_HEAD_PORT}, not {text[:80]!r}"
    )


def probe_tcp(address: HostPort, timeout_seconds: float = CONNECT_SECONDS) -> str:
    """Connect to the address, and return the local IP that the connection used. Raises `OSError` if nothing listens."""
    with socket.socket() as probe:
        probe.settimeout(timeout_seconds)
        probe.connect((address.host, address.port))
        local_ip, _ = probe.getsockname()
        return str(local_ip)


def is_local_ip(ip: str) -> bool:
    """Whether this machine has that IP address."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((ip, 0))
        return True
    return False


def interface_ips() -> dict[str, str]:
    """The first IPv4 address of each network interface but loopback, by the interface's name."""
    addresses = psutil.net_if_addrs()
    ips = {}
    for _, name in socket.if_nameindex():  # psutil lists aliases such as eth0:1 too.
        ip = next((entry.address for entry in addresses.get(name, ()) if entry.family == socket.AF_INET), None)
        if ip and not ip.startswith("127."):
            ips[name] = ip
    return ips


def own_ip() -> str:
    """This machine's IP address: that of the interface with the default route, or else of the only one."""
    ips = interface_ips()
    for interface in _default_route_interfaces():
        if interface in ips:
            return ips[interface]
    if len(ips) != 1:
        found = f"the addresses {', '.join(ips.values())}" if ips else "no network address"
        raise TreadleError(f"this machine has {found}: say with --node-ip where the other nodes can reach it")
    (only_ip,) = ips.values()
    return only_ip


def check_ports_are_free(head_port: int, is_head: bool) -> None:
    """Raise `TreadleError` if this machine cannot listen on a port that its node needs."""
    first_port = head_port if is_head else head_port + 1
    for port in range(first_port, head_port + len(SERVICE_PORTS) + 1):
        try:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("", port))
        except OSError as error:
            raise TreadleError(
                f"port {port} cannot be used ({error.strerror}): free it, or start the cluster with another --port"
            ) from None


def _default_route_interfaces() -> list[str]:
    """The interfaces that have a default route, the preferred one first. psutil knows nothing of routes."""
    _header, *lines = Path("/proc/net/route").read_text().splitlines()
    routes = []
    for line in lines:
        interface, _destination, _gateway, _flags, _references, _uses, metric, mask, *_ = line.split()
        if mask == "00000000":
            routes.append((int(metric), interface))
    return [interface for _, interface in sorted(routes)]
