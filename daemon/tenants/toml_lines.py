"""Finds the line on which a TOML document sets a key. tomllib gives positions only for errors of syntax."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

KeyPath = tuple[str, ...]  # ("keys", "alice", "admin") for `admin` under [keys.alice]

# Brackets and newlines, and the strings and comments within which they mean nothing.
_TOKEN = "|".join(
    (
        r'"""(?:[^\\]|\\.)*?"{3,5}',
        r"'''.*?'{3,5}",
        r'"(?:[^"\\]|\\.)*"',
        r"'[^']*'",
        r"#[^\n]*",
        r"[\[\]{}\n]",
    )
)


def line_of(text: str, path: KeyPath) -> int:
    """The number of the first line of a valid document that names this key or table."""
    table: KeyPath = ()
    for number, statement in _statements(text):
        parsed = tomllib.loads(statement)
        if statement.lstrip().startswith("["):
            table = _header_path(parsed)
            if table[: len(path)] == path:
                return number
        elif path[: len(table)] == table and _holds(parsed, path[len(table) :]):
            return number
    raise KeyError("the document has no such key")


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each header, assignment or empty line, with the number of the line on which it starts."""
    number = 1
    start = 0
    depth = 0
    for token in re.finditer(_TOKEN, f"{text}\n", re.DOTALL):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        elif token[0] == "\n" and depth == 0:
            statement = text[start : token.end()]
            yield number, statement
            number += statement.count("\n")
            start = token.end()


def _header_path(parsed: Any) -> KeyPath:
    """The path that a header names, from the nested tables that it parses to."""
    path = []
    while isinstance(parsed, dict) and parsed:
        ((name, parsed),) = parsed.items()
        path.append(name)
    return tuple(path)


def _holds(parsed: Any, path: KeyPath) -> bool:
    for name in path:
        if not isinstance(parsed, dict) or name not in parsed:
            return False
        parsed = parsed[name]
    return True
