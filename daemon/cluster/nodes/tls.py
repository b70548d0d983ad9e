"""Turns on Ray's mutual TLS, with certificates that are derived from the cluster's token."""

import os
import socket
import ssl
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.daemon.cluster.nodes.addresses import CONNECT_SECONDS, HostPort
from treadle.daemon.cluster.nodes.certificates import CertificateAuthority, NodeCertificate
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken
from treadle.workers.files.private_files import FILE_MODE, open_private
from treadle.workers.protocol.errors import TreadleError

USE_TLS = "RAY_USE_TLS"
# Ray's variables that name the authority, the certificate and the key, and what `cluster certify` calls those files.
TLS_FILE_NAMES = {"RAY_TLS_CA_CERT": "ca.crt", "RAY_TLS_SERVER_CERT": "node.crt", "RAY_TLS_SERVER_KEY": "node.key"}


class ClusterTls:
    """This process's certificate, which the Ray processes that it starts use too.

    Ray wants paths, so `paths` names files in memory. That way no key is ever on a disk or outlives the process.
    """

    def __init__(self, token: ClusterToken) -> None:
        if sys.platform != "linux":
            raise TreadleError(f"TLS from the token needs Linux: set {USE_TLS} as the cluster's own nodes have it")
        self._token_source = token.source
        self._authority = CertificateAuthority(token.secret)
        # In the order of `TLS_FILE_NAMES`.
        self.paths = [f"/proc/{os.getpid()}/fd/{os.memfd_create(name)}" for name in TLS_FILE_NAMES.values()]
        self.certify()

    def certify(self, *ips: str) -> None:
        """Replace the certificate with one for these addresses. It takes effect in servers that start afterwards."""
        write_certificate_files(self._authority.issue(ips), self.paths)

    def find_head(self, address: HostPort) -> HostPort:
        """Check that the head has our token, without sending it, and return the address that its certificate names.

        Ray insists on that address, and the head cannot know every name or forwarded address that leads to it.
        """
        authority, certificate, key = self.paths
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key)
        context.set_alpn_protocols(["h2"])
        try:
            with context.wrap_socket(socket.socket()) as connection:
                connection.settimeout(CONNECT_SECONDS)
                connection.connect((address.host, address.port))
                head_certificate: Any = connection.getpeercert()
        except ssl.SSLCertVerificationError:
            raise TreadleError(
                f"Ray's head at {address} refused {self._token_source}: give the cluster's own"
            ) from None
        except OSError:
            raise TreadleError(
                f"what listens at {address} does not answer in TLS, so it was not sent the token. If an older Treadle "
                "started it, upgrade every machine, and run `treadle cluster stop` and `start` or `join` on each. "
                f"For a Ray cluster of your own that has no TLS, set {USE_TLS}=0"
            ) from None
        _kind, head_ip = head_certificate["subjectAltName"][0]
        return HostPort(head_ip, address.port)


def enable_ray_tls(token: ClusterToken | None, is_head: bool = False) -> ClusterTls | None:
    """Turn on Ray's TLS, with a certificate from the token. Call it before Ray is imported.

    Returns None for a cluster whose TLS is its operator's to arrange: one with no token, or where RAY_USE_TLS is set.
    A failure of TLS never falls back to plain text, since whoever could provoke the failure would be sent the token.
    """
    setting = os.environ.get(USE_TLS, "").lower()
    if setting in ("1", "true"):
        for variable in TLS_FILE_NAMES:
            if not os.path.isfile(os.environ.get(variable, "")):  # noqa: PTH113 (`Path.is_file` may raise)
                raise TreadleError(f"{variable} names no file: mend it, or unset {USE_TLS} to get TLS from the token")
        return None
    if setting and is_head:
        raise TreadleError(f"a cluster that Treadle starts is always encrypted: unset {USE_TLS}")
    if setting not in ("", "0", "false"):
        raise TreadleError(f"{USE_TLS} is 1 or 0, not {setting!r}")
    if setting or not token:
        return None
    tls = ClusterTls(token)
    os.environ.update(zip(TLS_FILE_NAMES, tls.paths, strict=True))
    os.environ[USE_TLS] = "1"
    return tls


def write_certificate_files(issued: NodeCertificate, paths: Sequence[str | Path]) -> None:
    """Write a certificate's three files, privately. `paths` are in the order of `TLS_FILE_NAMES`."""
    for path, content in zip(paths, (issued.authority, issued.certificate, issued.key), strict=True):
        with open(path, "wb", opener=open_private) as file:
            os.fchmod(file.fileno(), FILE_MODE)  # A file that was there has kept its mode.
            file.write(content)
