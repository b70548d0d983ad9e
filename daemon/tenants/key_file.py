"""Parses --api-key-file, which is a list of keys or a TOML file of tenants.

Any part of one may be a secret, so no message quotes it.
"""

import re
import tomllib
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import InputError

FORMAT_VERSION = 1
MAX_FILE_CHARACTERS = 1 << 20
MAX_KEY_CHARACTERS = 4096
KEY_RULE = f"a key is 1 to {MAX_KEY_CHARACTERS:,} printable ASCII characters, with no space at either end"
TENANT_FIELDS = ("key", "admin", "max-concurrent", "tokens-per-minute")
# A line that marks a file as TOML. Read as a list, a faulty TOML file would turn these well-known lines into keys.
_TOML_LINE = r"(?i)\[.*\]|\[+keys|(version|name|admin|keys?|max.concurrent|tokens.per.minute) *[=:]"
PLACEHOLDER_MESSAGE = (
    "a key is a placeholder that anybody could guess, such as ${KEY}, null or the next flag. "
    "Give the key itself, or make one with `openssl rand -hex 24`"
)
# What a failed script or template leaves where a key was meant, in any source of keys.
_PLACEHOLDERS = (
    r"null|none|nil|undefined",  # a missing value
    r"\$\{.*\}|\$\(.*\)|(?-i:\$[A-Z_]+|%[A-Z_]+%)|\{\{.*\}\}|<[\w -]+>",  # a variable that was never filled in
    r"(?-i:--[a-z]+(-[a-z]+)*)",  # the next flag, after `--api-key $UNSET`
)
# Lines that a spreadsheet or an editor leaves in a list. Anybody could guess them too.
_HEADINGS = (
    r"([a-z]+_(?=api))?((api|access)[-_.]?)?(keys?|tokens?)|[\w-]+:",  # a heading: api_key, OPENAI_API_KEY, staff:
    r"[\W_]+|```\w+",  # a rule, a bracket or a fence
)
_TOML_STRING = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_TOML_TABLE_START = r"(?m)^[ \t]*\["
_TOML_ADMIN_FIELD = r"(?<![\w-])admin[ \t]*=[ \t]*true\b"
_TOML_KEY_FIELD = rf"(?<![\w-])key[ \t]*=[ \t]*({_TOML_STRING}|\[(?:[\s,]|{_TOML_STRING})*)"  # a list may lack its end
_TOML_STATEMENT_START = rf"(?m)^[ \t]*(\[|(?:[\w. \t-]|{_TOML_STRING})+=)"


class _TomlFieldError(ValueError):
    """A fault in one field of a tenant's table."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True, slots=True)
class KeyPolicy:
    """What a key allows. A limit of None is no limit."""

    name: str = ""  # of its tenant; a key with none is a tenant by itself
    is_admin: bool = False
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None


def is_key(text: object) -> bool:
    """Whether this keeps to KEY_RULE."""
    return isinstance(text, str) and len(text) <= MAX_KEY_CHARACTERS and bool(re.fullmatch("[!-~]([ -~]*[!-~])?", text))


def is_placeholder(key: str) -> bool:
    """Whether this is what a failed script or template leaves where a key was meant."""
    return _matches_any(_PLACEHOLDERS, key)


def read_keys(path: str) -> dict[str, KeyPolicy]:
    """A key file's keys, with their policies. Raises InputError unless it is valid and has at least one."""
    return parse_keys(read_text(path), path)


def parse_keys(text: str, path: str) -> dict[str, KeyPolicy]:
    """The same as `read_keys`, from the file's text. `path` is for messages."""
    try:
        if len(text) > MAX_FILE_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_FILE_CHARACTERS:,} characters")
        numbered_lines = enumerate(map(str.strip, text.split("\n")), 1)
        lines = {number: line for number, line in numbered_lines if line and not line.startswith("#")}
        keys = _parse_toml(text) if any(map(_looks_like_toml, lines.values())) else _parse_list(lines)
        if not keys:
            raise ValueError("it holds no key")
    except ValueError as error:
        raise InputError(f"cannot use the key file {path}: {error}") from None
    return keys


def keys_still_listed(text: str) -> dict[str, KeyPolicy]:
    """The keys that a faulty file still lists, in either form, outside comments. Of a policy, only `is_admin` is read.

    It only estimates what was meant, so it may be used to take rights away and never to give them.
    """
    text = text[:MAX_FILE_CHARACTERS]
    listed = {line.strip(): KeyPolicy() for line in text.split("\n") if not line.lstrip().startswith("#")}
    uncommented = re.sub(rf"({_TOML_STRING})|#.*", lambda match: match[1] or "", text)
    for table in re.split(_TOML_TABLE_START, uncommented):
        policy = KeyPolicy(is_admin=bool(re.search(_TOML_ADMIN_FIELD, table)))
        for value in re.findall(_TOML_KEY_FIELD, table):
            for quoted_key in re.findall(_TOML_STRING, value):
                with suppress(ValueError):
                    key = tomllib.loads(f"key = {quoted_key}")["key"]
                    listed[key] = policy
    return listed


