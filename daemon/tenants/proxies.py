"""Finds a client's address, which a trusted reverse proxy reports in X-Forwarded-For."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

IpNetwork = IPv4Network | IPv6Network


def client_address(peer: str, forwarded_for: Sequence[str], trusted_proxies: Sequence[IpNetwork]) -> str:
    """The nearest address that is not a trusted proxy's, starting from `peer`, the other end of the socket.

    `forwarded_for` holds the request's X-Forwarded-For headers. Each proxy appends the address that called it, so they
    are read from the right. Whatever stands further left was written by the client, and proves nothing.
    """
    address = _parse_address(peer) if trusted_proxies else None
    if address is None:
        return plain_address(peer)
    for entry in reversed(",".join(forwarded_for).split(",")):
        if not any(address in network for network in trusted_proxies):
            break
        caller = _parse_address(entry)
        if caller is None:
            break
        address = caller
    return str(address)


def plain_address(peer: str) -> str:
    """A peer's address without the ::ffff: that a socket listening on :: puts before an IPv4 address."""
    return peer.removeprefix("::ffff:") if "." in peer else peer


def forwarding_digest(forwarded_for: Sequence[str], other_headers: Sequence[str]) -> str:
    """A digest that tells apart the clients of a proxy that is not trusted. It is empty if nothing was forwarded.

    Untrusted headers cannot choose a tenant, but they can divide its cache: the proxy adds the client's address to
    them, so no client can give itself another's digest. A proxy that names no address, as with "unknown", gives
    each request a digest of its own.
    """
    if forwarded_for:
        last_entry = forwarded_for[-1].rpartition(",")[2]
        if _parse_address(last_entry) is None:
            return secrets.token_hex(16)
    headers = "\n".join([*forwarded_for, *other_headers])
    return hashlib.sha256(headers.encode(errors="surrogatepass")).hexdigest()[:32] if headers else ""


def _parse_address(entry: str) -> IPv4Address | IPv6Address | None:
    """One address in its plainest form. Some proxies add the port, or write an IPv4 address as an IPv6 one."""
    text = entry.strip()
    if with_port := re.fullmatch(r"\[(.*)\](?::\d+)?|([\d.]+):\d+", text):
        text = with_port[1] or with_port[2] or ""
    without_zone = text.partition("%")[0]
    try:
        address = ip_address(without_zone)
    except ValueError:
        return None
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address
