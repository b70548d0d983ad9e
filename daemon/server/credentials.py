"""The keys and the TLS certificate: read at the start, and again whenever their files change."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.text_files import read_text
from treadle.daemon.tenants.key_file import parse_keys, read_keys, standing_keys
from treadle.daemon.tenants.keyring import Keyring
from treadle.workers.protocol.errors import InputError

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5

Stamp = list[tuple[int, ...]]


class Credentials:
    def __init__(self, options: ServeSettings) -> None:
        # Any key closes the server, except that --allow-anonymous confines admin keys to the admin routes.
        needs_key = options.has_client_keys or (bool(options.admin_keys) and not options.access.allow_anonymous)
        self.keyring = Keyring(options.api_keys, options.admin_keys, admits_anonymous=not needs_key)
        self._read_error = ""  # why the key file could not be read at the last try
        self.tls: ssl.SSLContext | None = None
        self._watched: list[_Watched] = []
        if path := options.key_file:
            self._watched.append(_Watched([path], lambda: self._reload_keys(path)))
            self.keyring.load(read_keys(path))
        if files := options.tls_files:
            self._watched.append(_Watched([*files], lambda: self._reload_certificate(*files)))
            self.tls = _certified(*files)

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for watched in self._watched:
                await watched.look()

    async def _reload_keys(self, path: str) -> bool:
        """Returns whether the file could be read. A key that is no longer seen in it is revoked, whatever the cause."""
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
            kept = self.keyring.keep_only(await asyncio.to_thread(standing_keys, text))
            log.error("%s. Keeping the %d old keys that still stand in it", error, kept)
        else:
            self.keyring.load(keys)
            log.info("reloaded %s: it holds %d keys", path, len(keys))
        return True

    async def _reload_certificate(self, certificate: str, key: str) -> bool:
        try:
            # Tried on a context of its own first, since a failure would leave the live one half changed.
            await asyncio.to_thread(_certified, certificate, key)
            _certified(certificate, key, self.tls)
        except InputError as error:
            log.error("keeping the old certificate: %s", error)
        else:
            log.info("reloaded %s", certificate)
        return True


class _Watched:
    """Files that are reloaded when they change. `reload` returns False to be tried again at the next look.

    It polls through the paths, which sees a swapped symlink on any file system.
    """

    def __init__(self, paths: list[str], reload: Callable[[], Awaitable[bool]]) -> None:
        self._paths, self._reload = [Path(each) for each in paths], reload
        self._seen = self._stamp()
        self._loaded: Stamp | None = self._seen

    async def look(self) -> None:
        before, self._seen = self._seen, await asyncio.to_thread(self._stamp)
        if before == self._seen != self._loaded:  # Only once it has settled: half a line would be a shorter key.
            self._loaded = self._seen if await self._reload() else None

    def _stamp(self) -> Stamp:
        try:
            found = [path.stat() for path in self._paths if path.is_file()]  # a pipe can be read only once
        except OSError:
            return []
        return [(each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]


def _certified(certificate: str, key: str, context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    def no_passphrase() -> NoReturn:  # OpenSSL would wait for one on the terminal
        raise InputError(f"--ssl-key-file {key} is encrypted: remove its passphrase with `openssl pkey`")

    for flag, path, kind in (("--ssl-cert-file", certificate, "CERTIFICATE"), ("--ssl-key-file", key, "PRIVATE KEY")):
        try:
            with Path(path).open("rb") as file:
                if f"{kind}-----".encode() not in file.read(1 << 20):
                    raise InputError(f"{flag} {path} holds no {kind.lower()} in PEM form")
        except OSError as error:
            raise InputError(f"cannot read {flag} {path}: {error.strerror}") from None
    context = context or ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, no_passphrase)
    except OSError as error:
        reason = (getattr(error, "reason", None) or "one is damaged").lower().replace("_", " ")
        cause = "the key is not that certificate's" if "mismatch" in reason or "assigned" in reason else reason
        raise InputError(f"cannot use the certificate {certificate} with the key {key}: {cause}") from None
    return context
