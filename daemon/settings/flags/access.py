"""The flags for which clients, pages, names and proxies may use the daemon."""

import re
from ipaddress import ip_network
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags.groups import Fields
from treadle.daemon.tenants.access import LOCAL, METHODS, Access, host_name, plain_origin
from treadle.daemon.tenants.proxies import Network


def _flag(*names: str, **more: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Browsers and proxies", **more)


def access_group(
    allow_anonymous: Annotated[
        bool, _flag("--allow-anonymous", help="Serve clients that have no key, even beyond loopback.")
    ] = False,
    trusted_proxy: Annotated[
        list[str] | None,
        _flag(metavar="ADDRESS", help="A proxy, or a network of them, whose X-Forwarded-For names the client."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        _flag(
            *("--cors-origin", "--cors-origins"),
            metavar="ORIGIN",
            help="Pages that may use the API: an origin, localhost or *. Repeat it, or use commas.",
            show_default=LOCAL,
        ),
    ] = None,
    cors_methods: Annotated[str, _flag(metavar="NAME,NAME", help="The methods that a preflight allows.")] = METHODS,
    cors_headers: Annotated[str, _flag(metavar="NAME,NAME", help="The headers that a preflight allows.")] = "*",
    cors_credentials: Annotated[
        bool | None, _flag(help="Let those pages send cookies and logins.", show_default="yes, except under *")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, _flag(metavar="NAME", help="Another name of this server, such as a proxy's, or *.")
    ] = None,
    ui: Annotated[bool, _flag("--ui/--no-ui", "--webui/--no-webui", help="Serve the console.")] = True,
    slots: Annotated[bool, _flag(help="Serve /slots.")] = True,
) -> Fields:
    origins = tuple(map(_origin, _split(cors_origin))) if cors_origin else (LOCAL,)
    access = Access(
        origins,
        hosts=tuple(map(_host, _split(allowed_host))),
        methods=_names(cors_methods, "--cors-methods").upper(),
        headers=_names(cors_headers, "--cors-headers"),
        credentials="*" not in origins if cors_credentials is None else cors_credentials,
        console=ui,
        slots=slots,
        allow_anonymous=allow_anonymous,
        trusted_proxies=tuple(map(_proxy_network, _split(trusted_proxy))),
    )
    return {"access": access}


def _split(texts: list[str] | None) -> list[str]:
    return [each.strip() for text in texts or () for each in text.split(",") if each.strip()]


def _origin(text: str) -> str:
    if origin := text if text in ("*", LOCAL) else plain_origin(text):
        return origin
    raise typer.BadParameter(
        f"{text!r} is not localhost, * or an origin with no path, such as https://example.com:8000",
        param_hint="--cors-origin",
    )


def _host(text: str) -> str:
    if name := text if text == "*" else host_name(text):
        return name
    raise typer.BadParameter(f"{text!r} is not * or a host name, such as llm.example.com", param_hint="--allowed-host")


def _proxy_network(text: str) -> Network:
    try:
        network = ip_network(text)
    except ValueError:
        complaint = f"{text!r} is not an IP address or a network, such as 10.0.0.5 or 10.0.0.0/24"
        raise typer.BadParameter(complaint, param_hint="--trusted-proxy") from None
    if network.prefixlen == 0:
        complaint = f"{text} would let every client pass for any other: name only the proxies"
        raise typer.BadParameter(complaint, param_hint="--trusted-proxy")
    return network


def _names(text: str, flag: str) -> str:
    if not all(re.fullmatch(r"[\w-]+|\*", each, re.ASCII) for each in _split([text])):
        raise typer.BadParameter(f"{text!r} is not a list of names with commas between", param_hint=flag)
    return ", ".join(_split([text]))
