"""The flags for which clients, web pages, host names and proxies may use the daemon."""

import re
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_network
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.tenants.access import (
    DEFAULT_CORS_METHODS,
    LOCAL_ORIGINS,
    AccessSettings,
    host_name,
    normalise_origin,
)
from treadle.daemon.tenants.proxies import IpNetwork

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

_flag = partial(FlagInfo, panel="Browsers and proxies")


@dataclass(frozen=True)
class AccessFlags:
    """CORS, allowed hosts, trusted proxies, and the routes that can be switched off."""

    allow_anonymous: Annotated[
        bool, _flag("--allow-anonymous", help="Serve clients that have no key, even beyond loopback.")
    ] = False
    trusted_proxy: Annotated[
        list[str] | None,
        _flag(metavar="ADDRESS", help="A proxy, or a network of them, whose X-Forwarded-For names the client."),
    ] = None
    cors_origin: Annotated[
        list[str] | None,
        _flag(
            "--cors-origin --cors-origins",
            metavar="ORIGIN",
            help="Pages that may use the API: an origin, localhost or *. Repeat it, or use commas.",
            show_default=LOCAL_ORIGINS,
            fails_closed=True,
        ),
    ] = None
    cors_methods: Annotated[str, _flag(metavar="NAME,NAME", help="The methods that a preflight allows.")] = (
        DEFAULT_CORS_METHODS
    )
    cors_headers: Annotated[str, _flag(metavar="NAME,NAME", help="The headers that a preflight allows.")] = "*"
    cors_credentials: Annotated[
        bool | None, _flag(help="Let those pages send cookies and logins.", show_default="yes, except under *")
    ] = None
    allowed_host: Annotated[
        list[str] | None, _flag(metavar="NAME", help="Another name of this server, such as a proxy's, or *.")
    ] = None
    ui: Annotated[bool, _flag("--ui/--no-ui --webui/--no-webui", help="Serve the console.")] = True
    slots: Annotated[bool, _flag(help="Serve /slots.")] = True

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        origins = tuple(map(_parse_origin, _split_commas(self.cors_origin))) if self.cors_origin else (LOCAL_ORIGINS,)
        allows_credentials = self.cors_credentials
        if allows_credentials is None:
            allows_credentials = "*" not in origins
        access = AccessSettings(
            origins,
            hosts=tuple(map(_parse_host, _split_commas(self.allowed_host))),
            methods=_parse_header_list(self.cors_methods, "--cors-methods").upper(),
            headers=_parse_header_list(self.cors_headers, "--cors-headers"),
            credentials=allows_credentials,
            console=self.ui,
            slots=self.slots,
            allow_anonymous=self.allow_anonymous,
            trusted_proxies=tuple(map(_parse_proxy_network, _split_commas(self.trusted_proxy))),
        )
        return replace(settings, access=access)


def _split_commas(texts: list[str] | None) -> list[str]:
    """The items of a flag that may be repeated and may use commas."""
    items = (item.strip() for text in texts or () for item in text.split(","))
    return [item for item in items if item]


def _parse_origin(text: str) -> str:
    origin = text if text in ("*", LOCAL_ORIGINS) else normalise_origin(text)
    if not origin:
        complaint = f"{text!r} is not localhost, * or an origin with no path, such as https://example.com:8000"
        raise InvalidSettingError(complaint, "--cors-origin")
    return origin


def _parse_host(text: str) -> str:
    name = text if text == "*" else host_name(text)
    if not name:
        raise InvalidSettingError(f"{text!r} is not * or a host name, such as llm.example.com", "--allowed-host")
    return name


def _parse_proxy_network(text: str) -> IpNetwork:
    try:
        network = ip_network(text)
    except ValueError:
        complaint = f"{text!r} is not an IP address or a network, such as 10.0.0.5 or 10.0.0.0/24"
        raise InvalidSettingError(complaint, "--trusted-proxy") from None
    if network.prefixlen == 0:
        complaint = f"{text} would let every client pass for any other: name only the proxies"
        raise InvalidSettingError(complaint, "--trusted-proxy")
    return network


def _parse_header_list(text: str, flag: str) -> str:
    """Names of methods or headers, as the value of a CORS header."""
    names = _split_commas([text])
    if not all(re.fullmatch(r"[\w-]+|\*", name, re.ASCII) for name in names):
        raise InvalidSettingError(f"{text!r} is not a list of names with commas between", flag)
    return ", ".join(names)
