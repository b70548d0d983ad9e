"""The flags for API keys and TLS."""

import csv
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.tenants.key_file import KEY_RULE, PLACEHOLDER_MESSAGE, is_key, is_placeholder

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

KEYS_AND_LOG_PANEL = "Keys, TLS and the log"

_key_flag = partial(FlagInfo, metavar="KEY", panel=KEYS_AND_LOG_PANEL, fails_closed=True, is_secret=True)
_path_flag = partial(FlagInfo, metavar="PATH", panel=KEYS_AND_LOG_PANEL, fails_closed=True)


@dataclass(frozen=True, repr=False)
class KeyFlags:
    """The keys that clients send, and the server's certificate."""

    api_key: Annotated[list[str] | None, _key_flag(help="A key that clients must send. Repeat it, or use commas.")] = (
        None
    )
    admin_key: Annotated[list[str] | None, _key_flag(help="A key that also opens /metrics, /workers and /slots.")] = (
        None
    )
    api_key_file: Annotated[
        str | None, _path_flag(help="Keys, one a line or as TOML with limits. Reloaded on a change.")
    ] = None
    ssl_cert_file: Annotated[str | None, _path_flag(help="Serve HTTPS with this PEM chain.")] = None
    ssl_key_file: Annotated[str | None, _path_flag(help="Its private key.")] = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        _refuse_empty_path(self.api_key_file, "--api-key-file")
        _refuse_empty_path(self.ssl_cert_file, "--ssl-cert-file")
        _refuse_empty_path(self.ssl_key_file, "--ssl-key-file")
        tls_files = None
        if self.ssl_cert_file and self.ssl_key_file:
            tls_files = (self.ssl_cert_file, self.ssl_key_file)
        elif self.ssl_cert_file or self.ssl_key_file:
            raise InvalidSettingError("TLS needs both --ssl-cert-file and --ssl-key-file, which may name the same file")
        return replace(
            settings,
            api_keys=_parse_keys(self.api_key, "--api-key"),
            admin_keys=_parse_keys(self.admin_key, "--admin-key"),
            api_key_file=self.api_key_file,
            tls_files=tls_files,
        )


def _refuse_empty_path(path: str | None, flag: str) -> None:
    """An empty path most likely comes from an unset shell variable, which must not leave the server open."""
    if path == "":
        raise InvalidSettingError("it is empty. Give a path, or remove this setting", flag)


def _parse_keys(texts: list[str] | None, flag: str) -> tuple[str, ...]:
    """The keys in a flag's values, which commas separate. As in llama-server, double quotes keep a comma in a key."""
    if not texts:
        return ()
    try:
        rows = [next(csv.reader([text.strip()], skipinitialspace=True, strict=True)) for text in texts]
    except csv.Error:
        raise InvalidSettingError("it has a line break, or a quote that is not closed", flag) from None
    keys = tuple(cell.strip() for row in rows for cell in row if cell.strip())
    if not keys or not all(map(is_key, keys)):
        raise InvalidSettingError(f"{KEY_RULE}. Give one, or remove this setting", flag)
    if any(map(is_placeholder, keys)):
        raise InvalidSettingError(PLACEHOLDER_MESSAGE, flag)
    return keys
