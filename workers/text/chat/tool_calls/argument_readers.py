"""Reads a call's arguments as they stream, in any notation, and gives them as JSON text.

The JSON is the same however the text is cut into pieces. A grammar has checked the text, so a reader need not.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping

from treadle.workers.text.chat.tool_calls.notations import NOTATIONS, LiteralNotation, TaggedNotation
from treadle.workers.text.chat.tool_calls.spelling import JSON_WHITESPACE, spelling_pattern

# The JSON types that each of a tool's arguments may have, by its name. The empty name stands for any other.
ArgumentTypes = Mapping[str, Collection[str]]

_JSON_STRUCTURE = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)  # an escape, a quote or a bracket
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BARE_VALUE = re.compile(r"[^\s,\]})]+(?=[\s,\]})])")
# The text of each type of scalar but the string. A value in tags is read as such if its schema allows that type.
_SCALAR_PATTERNS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?",
}
_MAX_SCALAR_CHARACTERS = 128  # A longer value is taken for a string, if it may be one, and is not held back.
CONTAINER_OPENERS = {"object": "{", "array": "["}
_OTHER_TYPES = frozenset([*_SCALAR_PATTERNS, *CONTAINER_OPENERS])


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
    if not any(delimiter[0] in text for delimiter in delimiters):  # as for nearly every token
        return len(text), None
    found = [(position, delimiter) for delimiter in delimiters if (position := text.find(delimiter)) >= 0]
    if found:
        return min(found)
    tail_starts = range(max(0, len(text) - max(map(len, delimiters))), len(text) + 1)
    return next(start for start in tail_starts if any(word.startswith(text[start:]) for word in delimiters)), None


class _JsonReader(ArgumentsReader):
    """Passes the text through, up to the bracket that closes its object or array."""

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
            elif symbol in ("{", "}", "[", "]") and not self._in_string:
                self._depth += 1 if symbol in "{[" else -1
                if self._depth == 0:
                    self.is_done = True
                    return self._take(match.end())
        return self._take(certain_characters) or None


class _TaggedReader(ArgumentsReader):
    """A state machine, in which `_state` is the method that reads what comes next."""

    def __init__(self, notation: TaggedNotation, types: ArgumentTypes) -> None:
        super().__init__()
        self._notation = notation
        self._types = types
        self._closings = (notation.padding + notation.after_value, notation.after_value)
        tags = (notation.before_string, notation.before_other)
        self._next_tag = re.compile("|".join([*map(spelling_pattern, tags), re.escape(notation.end)]))
        self._separator = "{"  # what the JSON has before the next argument
        self._value_types: Collection[str] = ()  # that the present value may have
        self._container = _JsonReader()
        self._state: Callable[[], str | None] = self._read_tag

    def _read_next(self) -> str | None:
        return self._state()

    def _read_tag(self) -> str | None:
        """Skip to the next argument's value, or to the arguments' end."""
        tag = self._next_tag.search(self.held)
        if tag is None:
            return None
        self._take(tag.end())
        if tag.lastindex is None:
            self.is_done = True
            return "{}" if self._separator == "{" else "}"
        key = tag[tag.lastindex]
        if self._notation.is_typed_by_schema:
            self._value_types = self._types.get(key) or self._types.get("") or {"string", *_OTHER_TYPES}
        else:
            self._value_types = ("string",) if tag.lastindex == 1 else _OTHER_TYPES
        self._state = self._read_value_start
        separator, self._separator = self._separator, ", "
        return f"{separator}{json.dumps(key, ensure_ascii=False)}: "

    def _read_value_start(self) -> str | None:
        """Decide what type the value has. If it is a scalar other than a string, read it whole."""
        types = self._value_types
        if self.held.startswith(tuple(opener for name, opener in CONTAINER_OPENERS.items() if name in types)):
            self._container = _JsonReader()
            self._state = self._read_container
            return ""
        if set(types) != {"string"}:
            end, closing = find_first(self.held, self._closings)
            is_short = end <= _MAX_SCALAR_CHARACTERS
            if closing is None and (is_short or "string" not in types):
                return None
            text = self.held[:end].strip()
            is_scalar = any(re.fullmatch(pattern, text) for name, pattern in _SCALAR_PATTERNS.items() if name in types)
            if "string" not in types or (is_short and is_scalar):
                self._take(end)
                self._state = self._read_tag
                return _PYTHON_CONSTANTS.get(text, text)
        self._state = self._read_string
        return '"'

    def _read_container(self) -> str | None:
        json_text = self._container.push(self._take(len(self.held)))
        if self._container.is_done:
            self.held = self._container.held
            self._state = self._read_tag
        return json_text or None

    def _read_string(self) -> str | None:
        text, has_ended = self._read_raw_string(*self._closings)
        if has_ended:
            self._state = self._read_tag
        return text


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
