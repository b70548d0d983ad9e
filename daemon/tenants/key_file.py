"""Parses --api-key-file, which is a list of keys or a TOML file of tenants.

Any part of the file may be a secret, so no message quotes the file.
"""

import hashlib
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from itertools import filterfalse
from typing import Any, NamedTuple

from treadle.daemon.system.syntax_errors import lookalike_hint, syntax_hint, toml_error_place
from treadle.daemon.system.text_files import read_text
from treadle.daemon.tenants.toml_lines import line_of
from treadle.workers.protocol.errors import InputError

FORMAT_VERSION = 2
MAX_FILE_CHARACTERS = 1 << 20
MAX_KEY_CHARACTERS = 4096
KEY_RULE = f"a key is 1 to {MAX_KEY_CHARACTERS:,} printable ASCII characters, with no space at either end"
MAX_NAME_CHARACTERS = 64
TENANT_NAME_RULE = f"the name must be up to {MAX_NAME_CHARACTERS} letters, digits, inner spaces and . @ _ - + '"
# With no # and no colon, since those mark the names of tenants that have none of their own.
_NAME_PUNCTUATION = " .@_-+'\N{RIGHT SINGLE QUOTATION MARK}"
_VERSION_1_FIELDS = ("key", "admin", "max-concurrent", "tokens-per-minute", "models")
TENANT_FIELDS = {
    "1": _VERSION_1_FIELDS,
    "2": (*_VERSION_1_FIELDS, "key-sha256", "expires", "tokens-per-day", "tokens-per-month"),
}
# A line that marks a file as TOML. Read as a list, a faulty TOML file would turn these well-known lines into keys.
_TOML_LINE = r"(?i)\[.*\]|\[+keys|(version|name|admin|keys?|models|max.concurrent|tokens.per.minute) *[=:]"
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
_TOML_UNQUOTED_NAME = r"""(?a)\s*\[keys\.[\w.-]*+[^\]"']"""  # with a character that only a quoted name may have
_TOML_ADMIN_FIELD = r"(?<![\w-])admin[ \t]*=[ \t]*true\b"
# A list may lack its end.
_TOML_KEY_FIELD = rf"(?<![\w-])key([-_]sha256)?[ \t]*=[ \t]*({_TOML_STRING}|\[(?:[\s,]|{_TOML_STRING})*)"


class KeyDigest(NamedTuple):
    """A key's SHA-256, which a key file may hold in its place."""

    hex: str

    @classmethod
    def of(cls, key: "str | KeyDigest") -> "KeyDigest":
        if isinstance(key, KeyDigest):
            return key
        return cls(hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest())


ListedKey = str | KeyDigest


@dataclass(frozen=True, slots=True)
class KeyPolicy:
    """What a key allows. A limit of None is no limit."""

    name: str = ""  # of its tenant; a key with none is a tenant by itself
    is_admin: bool = False
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    models: frozenset[str] | None = None  # the names of those that it may use
    tokens_per_day: int | None = None
    tokens_per_month: int | None = None
    expires_at: datetime | None = None

    @property
    def has_quota(self) -> bool:
        return bool(self.tokens_per_day or self.tokens_per_month)

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)

    def allows_model(self, names: Iterable[str]) -> bool:
        """Whether it may use the model that has these names."""
        return self.models is None or not self.models.isdisjoint(names)


class _TomlValueError(ValueError):
    """A fault in a key file that is valid TOML. `path` leads to the key or table that has it."""

    def __init__(self, complaint: str, *path: str) -> None:
        super().__init__(complaint)
        self.path = path


def is_key(text: object) -> bool:
    """Whether this keeps to KEY_RULE."""
    return isinstance(text, str) and len(text) <= MAX_KEY_CHARACTERS and bool(re.fullmatch("[!-~]([ -~]*[!-~])?", text))


def is_placeholder(key: str) -> bool:
    """Whether this is what a failed script or template leaves where a key was meant."""
    return _matches_any(_PLACEHOLDERS, key)


def read_keys(path: str) -> dict[ListedKey, KeyPolicy]:
    """A key file's keys, with their policies. Raises InputError unless it is valid and has at least one."""
    return parse_keys(read_text(path), path)


def parse_keys(text: str, path: str, may_be_empty: bool = False) -> dict[ListedKey, KeyPolicy]:
    """The same as `read_keys`, from the file's text. `path` is for messages."""
    try:
        if len(text) > MAX_FILE_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_FILE_CHARACTERS:,} characters")
        keys = _parse_toml(text) if is_toml_form(text) else _parse_list(_meaningful_lines(text))
        if not keys and not may_be_empty:
            raise ValueError("it holds no key")
    except ValueError as error:
        raise InputError(f"cannot use the key file {path}: {error}") from None
    return keys


