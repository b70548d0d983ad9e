"""Who may reach the daemon: from which networks, web pages and host names, and which of its routes are closed."""

import ipaddress
import re
from dataclasses import dataclass

from treadle.daemon.tenants.proxies import IpNetwork
from treadle.workers.protocol.errors import TreadleError

LOCAL_ORIGINS = "localhost"  # among the origins: every page and desktop app of the browser's own machine
DEFAULT_CORS_METHODS = "GET, POST, DELETE, OPTIONS"
# Only an installed program can have these schemes, never a web page. A browser extension's origin has to be listed.
_APP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")
# How a container names the machine that it runs on. Nobody can register a name under .internal.
_CONTAINER_NAMES = ("host.docker.internal", "host.containers.internal")
_AUTHORITY = r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?"  # a host, and perhaps a port
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class OpenServerError(TreadleError):
    """The settings would open the daemon to the network, and the operator has not asked for that."""


@dataclass(frozen=True, slots=True)
class Exposure:
    """What follows from the address that the daemon listens on and from its keys."""

    checks_host: bool  # whether a request's Host header must be one of the daemon's names
    is_private: bool  # whether only this machine can reach the daemon, as far as it knows


@dataclass(frozen=True, slots=True)
class AccessSettings:
    """The settings for CORS, for the Host header, for proxies and for the routes that can be turned off."""

    origins: tuple[str, ...] = (LOCAL_ORIGINS,)  # each as a browser sends it, or "localhost", or *
    hosts: tuple[str, ...] = ()  # the daemon's other names, or *
    methods: str = DEFAULT_CORS_METHODS  # Access-Control-Allow-Methods
    headers: str = "*"  # Access-Control-Allow-Headers
    credentials: bool = True  # Access-Control-Allow-Credentials
    console: bool = True  # whether the web console is served
    slots: bool = True  # whether /slots is served
    allow_anonymous: bool = False  # serve clients that have no key, beyond loopback too
    trusted_proxies: tuple[IpNetwork, ...] = ()

    def exposure(self, address: str, needs_key: bool) -> Exposure:
        """Decides how exposed the daemon is on this IP address, before it listens. Raises if it would be open to all.

        This is the one check of who may reach the daemon.
        """
        on_loopback = is_loopback(address)
        if not (on_loopback or needs_key or self.allow_anonymous):
            raise OpenServerError(
                f"anyone who can reach {address} could use this server, because it has no API key. "
                "Give --api-key or --api-key-file, or --allow-anonymous to serve without one"
            )
        # On a network the daemon has names that it cannot know. It answers to them all only where a key keeps out
        # the pages that would use DNS rebinding.
        checks_host = on_loopback or bool(self.hosts) or not needs_key
        has_proxy = bool(self.hosts or self.trusted_proxies)  # an extra host name implies a proxy
        return Exposure(checks_host, is_private=on_loopback and not has_proxy)

    def allows_origin(self, origin: str, host: str) -> bool:
        """Whether a page of this origin may call the daemon. `host` is the request's Host header."""
        origin = normalise_origin(origin) or ""
        if "*" in self.origins or origin in self.origins:
            return True
        scheme, _, authority = origin.partition("://")
        name = host_name(authority)
        if scheme in _DEFAULT_PORTS:
            is_own_page = origin == normalise_origin(f"{scheme}://{host}") or name in self.hosts
            if is_own_page:
                return True
        return LOCAL_ORIGINS in self.origins and (scheme in _APP_SCHEMES or is_loopback(name or ""))

    def allows_host(self, host: str) -> bool:
        """Whether the daemon answers to this Host header.

        A page reaches it by DNS rebinding only under a name that the page's author controls, never under an address.
        """
        name = host_name(host) or ""
        if "*" in self.hosts or name in self.hosts:
            return True
        return name in _CONTAINER_NAMES or is_loopback(name) or _parse_ip(name) is not None


def normalise_origin(text: str) -> str | None:
    """An origin as a browser would send it: in lower case, with no default port. None if it is not an origin."""
    text = text.lower()
    if text in ("null", "file://"):
        return text
    match = re.fullmatch(rf"([a-z][a-z0-9+.-]*)://{_AUTHORITY}/?", text, re.ASCII)
    if not match:
        return None
    scheme, name, port = match.groups()
    return f"{scheme}://{name}" if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{scheme}://{name}:{port}"


def host_name(authority: str) -> str | None:
    """The host in `host[:port]`: in lower case, with no brackets or final dot. None if it is malformed."""
    match = re.fullmatch(_AUTHORITY, authority.lower(), re.ASCII)
    return match[1].strip("[]").removesuffix(".") if match else None


def is_loopback(name: str) -> bool:
    """Whether a host is a loopback address, `localhost` or a name under it."""
    address = _parse_ip(name)
    return address.is_loopback if address else name.rpartition(".")[2] == "localhost"


def _parse_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
