"""The keys and the TLS certificate: read at the start, and again whenever their files change."""

import asyncio
import logging
import ssl
from pathlib import Path
from typing import NoReturn

from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.text_files import read_text
from treadle.daemon.system.watched_files import POLL_SECONDS, WatchedFiles
from treadle.daemon.tenants.key_file import keys_still_listed, parse_keys, read_keys
from treadle.daemon.tenants.keyring import Keyring
from treadle.workers.protocol.errors import InputError

log = logging.getLogger(__name__)

_MAX_PEM_BYTES = 1 << 20


class Credentials:
    """A daemon's keyring and TLS context. Both are updated in place while `watch` runs."""

    def __init__(self, settings: ServeSettings) -> None:
        self.keyring = Keyring(settings.api_keys, settings.admin_keys, admits_anonymous=not settings.needs_key)
        self.tls: ssl.SSLContext | None = None
        self._read_error = ""  # why the key file could not be read at the last try
        self._watched: list[WatchedFiles] = []
        # Each watch begins before its first read, so that a change between the two is not missed.
        if path := settings.api_key_file:
            self._watched.append(WatchedFiles(lambda: [Path(path)], lambda: self._reload_keys(path)))
            self.keyring.load(read_keys(path))
        if files := settings.tls_files:
            self._watched.append(WatchedFiles(lambda: map(Path, files), lambda: self._reload_certificate(*files)))
            self.tls = _load_certificate(*files)

    async def watch(self) -> NoReturn:
        """Reload the files whenever they change."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for watched in self._watched:
                await watched.poll()

    async def _reload_keys(self, path: str) -> bool:
        """Load the key file again, and return whether it could be read.

        A key that is no longer seen in the file is revoked, even if the file is faulty or cannot be read.
        """
        try:
            text = await asyncio.to_thread(read_text, path)
        except InputError as error:
            self.keyring.keep_only({})
            if str(error) != self._read_error:
                log.error("%s. None of its keys is admitted", error)
            self._read_error = str(error)
            return False
        self._read_error = ""
        try:
            keys = await asyncio.to_thread(parse_keys, text, path)
        except InputError as error:
            kept = self.keyring.keep_only(await asyncio.to_thread(keys_still_listed, text))
            log.error("%s. Keeping the %d old keys that still stand in it", error, kept)
        else:
            self.keyring.load(keys)
            log.info("reloaded %s: it holds %d keys", path, len(keys))
        return True

    async def _reload_certificate(self, certificate: str, key: str) -> bool:
        """Load the certificate again. Always returns True, so a faulty certificate is retried only when it changes."""
        try:
            # Tried on a context of its own first, since a failure would leave the live one half changed.
            await asyncio.to_thread(_load_certificate, certificate, key)
            _load_certificate(certificate, key, self.tls)
        except InputError as error:
            log.error("keeping the old certificate: %s", error)
        else:
            log.info("reloaded %s", certificate)
        return True


def _load_certificate(certificate: str, key: str, context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    """Load a certificate chain and its key into `context`, or a new one. Raises `InputError` if they are unusable."""

    def refuse_passphrase() -> NoReturn:  # OpenSSL would wait for one on the terminal
        raise InputError(f"--ssl-key-file {key} is encrypted: remove its passphrase with `openssl pkey`")

    _check_pem_file(certificate, "CERTIFICATE", "--ssl-cert-file")
    _check_pem_file(key, "PRIVATE KEY", "--ssl-key-file")
    context = context or ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except OSError as error:
        reason = (getattr(error, "reason", None) or "one is damaged").lower().replace("_", " ")
        cause = "the key is not that certificate's" if "mismatch" in reason or "assigned" in reason else reason
        raise InputError(f"cannot use the certificate {certificate} with the key {key}: {cause}") from None
    return context


def _check_pem_file(path: str, label: str, flag: str) -> None:
    """Refuse a file with no PEM block of this label. OpenSSL's own error would not say which file is at fault."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_PEM_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {flag} {path}: {error.strerror}") from None
    if f"{label}-----".encode() not in content:
        raise InputError(f"{flag} {path} holds no {label.lower()} in PEM form")
