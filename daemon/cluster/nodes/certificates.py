"""A cluster's TLS certificates, which are all derived from its token.

The key of the certificate authority is derived from the token. So every machine that has the token arrives at the same
authority and signs a certificate for itself, and no file has to be carried from one to another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

# Machines must agree on these constants, and on how the key is derived, or they cannot join each other.
_SALT = b"treadle cluster certificate authority, version 1"
_AUTHORITY_NAME = "Treadle cluster"
# A certificate is good for as long as the token is, whatever a machine's clock says.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, tzinfo=UTC)


@dataclass(frozen=True, slots=True, repr=False)
class NodeCertificate:
    """The three PEM files that Ray's TLS needs."""

    authority: bytes
    certificate: bytes
    key: bytes


class CertificateAuthority:
    """The authority that a token stands for. It issues the certificates of the cluster's machines."""

    def __init__(self, token: str) -> None:
        # scrypt, because whoever connects sees a signature against which to try guesses at the token.
        seed = Scrypt(_SALT, length=31, n=1 << 14, r=8, p=1).derive(token.encode())
        # 31 bytes are always below the order of the curve, and a key may not be 0.
        self._key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
        self._certificate = self._sign(_AUTHORITY_NAME, self._key, x509.BasicConstraints(ca=True, path_length=0))

    def issue(self, ips: Sequence[str]) -> NodeCertificate:
        """A new key, certified for these addresses in their order, and then for loopback."""
        key = ec.generate_private_key(ec.SECP256R1())
        addresses = [x509.IPAddress(ip_address(ip)) for ip in dict.fromkeys([*ips, "127.0.0.1"])]
        names = x509.SubjectAlternativeName([*addresses, x509.DNSName("localhost")])
        return NodeCertificate(
            authority=self._certificate,
            certificate=self._sign("Treadle node", key, names),
            key=key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        )

    def _sign(self, subject: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        """A certificate for this key, in PEM, signed by the authority."""
        builder = (
            x509.CertificateBuilder()
            .issuer_name(_x509_name(_AUTHORITY_NAME))
            .subject_name(_x509_name(subject))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(_VALID_FROM)
            .not_valid_after(_VALID_UNTIL)
            .add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _x509_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