def is_toml_form(text: str) -> bool:
    return any(map(_looks_like_toml, _meaningful_lines(text).values()))


def _meaningful_lines(text: str) -> dict[int, str]:
    """The lines that are neither empty nor comments, by their numbers."""
    numbered_lines = enumerate(map(str.strip, text.split("\n")), 1)
    return {number: line for number, line in numbered_lines if line and not line.startswith("#")}


def keys_still_listed(text: str) -> dict[ListedKey, KeyPolicy]:
    """The keys that a faulty file still lists, in either form, outside comments. Of a policy, only `is_admin` is read.

    It only estimates what was meant, so it may be used to take rights away and never to give them.
    """
    text = text[:MAX_FILE_CHARACTERS]
    listed: dict[ListedKey, KeyPolicy] = dict.fromkeys(_meaningful_lines(text).values(), KeyPolicy())
    uncommented = re.sub(rf"({_TOML_STRING})|#.*", lambda match: match[1] or "", text)
    for table in re.split(_TOML_TABLE_START, uncommented):
        policy = KeyPolicy(is_admin=bool(re.search(_TOML_ADMIN_FIELD, table)))
        for is_digest, value in re.findall(_TOML_KEY_FIELD, table):
            for quoted_key in re.findall(_TOML_STRING, value):
                with suppress(ValueError):
                    key = tomllib.loads(f"key = {quoted_key}")["key"]
                    listed[KeyDigest(key.lower()) if is_digest else key] = policy
    return listed


def _matches_any(patterns: tuple[str, ...], text: str) -> bool:
    return any(re.fullmatch(pattern, text, re.IGNORECASE) for pattern in patterns)


def _looks_like_toml(line: str) -> bool:
    """Whether a line belongs to the TOML form, or is the start of "version", as in a TOML file that was cut short."""
    return bool(re.match(_TOML_LINE, line)) or "version".startswith(line)


def _parse_list(lines: dict[int, str]) -> dict[ListedKey, KeyPolicy]:
    """The form with one key a line."""
    for number, line in lines.items():
        if re.search(r"""[\s,;"']""", line):
            raise ValueError(
                f"line {number} has a space, comma, semicolon or quote. Give one bare key a line, or use the TOML form"
            )
        if not is_key(line):
            raise ValueError(f"line {number} is not a key: {KEY_RULE}{lookalike_hint(line)}")
        if is_placeholder(line) or _matches_any(_HEADINGS, line):
            raise ValueError(f"line {number} is a heading or a placeholder, not a key: delete it, or start it with #")
    return dict.fromkeys(lines.values(), KeyPolicy())


def _parse_toml(text: str) -> dict[ListedKey, KeyPolicy]:
    """The form with a version, and a [keys.NAME] table for each tenant."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is neither a list of keys nor valid TOML{_describe_syntax_error(text, error)}") from None
    try:
        return _parse_document(document)
    except _TomlValueError as error:
        raise ValueError(f"at line {line_of(text, error.path)}, {error}") from None


def _describe_syntax_error(text: str, error: Exception) -> str:
    """Where the error is, and its likely cause. tomllib's own words may quote a key."""
    position = "".join(re.findall(r" \(at line [\w ,]+\)$", str(error)))
    if str(error).endswith("(at end of document)"):
        last_line_number = text.rstrip().count("\n") + 1
        position = f" (at line {last_line_number}, where it ends)"
    line, column = toml_error_place(text, error)
    hint = syntax_hint(line, column)
    if not hint and re.match(_TOML_UNQUOTED_NAME, line):
        hint = ': a name with a space, an accent or an @ needs quotes, as in [keys."Ana Lima"]'
    return position + hint


def _parse_document(document: dict[str, Any]) -> dict[ListedKey, KeyPolicy]:
    version_rule = f"this Treadle reads the TOML form that opens with version = 1 or version = {FORMAT_VERSION}"
    if "version" not in document:
        raise ValueError(f"it has no version: {version_rule}")
    if str(document["version"]) not in TENANT_FIELDS:
        raise _TomlValueError(version_rule, "version")
    layout_rule = "after its version it may hold only [keys.NAME] tables, with quotes round a name with a dot"
    for name, value in document.items():
        if name != "version" and (name != "keys" or not isinstance(value, dict)):
            raise _TomlValueError(layout_rule, name)
    tables = document.get("keys", {})
    policies: dict[ListedKey, KeyPolicy] = {}
    taken_digests = set(map(KeyDigest.of, tables))
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise _TomlValueError(layout_rule, "keys", name)
        tenant_policies = _parse_tenant(name, table, str(document["version"]))
        digests = set(map(KeyDigest.of, tenant_policies))
        if digests & taken_digests:
            raise _TomlValueError("its key is also another table's key, or a name", "keys", name, "key")
        policies |= tenant_policies
        taken_digests |= digests
    return policies


