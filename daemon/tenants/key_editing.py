"""Adds and revokes keys in a key file, while a daemon may be reading it. Comments and other keys are kept."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Table

from treadle.daemon.system.text_files import read_text
from treadle.daemon.tenants.key_file import FORMAT_VERSION, KeyDigest, is_toml_form, parse_keys
from treadle.workers.protocol.errors import InputError, TreadleError

KEY_PREFIX = "trd-"  # so that a scanner for secrets can know one
KEY_BYTES = 24


def add_key(path: Path, name: str, fields: Mapping[str, Any]) -> str:
    """Give a new tenant a random key, and return the key. The file gets only its digest."""
    key = KEY_PREFIX + secrets.token_hex(KEY_BYTES)
    with _editing(path) as document:
        if name in document.get("keys", {}):
            raise InputError(f"{path} has a key named {name} already: revoke it first, or choose another name")
        document["version"] = FORMAT_VERSION
        _tenants_of(document)[name] = {"key-sha256": KeyDigest.of(key).hex, **fields}
    return key


def revoke_key(path: Path, name: str) -> int:
    """Remove a tenant, with all its keys. Returns how many tenants are left."""
    with _editing(path) as document:
        if name not in document.get("keys", {}):
            raise InputError(f"{path} has no key named {name}: `treadle keys list` shows the names")
        _remove_keeping_comments(document, name)
        return len(_tenants_of(document))


def _remove_keeping_comments(document: tomlkit.TOMLDocument, name: str) -> None:
    """To tomlkit, the comments above a table's heading are the end of the table before it."""
    tenants = _tenants_of(document)
    names = list(tenants)
    lines = tenants[name].as_string().splitlines() if isinstance(tenants[name], Table) else []
    comments = list(takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines)))
    del tenants[name]
    following = names[names.index(name) + 1 :]
    if following and isinstance(table := tenants[following[0]], Table):
        table.trivia.indent = "".join(f"{line}\n" for line in reversed(comments)) + table.trivia.indent


def _tenants_of(document: tomlkit.TOMLDocument) -> Any:
    return document.setdefault("keys", tomlkit.table(is_super_table=True))


@contextmanager
def _editing(path: Path) -> Iterator[tomlkit.TOMLDocument]:
    """The file's document, which is checked and saved if the block ends well. One editor goes at a time."""
    target = path.resolve()  # A link, as to a secret's volume, stays a link.
    try:
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            document = _as_document(read_text(str(path)) if target.exists() else "", path)
            yield document
            text = tomlkit.dumps(document)
            parse_keys(text, f"{path} as it would be", may_be_empty=True)
            _replace(target, text)
        finally:
            os.close(folder)
    except OSError as error:
        raise TreadleError(f"cannot change {path}: {error.strerror}") from None


def _as_document(text: str, path: Path) -> tomlkit.TOMLDocument:
    """A plain list of keys becomes TOML, with a tenant for each key and the same comments."""
    keys = parse_keys(text, str(path), may_be_empty=True)
    if is_toml_form(text):
        return tomlkit.parse(text)
    comments = [line.strip() for line in text.split("\n") if line.lstrip().startswith("#")]
    document = tomlkit.parse("\n".join([*comments, f"version = {FORMAT_VERSION}\n"]))
    for number, key in enumerate(keys, 1):
        _tenants_of(document)[f"key-{number}"] = {"key-sha256": KeyDigest.of(key).hex}
    return document


def _replace(target: Path, text: str) -> None:
    """Replace a file in one move, keeping its owner and mode. A new one is private."""
    descriptor, temporary = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            if target.exists():
                status = target.stat()
                os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, status.st_mode)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(target)
    finally:
        Path(temporary).unlink(missing_ok=True)
