"""The one parser. A route is a table of fields; each field has a reader that converts a value or says what is wrong.

Null is absent, aliases map to one field, and conversions that lose nothing are made.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from treadle.daemon.http.body import MAX_NUMBER, Json
from treadle.daemon.http.errors import FieldError

log = logging.getLogger(__name__)

Reader = Callable[[Any], Any]

MAX_INTEGER = 2**31 - 1
MAX_LOGGED_NAMES = 256
REQUIRED = object()


class BadValueError(Exception):
    """The message completes a sentence that opens with the field's name."""


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    read: Reader
    default: Any = None
    # Of several spellings that arrive together, the first that asks for something wins. The name is first, if not here.
    aliases: tuple[str, ...] = ()
    is_neutral: Callable[[Any], bool] | None = None  # whether a value asks for nothing, as the default does
    merges: bool = False  # it is a list, and holds the items of all its spellings

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.aliases if self.name in self.aliases else (self.name, *self.aliases)


class Table:
    def __init__(self, *fields: Field, refuses_others: bool = False) -> None:
        """A field replaces an earlier one of its name, so a route lists its own after those that it shares."""
        self._refuses_others = refuses_others
        self.fields = tuple({each.name: each for each in fields}.values())
        self._places = {spelling: place for place, field in enumerate(self.fields) for spelling in field.spellings}
        self.spellings = frozenset(self._places)
        # A body holds a few of some two hundred fields, so only those are read.
        self._defaults = {field.name: field.default for field in self.fields}
        self._required = {place for place, field in enumerate(self.fields) if field.default is REQUIRED}

    def parse(self, body: Json, path: str = "") -> Json:
        """Every field's value, by its name. `path` leads to `body` when that lies inside a request."""
        if self._refuses_others and (others := body.keys() - self.spellings):
            known = ", ".join(sorted(self.spellings))
            raise FieldError(path + min(others)[:64], f"is not a field of this route, which takes only {known}")
        values = dict(self._defaults)
        given = {self._places[spelling] for spelling in body.keys() & self.spellings}
        for place in sorted(given | self._required):
            field = self.fields[place]
            values[field.name] = _value(field, body, path)
        return values


def _value(field: Field, body: Json, path: str) -> Any:
    given = [spelling for spelling in field.spellings if body.get(spelling) is not None]
    if not given:
        if field.default is REQUIRED:
            raise FieldError(path + field.name, "is required")
        return field.default
    if field.merges and len(given) > 1:
        items = [item for spelling in given for item in _read(field, body[spelling], path + spelling)]
        return _read(field, list(dict.fromkeys(items)), path + given[0])  # so that the limits hold for them together
    neutral_values = []
    for spelling in given:
        value = _read(field, body[spelling], path + spelling)
        if value != field.default and not (field.is_neutral and field.is_neutral(value)):
            return value
        neutral_values.append(value)
    return neutral_values[0]


def _read(field: Field, value: Any, name: str) -> Any:
    try:
        return field.read(value)
    except BadValueError as error:
        raise FieldError(name, str(error)) from None


class UnknownFields:
    """Logs each ignored name once, so that a misspelling can be found, and only so many, so that a log cannot flood."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        with self._lock:
            fresh = sorted({name[:64] for name in names} - self._seen)[: MAX_LOGGED_NAMES - len(self._seen)]
            self._seen.update(fresh)
        if fresh:
            log.info("ignoring unknown request fields: %s", ", ".join(map(ascii, fresh)))


def anything(value: Any) -> Any:
    return value


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValueError("must be a string")
    return value


def short_text(longest: int) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if len(found := text(value)) > longest:
            raise BadValueError(f"may hold at most {longest} characters")
        return found

    return read


def token_ids(value: Any) -> list[int]:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise BadValueError("must be a list of token ids")
    return value


def flag(value: Any) -> bool:
    if value in (True, "true"):  # 1 equals True
        return True
    if value in (False, "false"):
        return False
    raise BadValueError("must be true or false")


def mapping(value: Any) -> Json:
    if not isinstance(value, dict):
        raise BadValueError("must be an object")
    return value


def number(low: float | None = None, high: float | None = None) -> Callable[[Any], float]:
    least, most = -MAX_NUMBER if low is None else low, MAX_NUMBER if high is None else high

    def read(value: Any) -> float:
        found = _numeric(value)
        if found is None or not least <= found <= most:
            raise BadValueError(f"must be a number from {least:g} to {most:g}")
        return float(found)

    return read


def integer(low: float | None = None, high: float | None = None) -> Callable[[Any], int]:
    least, most = -MAX_INTEGER if low is None else int(low), MAX_INTEGER if high is None else int(high)

    def read(value: Any) -> int:
        found = _numeric(value)
        if found is None or not least <= found <= most or found != int(found):
            raise BadValueError(f"must be a whole number from {least} to {most}")
        return int(found)

    return read


def strings(most: int, longest: int) -> Callable[[Any], tuple[str, ...]]:
    """One string or a list of them. Empty ones and repeats are dropped."""

    def read(value: Any) -> tuple[str, ...]:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(each, str) for each in items):
            raise BadValueError("must be a string or a list of strings")
        if len(items) > most or any(len(each) > longest for each in items):
            raise BadValueError(f"may hold at most {most} strings of {longest} characters")
        return tuple(dict.fromkeys(filter(None, items)))

    return read


def _numeric(value: Any) -> int | float | None:
    if isinstance(value, str):
        if re.fullmatch(r"-?[0-9]{1,30}", value):
            return int(value)
        return float(value) if re.fullmatch(r"-?[0-9]{0,30}\.?[0-9]{1,30}([eE][-+]?[0-9]{1,3})?", value) else None
    return value if type(value) in (int, float) else None