def _parse_tenant(name: str, table: dict[str, Any], version: str) -> dict[ListedKey, KeyPolicy]:
    """The keys of one [keys.NAME] table, which all have the same policy."""
    if not is_tenant_name(name):
        refused_characters = "".join(filterfalse(_is_name_character, name))
        raise _TomlValueError(TENANT_NAME_RULE + lookalike_hint(refused_characters), "keys", name)
    fields: dict[str, Any] = {}
    for spelling, value in table.items():
        field = spelling.replace("_", "-")
        try:
            if field not in TENANT_FIELDS[version] and field in TENANT_FIELDS[str(FORMAT_VERSION)]:
                raise ValueError(f"{field} needs version = {FORMAT_VERSION} at the top")
            if field in fields or field not in TENANT_FIELDS[version]:
                allowed = ", ".join(TENANT_FIELDS[version])
                raise ValueError(f"the only fields are {allowed}, once each, and a name with a dot needs quotes")
            fields[field] = _parse_field(field, value)
        except ValueError as error:
            raise _TomlValueError(str(error), "keys", name, spelling) from None
    if "key" not in fields and "key-sha256" not in fields:
        raise _TomlValueError("key must be given in this table", "keys", name)
    policy = KeyPolicy(
        name,
        is_admin=fields.get("admin", False),
        max_concurrent=fields.get("max-concurrent"),
        tokens_per_minute=fields.get("tokens-per-minute"),
        models=frozenset(fields["models"]) if "models" in fields else None,
        tokens_per_day=fields.get("tokens-per-day"),
        tokens_per_month=fields.get("tokens-per-month"),
        expires_at=fields.get("expires"),
    )
    return dict.fromkeys([*fields.get("key", ()), *fields.get("key-sha256", ())], policy)


def is_tenant_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_CHARACTERS and name == name.strip() and all(map(_is_name_character, name))


def _is_name_character(character: str) -> bool:
    """Whether it is a letter, an accent or a digit of any script, or punctuation that a name may have."""
    return unicodedata.category(character)[0] in "LMN" or character in _NAME_PUNCTUATION


def _parse_field(field: str, value: Any) -> list[str] | list[KeyDigest] | datetime | bool | int:
    """The checked value of one of TENANT_FIELDS."""
    if field == "key":
        keys = value if isinstance(value, list) else [value]
        if not keys or not all(map(is_key, keys)):
            raise ValueError(f"key must be a string or a list of them: {KEY_RULE}")
        if any(map(is_placeholder, keys)):
            raise ValueError(PLACEHOLDER_MESSAGE)
        return keys
    if field == "key-sha256":
        digests = value if isinstance(value, list) else [value]
        if not digests or not all(re.fullmatch("[0-9a-fA-F]{64}", str(digest)) for digest in digests):
            raise ValueError("key-sha256 must be a string of 64 hexadecimal digits, or a list of them")
        return [KeyDigest(str(digest).lower()) for digest in digests]
    if field == "expires":
        return _expiry(value)
    if field == "models":
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError("models must be a list of names, or be left out for all models")
        return names
    if field == "admin":
        if not isinstance(value, bool):
            raise ValueError("admin must be true or false")
        return value
    if not re.fullmatch(r"[1-9][0-9]{0,11}", str(value)):  # templates often quote a number
        raise ValueError(f"{field} must be a whole number from 1, of up to 12 digits, or be left out for no limit")
    return int(value)


def _expiry(value: Any) -> datetime:
    """The moment at which a key stops working. A day counts whole, and a time with no zone is in UTC."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, str):
            value = date.fromisoformat(value) if len(value) == len("2030-01-31") else datetime.fromisoformat(value)
        if isinstance(value, datetime):
            return value if value.tzinfo else value.replace(tzinfo=UTC)
        if isinstance(value, date):
            return datetime.combine(value, time.max, UTC)
    raise ValueError("expires must be a day such as 2030-01-31, or a day and a time")