def _matches_any(patterns: tuple[str, ...], text: str) -> bool:
    return any(re.fullmatch(pattern, text, re.IGNORECASE) for pattern in patterns)


def _looks_like_toml(line: str) -> bool:
    """Whether a line is one of the TOML form's, or is what is left of that form when it is cut in its first word."""
    return bool(re.match(_TOML_LINE, line)) or "version".startswith(line)


def _parse_list(lines: dict[int, str]) -> dict[str, KeyPolicy]:
    """The form with one key a line. `lines` has those that are neither empty nor comments, by their numbers."""
    for number, line in lines.items():
        if re.search(r"""[\s,;"']""", line):
            raise ValueError(
                f"line {number} has a space, comma, semicolon or quote. Give one bare key a line, or use the TOML form"
            )
        if not is_key(line):
            raise ValueError(f"line {number} is not a key: {KEY_RULE}")
        if is_placeholder(line) or _matches_any(_HEADINGS, line):
            raise ValueError(f"line {number} is a heading or a placeholder, not a key: delete it, or start it with #")
    return dict.fromkeys(lines.values(), KeyPolicy())


def _parse_toml(text: str) -> dict[str, KeyPolicy]:
    """The form with a version, and a [keys.NAME] table for each tenant."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        position = "".join(re.findall(r" \(at [\w ,]+\)$", str(error)))  # the rest of the message may quote a key
        raise ValueError(f"it is neither a list of keys nor valid TOML{position}") from None
    if str(document.pop("version", None)) != str(FORMAT_VERSION):
        raise ValueError(f"this Treadle reads the TOML form that opens with version = {FORMAT_VERSION}")
    tables = document.pop("keys", {})
    strays = [[name] for name in document]
    if isinstance(tables, dict):
        strays += [["keys", name] for name, table in tables.items() if not isinstance(table, dict)]
    else:
        strays.append(["keys"])
    if strays:
        raise ValueError(
            f"at line {_line_of(text, strays[0])}, after its version it may hold only [keys.NAME] tables, "
            "with quotes round a name with a dot"
        )
    policies: dict[str, KeyPolicy] = {}
    for name, table in tables.items():
        try:
            tenant_policies = _parse_tenant(name, table)
            if any(key in policies or key in tables for key in tenant_policies):
                raise _TomlFieldError("key", "its key is also another table's key, or a name")
        except ValueError as error:
            faulty_field = error.field if isinstance(error, _TomlFieldError) else None
            spellings = [field for field in table if field.replace("_", "-") == faulty_field]
            raise ValueError(f"at line {_line_of(text, ['keys', name, *spellings[-1:]])}, {error}") from None
        policies |= tenant_policies
    return policies


def _line_of(text: str, path: list[str]) -> int:
    """The number of the line that defines this path of keys, in a valid TOML text.

    tomllib keeps no positions, so this searches for the shortest start of the text that has the path.
    """
    starts = [match.start() for match in re.finditer(_TOML_STATEMENT_START, text)]

    def has_path(end: int) -> bool:
        try:
            value = tomllib.loads(text[:end])
            for key in path:
                value = value[key]
        except (ValueError, KeyError, TypeError):
            return False
        return True

    statement = bisect_left([*starts[1:], len(text)], True, key=has_path)
    return text.count("\n", 0, starts[statement]) + 1


def _parse_tenant(name: str, table: dict[str, Any]) -> dict[str, KeyPolicy]:
    """The keys of one [keys.NAME] table, which all have the same policy."""
    fields = {field.replace("_", "-"): value for field, value in table.items()}
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise ValueError("the name must be up to 64 letters, digits and . @ _ -")
    for field, count in Counter(field.replace("_", "-") for field in table).items():
        if count > 1 or field not in TENANT_FIELDS:
            allowed = ", ".join(TENANT_FIELDS)
            message = f"the only fields are {allowed}, once each, and a name with a dot needs quotes"
            raise _TomlFieldError(field, message)
    keys: list[Any] = fields["key"] if isinstance(fields.get("key"), list) else [fields.get("key")]
    if not keys or not all(map(is_key, keys)):
        raise _TomlFieldError("key", f"key must be a string or a list of them: {KEY_RULE}")
    if any(map(is_placeholder, keys)):
        raise _TomlFieldError("key", PLACEHOLDER_MESSAGE)
    is_admin = fields.get("admin", False)
    if not isinstance(is_admin, bool):
        raise _TomlFieldError("admin", "admin must be true or false")
    max_concurrent = _parse_limit(fields, "max-concurrent")
    tokens_per_minute = _parse_limit(fields, "tokens-per-minute")
    return dict.fromkeys(keys, KeyPolicy(name, is_admin, max_concurrent, tokens_per_minute))


def _parse_limit(fields: dict[str, Any], field: str) -> int | None:
    value = fields.get(field)
    if value is None:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,11}", str(value)):  # templates often quote a number
        message = f"{field} must be a whole number from 1, of up to 12 digits, or be left out for no limit"
        raise _TomlFieldError(field, message)
    return int(value)
