"""The two forms of --api-key-file. Any part of one may be a secret, so no message quotes it."""

import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import InputError

VERSION = 1
MAX_FILE_CHARACTERS = 1 << 20
MAX_KEY_CHARACTERS = 4096
KEY_RULE = f"a key is 1 to {MAX_KEY_CHARACTERS:,} printable ASCII characters, with no space at either end"
FIELDS = ("key", "admin", "max-concurrent", "tokens-per-minute")
# Read as a list, a TOML file that is faulty or cut short would turn its well-known lines into keys.
_TOML_LINE = r"(?i)\[.*\]|\[+keys|(version|name|admin|keys?|max.concurrent|tokens.per.minute) *[=:]"
PLACEHOLDER_COMPLAINT = (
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


@dataclass(frozen=True, slots=True)
class KeyPolicy:
    """What a key allows."""

    name: str = ""  # of its tenant; a key with none is a tenant by itself
    is_admin: bool = False
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None


def is_key(text: object) -> bool:
    return isinstance(text, str) and len(text) <= MAX_KEY_CHARACTERS and bool(re.fullmatch("[!-~]([ -~]*[!-~])?", text))


def is_placeholder(key: str) -> bool:
    return any(re.fullmatch(pattern, key, re.IGNORECASE) for pattern in _PLACEHOLDERS)


def read_keys(path: str) -> dict[str, KeyPolicy]:
    """The keys of a sound file, which has at least one."""
    return parse_keys(read_text(path), path)


def parse_keys(text: str, path: str) -> dict[str, KeyPolicy]:
    """The same, from the file's text. `path` is for messages."""
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    try:
        if len(text) > MAX_FILE_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_FILE_CHARACTERS:,} characters")
        lines = {number: line for number, line in numbered if line and not line.startswith("#")}
        is_toml = any(re.match(_TOML_LINE, line) or "version".startswith(line) for line in lines.values())
        if not (keys := _from_toml(text) if is_toml else _from_list(lines)):
            raise ValueError("it holds no key")
    except ValueError as error:
        raise InputError(f"cannot use the key file {path}: {error}") from None
    return keys


def standing_keys(text: str) -> dict[str, KeyPolicy]:
    """What a faulty file still shows as keys, outside comments. Of each grant, only `is_admin` is read.

    It is a guess at what was meant, so it may be used to take rights away and never to give them.
    """
    text = text[:MAX_FILE_CHARACTERS]
    standing = {line.strip(): KeyPolicy() for line in text.split("\n") if not line.lstrip().startswith("#")}
    uncommented = re.sub(rf"({_TOML_STRING})|#.*", lambda match: match[1] or "", text)
    for table in re.split(r"(?m)^[ \t]*\[", uncommented):
        grant = KeyPolicy(is_admin=bool(re.search(r"(?<![\w-])admin[ \t]*=[ \t]*true\b", table)))
        for value in re.findall(rf"(?<![\w-])key[ \t]*=[ \t]*({_TOML_STRING}|\[(?:[\s,]|{_TOML_STRING})*)", table):
            for string in re.findall(_TOML_STRING, value):
                with suppress(ValueError):
                    standing[tomllib.loads(f"key = {string}")["key"]] = grant
    return standing


def _from_list(lines: dict[int, str]) -> dict[str, KeyPolicy]:
    for number, line in lines.items():
        if re.search(r"""[\s,;"']""", line):
            raise ValueError(
                f"line {number} has a space, comma, semicolon or quote. Give one bare key a line, or use the TOML form"
            )
        if not is_key(line):
            raise ValueError(f"line {number} is not a key: {KEY_RULE}")
        if is_placeholder(line) or any(re.fullmatch(pattern, line, re.IGNORECASE) for pattern in _HEADINGS):
            raise ValueError(f"line {number} is a heading or a placeholder, not a key: delete it, or start it with #")
    return dict.fromkeys(lines.values(), KeyPolicy())


def _from_toml(text: str) -> dict[str, KeyPolicy]:
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        where = "".join(re.findall(r" \(at [\w ,]+\)$", str(error)))
        raise ValueError(f"it is neither a list of keys nor valid TOML{where}") from None
    if str(values.pop("version", None)) != str(VERSION):
        raise ValueError(f"this Treadle reads the TOML form that opens with version = {VERSION}")
    tenants = values.pop("keys", {})
    if values or not isinstance(tenants, dict) or not all(isinstance(each, dict) for each in tenants.values()):
        raise ValueError("after its version it may hold only [keys.NAME] tables, with quotes round a name with a dot")
    keys: dict[str, KeyPolicy] = {}
    for number, (name, fields) in enumerate(tenants.items(), 1):
        try:
            secrets, grant = _tenant(name, fields)
            if any(each in keys or each in tenants for each in secrets):
                raise ValueError("its key is also another table's key, or a name")
        except ValueError as error:
            raise ValueError(f"in table {number}, {error}") from None
        keys |= dict.fromkeys(secrets, grant)
    return keys


def _tenant(name: str, given: dict[str, Any]) -> tuple[list[str], KeyPolicy]:
    fields = {field.replace("_", "-"): value for field, value in given.items()}
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise ValueError("the name must be up to 64 letters, digits and . @ _ -")
    if len(fields) < len(given) or not fields.keys() <= set(FIELDS):
        raise ValueError(f"the only fields are {', '.join(FIELDS)}, once each, and a name with a dot needs quotes")
    secrets: list[Any] = fields["key"] if isinstance(fields.get("key"), list) else [fields.get("key")]
    if not secrets or not all(map(is_key, secrets)):
        raise ValueError(f"key must be a string or a list of them: {KEY_RULE}")
    if any(map(is_placeholder, secrets)):
        raise ValueError(PLACEHOLDER_COMPLAINT)
    if not isinstance(is_admin := fields.get("admin", False), bool):
        raise ValueError("admin must be true or false")
    return secrets, KeyPolicy(name, is_admin, *(_limit(field, fields.get(field)) for field in FIELDS[2:]))


def _limit(field: str, value: Any) -> int | None:
    if value is not None and not re.fullmatch(r"[1-9][0-9]{0,11}", str(value)):  # templates often quote a number
        raise ValueError(f"{field} must be a whole number from 1, of up to 12 digits, or be left out for no limit")
    return None if value is None else int(value)
