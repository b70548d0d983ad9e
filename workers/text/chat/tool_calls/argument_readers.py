"""Reads a call's arguments as they stream, in any notation, and gives them as JSON text.

The JSON is the same however the text is cut into pieces. A grammar has checked the text, so a reader need not.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from treadle.workers.text.chat.tool_calls.notations import NOTATIONS, LiteralNotation, TaggedNotation
from treadle.workers.text.chat.tool_calls.spelling import JSON_WHITESPACE, spelling_pattern

# The JSON types that each of a tool's arguments may have, by its name. The empty name stands for any other.
ArgumentTypes = Mapping[str, Collection[str]]

_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)  # an escape, a quote or a brace
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BARE_VALUE = re.compile(r"[^\s,\]})]+(?=[\s,\]})])")
# The schema types under which a value that parses to each class is read as JSON. A quoted string keeps its quotes.
_SCHEMA_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: set(),
}
_OTHER_TYPES = frozenset().union(*_SCHEMA_TYPES.values())


class ArgumentsReader(ABC):
    """Reads the arguments of one call. Once it `is_done`, `held` is the text that follows them."""

    def __init__(self) -> None:
        self.held = ""
        self.is_done = False

    def push(self, text: str) -> str:
        """Add text, and return the JSON that is now certain."""
        self.held += text
        pieces = []
        while not self.is_done and (piece := self._read_next()) is not None:
            pieces.append(piece)
        return "".join(pieces)

    @abstractmethod
    def _read_next(self) -> str | None:
        """Consume the start of the held text and return its JSON, or return None to wait for more text."""

    def _take(self, num_characters: int) -> str:
        taken, self.held = self.held[:num_characters], self.held[num_characters:]
        return taken

    def _read_raw_string(self, *closings: str) -> tuple[str | None, bool]:
        """The JSON for more of a string that has no escapes, or None to wait, and whether the string has ended."""
        position, closing = find_first(self.held, closings)
        escaped = json.dumps(self._take(position), ensure_ascii=False)[1:-1]
        if closing is None:
            return escaped or None, False
        self._take(len(closing))
        return escaped + '"', True


def arguments_reader(notation_name: str | None, types: ArgumentTypes) -> ArgumentsReader:
    match NOTATIONS.get(notation_name or ""):
        case TaggedNotation() as tagged:
            return _TaggedReader(tagged, types)
        case LiteralNotation() as literal:
            return _LiteralReader(literal)
    return _JsonReader()


def find_first(text: str, delimiters: Collection[str]) -> tuple[int, str | None]:
    """The position of the first delimiter in a text, and that delimiter.

    If there is none, it is where more text could still make one begin, or else the text's length, and None.
    """
    found = [(position, delimiter) for delimiter in delimiters if (position := text.find(delimiter)) >= 0]
    if found:
        return min(found)
    tail_starts = range(max(0, len(text) - max(map(len, delimiters))), len(text) + 1)
    return next(start for start in tail_starts if any(word.startswith(text[start:]) for word in delimiters)), None


class _JsonReader(ArgumentsReader):
    """Passes the text through, up to the brace that closes its object."""

    def __init__(self) -> None:
        super().__init__()
        self._depth = 0
        self._in_string = False

    def _read_next(self) -> str | None:
        if self._depth == 0:
            self.held = self.held.lstrip(JSON_WHITESPACE)
        certain_characters = len(self.held)
        for match in _JSON_STRUCTURE.finditer(self.held):
            symbol = match[0]
            if symbol == "\\":  # What it escapes is still to come.
                certain_characters -= 1
            elif symbol == '"':
                self._in_string = not self._in_string
            elif symbol in ("{", "}") and not self._in_string:
                self._depth += 1 if symbol == "{" else -1
                if self._depth == 0:
                    self.is_done = True
                    return self._take(match.end())
        return self._take(certain_characters) or None


class _TaggedReader(ArgumentsReader):
    def __init__(self, notation: TaggedNotation, types: ArgumentTypes) -> None:
        super().__init__()
        self._notation = notation
        self._types = types
        tags = (notation.before_string, notation.before_other)
        self._next_tag = re.compile("|".join([*map(spelling_pattern, tags), re.escape(notation.end)]))
        self._separator = "{"  # what the JSON has before the next argument
        self._value_types: Collection[str] | None = None  # of the value that is being read

    def _read_next(self) -> str | None:
        if self._value_types is None:
            return self._read_tag()
        closings = (self._notation.padding + self._notation.after_value, self._notation.after_value)
        if set(self._value_types) == {"string"}:
            text, has_ended = self._read_raw_string(*closings)
            self._value_types = None if has_ended else self._value_types
            return text
        return self._read_whole_value(self._value_types, closings)

    def _read_tag(self) -> str | None:
        tag = self._next_tag.search(self.held)
        if tag is None:
            return None
        self._take(tag.end())
        if tag.lastindex is None:
            self.is_done = True
            return "{}" if self._separator == "{" else "}"
        key = tag[tag.lastindex]
        if self._notation.before_string == self._notation.before_other:
            self._value_types = self._types.get(key) or self._types.get("") or {"string", *_OTHER_TYPES}
        else:
            self._value_types = ("string",) if tag.lastindex == 1 else _OTHER_TYPES
        opening_quote = '"' if set(self._value_types) == {"string"} else ""
        separator, self._separator = self._separator, ", "
        return f"{separator}{json.dumps(key, ensure_ascii=False)}: {opening_quote}"

    def _read_whole_value(self, types: Collection[str], closings: tuple[str, ...]) -> str | None:
        """A value that is JSON if its schema allows it that JSON's type, and is otherwise a string."""
        position, closing = find_first(self.held, closings)
        while closing is not None:
            text = self.held[:position]
            as_json = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
            json_type = _json_type(as_json)
            is_json = json_type is not None and (
                "string" not in types or not _SCHEMA_TYPES[json_type].isdisjoint(types)
            )
            if is_json or "string" in types:
                self._take(position + len(closing))
                self._value_types = None
                return as_json if is_json else json.dumps(text, ensure_ascii=False)
            searched = position + len(closing)  # The closing tag stood within a JSON string.
            offset, closing = find_first(self.held[searched:], closings)
            position = searched + offset
        return None


