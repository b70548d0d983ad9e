"""A cluster's addresses and ports. Nothing here names an address outside it."""

import fcntl
import re
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.workers.protocol.errors import TreadleError

HEAD_PORT = 6379
# A node's other ports count from its head's. The last three are used only if `ray[default]` is installed.
SERVICE_PORTS = (
    "node_manager_port",
    "object_manager_port",
    "runtime_env_agent_port",
    "dashboard_agent_listen_port",
    "metrics_agent_port",
    "metrics_export_port",
)
FIRST_WORKER_PORT, LAST_PORT = 21, 120
HIGHEST_HEAD_PORT = 65535 - LAST_PORT
KNOCK_SECONDS = 5
SIOCGIFADDR = 0x8915


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def read_address(text: str) -> Address:
    match = re.fullmatch(r"([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::(\d{1,5}))?", text.strip(), re.ASCII)
    if not match or not 0 < (port := int(match[2] or HEAD_PORT)) <= 65535:
        raise TreadleError(f"the address of Ray's head is HOST:PORT, such as 10.0.0.1:{HEAD_PORT}, not {text[:80]!r}")
    return Address(match[1], port)


def knock(address: Address, seconds: float = KNOCK_SECONDS) -> str:
    """Returns our own address on the way there. Raises `OSError` if nothing listens."""
    with socket.socket() as probe:
        probe.settimeout(seconds)
        probe.connect((address.host, address.port))
        return str(probe.getsockname()[0])


def is_ours(ip: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        probe.bind((ip, 0))
        return True
    return False


def interface_ips() -> dict[str, str]:
    """The IPv4 address of each network interface but loopback, by the interface's name."""
    ips: dict[str, str] = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                ip = socket.inet_ntoa(fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24])
                ips |= {} if ip.startswith("127.") else {name: ip}
    return ips


def own_ip() -> str:
    """That of the interface with the default route, or else of the only one."""
    ips = interface_ips()
    routes = map(str.split, Path("/proc/net/route").read_text().splitlines()[1:])
    defaults = sorted((int(each[6]), each[0]) for each in routes if each[7] == "00000000" and each[0] in ips)
    if defaults:
        return ips[defaults[0][1]]
    if len(ips) != 1:
        found = f"the addresses {', '.join(ips.values())}" if ips else "no network address"
        raise TreadleError(f"this machine has {found}: say with --node-ip where the other nodes can reach it")
    return ips.popitem()[1]


def check_ports(head_port: int, is_head: bool) -> None:
    for port in range(head_port + (not is_head), head_port + len(SERVICE_PORTS) + 1):
        try:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("", port))
        except OSError as error:
            raise TreadleError(
                f"port {port} cannot be used ({error.strerror}): free it, or start the cluster with another --port"
            ) from None
