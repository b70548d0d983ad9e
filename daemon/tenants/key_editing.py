"""Adds and revokes keys in a key file, while a daemon may be reading it. Comments and other keys are kept."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from treadle.daemon.system.text_files import read_text
from treadle.daemon.tenants.key_file import (
    FORMAT_VERSION,
    TENANT_NAME_RULE,
    KeyDigest,
    is_tenant_name,
    is_toml_form,
    parse_keys,
)
from treadle.daemon.tenants.toml_lines import line_of
from treadle.workers.protocol.errors import InputError, TreadleError

KEY_PREFIX = "trd-"  # so that a scanner for secrets can know one
KEY_BYTES = 24


def add_key(path: Path, name: str, fields: Mapping[str, Any]) -> str:
    """Give a new tenant a random key, and return the key. The file gets only its digest."""
    if not is_tenant_name(name):
        raise InputError(TENANT_NAME_RULE)
    key = KEY_PREFIX + secrets.token_hex(KEY_BYTES)
    table = {"key-sha256": KeyDigest.of(key).hex, **fields}

    def with_key(text: str) -> str:
        document = tomlkit.parse(text)
        tenants = document.get("keys", {})
        if name in tenants:
            raise InputError(f"{path} has a key named {name} already: revoke it first, or choose another name")
        document["version"] = FORMAT_VERSION
        if isinstance(tenants, InlineTable):  # which no heading may add to
            tenants[name] = table
            return tomlkit.dumps(document)
        return f"{tomlkit.dumps(document).rstrip()}\n\n{_as_table(name, table)}"

    _edit(path, with_key)
    return key


def revoke_key(path: Path, name: str) -> int:
    """Remove a tenant, with all its keys and the comments just above it. Returns how many keys are left."""

    def without_key(text: str) -> str:
        document: Any = tomlkit.parse(text)
        if name not in document.get("keys", {}):
            raise InputError(f"{path} has no key named {name}: `treadle keys list` shows the names")
        lines = text.split("\n")
        heading = line_of(text, ("keys", name)) - 1
        if not lines[heading].lstrip().startswith("["):  # It has dotted keys, or is an inline table.
            del document["keys"][name]
            return tomlkit.dumps(document)
        # To tomlkit, the comments above a heading belong to the table before it.
        later_headings = (index for index in range(heading + 1, len(lines)) if lines[index].lstrip().startswith("["))
        end = _start_of_comments(lines, next(later_headings, len(lines)))
        return "\n".join([*lines[: _start_of_comments(lines, heading)], *lines[end:]]).rstrip() + "\n"

    return _edit(path, without_key)


def _start_of_comments(lines: list[str], index: int) -> int:
    """Where the comments that stand just above this line begin."""
    while index and lines[index - 1].lstrip().startswith("#"):
        index -= 1
    return index


def _as_table(name: str, fields: Mapping[str, Any]) -> str:
    return tomlkit.dumps({"keys": {name: fields}})


def _edit(path: Path, change: Callable[[str], str]) -> int:
    """Change the file's TOML, check it and save it. One editor goes at a time. Returns how many keys it then has."""
    target = path.resolve()  # A link, as to a secret's volume, stays a link.
    try:
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            text = read_text(str(path)) if target.exists() else ""
            parse_keys(text, str(path), may_be_empty=True)
            text = change(text if is_toml_form(text) else _list_as_toml(text))
            keys = parse_keys(text, f"{path} as it would be", may_be_empty=True)
            _replace(target, text)
            return len(keys)
        finally:
            os.close(folder)
    except OSError as error:
        hint = ". Run this as the file's owner" if isinstance(error, PermissionError) else ""
        raise TreadleError(f"cannot change {path}: {error.strerror}{hint}") from None


def _list_as_toml(text: str) -> str:
    """A plain list of keys, with a tenant for each. A comment stays above the key that it stood above."""
    lines = [f"version = {FORMAT_VERSION}", ""]
    names: dict[str, str] = {}  # by key
    for line in map(str.strip, text.split("\n")):
        if line.startswith("#"):
            lines.append(line)
        elif line and line not in names:
            names[line] = f"key-{len(names) + 1}"
            lines.append(_as_table(names[line], {"key-sha256": KeyDigest.of(line).hex}))
    return "\n".join(lines)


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