class _LiteralReader(ArgumentsReader):
    def __init__(self, notation: LiteralNotation) -> None:
        super().__init__()
        self._notation = notation
        self._quotes = (notation.raw_quote,) if notation.raw_quote else ('"', "'")
        self._bare_key = re.compile(f"[^{notation.assignment}]+(?={notation.assignment})")
        self._open_brackets: list[str] = []
        self._expects_key = False
        self._quote = ""  # of the string that is being read

    def _read_next(self) -> str | None:
        if self._quote:
            return self._read_string()
        self.held = self.held.lstrip(JSON_WHITESPACE)
        for quote in self._quotes:
            if self.held.startswith(quote):
                self._quote = self._take(len(quote))
                return '"'
            if quote.startswith(self.held):
                return None
        if self.held[0] in "{([})],:=":
            return self._read_punctuation(self._take(1))
        word = (self._bare_key if self._expects_key else _BARE_VALUE).match(self.held)
        if word is None:
            return None
        text = self._take(word.end()).strip()
        return json.dumps(text, ensure_ascii=False) if self._expects_key else _PYTHON_CONSTANTS.get(text, text)

    def _read_punctuation(self, symbol: str) -> str:
        if symbol in "{([":
            self._open_brackets.append(symbol)
        elif symbol in "})]":
            del self._open_brackets[-1:]
            self.is_done = not self._open_brackets
        self._expects_key = symbol in "{(," and self._open_brackets[-1:] != ["["]
        return {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": "}.get(symbol, symbol)

    def _read_string(self) -> str | None:
        if self._notation.raw_quote:
            text, has_ended = self._read_raw_string(self._quote)
            self._quote = "" if has_ended else self._quote
            return text
        if self.held.startswith(self._quote):
            self._take(1)
            self._quote = ""
            return '"'
        # A run of plain characters, an escape, or a quote of the other kind. Only the quotes differ from JSON.
        piece = re.match(r"""[^"'\\]+|\\.|["']""", self.held, re.DOTALL)
        if piece is None:
            return None
        text = self._take(piece.end())
        return {'"': '\\"', "\\'": "'"}.get(text, text)


def _json_type(text: str) -> type | None:
    """The type of the value that a text is in JSON, or None if it is not JSON."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return type(json.loads(text, parse_constant=refuse))
    except (ValueError, RecursionError):
        return None
