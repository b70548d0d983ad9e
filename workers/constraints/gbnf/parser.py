"""Reads GBNF as llama-server does.

It accepts a little more: underscores in names, a line that begins with `|`, left recursion and a repeat of nothing.
"""

import re
from bisect import bisect_right

from treadle.workers.constraints.gbnf.expressions import (
    ROOT_RULE,
    CharacterClass,
    Expression,
    GbnfError,
    Literal,
    Repeat,
    RuleReference,
    Rules,
    TokenReference,
    choice_of,
    sequence_of,
)

MAX_NESTING = 100  # of parentheses, and of repeat operators in a row
MAX_REPEATS = 100_000  # A greater minimum is refused. A greater maximum is no bound, as on llama-server.
MAX_CLASS_RANGES = 10_000  # separate ranges in one class. llguidance's time grows with the square of their number
MAX_NEGATED_TOKENS = 64  # different negated tokens. Each is written out as a list of the grammar's other tokens

_MAX_TOKEN_ID = 2**32 - 1
_MAX_DIGITS = 20
_QUOTED_CHARACTERS = 24  # of the grammar, in an error
_CHARACTER_RANGES = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # all that UTF-8 can encode

_LINE_BREAK = re.compile(r"\r\n?|\n")
_SPACE_IN_LINE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_NUMBER = re.compile(r"[0-9]+")
_TOKEN_TEXT = re.compile(r"<[^>]*>")
_HEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}
_REPEAT_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_gbnf(source: str) -> Rules:
    """A grammar's rules. Of two rules with one name, the later wins. Raises `GbnfError`."""
    return _Parser(source).grammar()


class _Parser:
    """A recursive descent over one grammar. A method named for a construct reads it and moves past it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._position = 0
        self._line_starts = [0, *(line_break.end() for line_break in _LINE_BREAK.finditer(source))]
        self._open_groups = 0
        self._references: list[RuleReference] = []
        self._negated_tokens: set[int | str] = set()

    def grammar(self) -> Rules:
        rules: Rules = {}
        self._take_match(_SPACE)
        while self._peek():
            name = self._take_match(_NAME)
            if not name:
                raise self._expected("a rule's name")
            self._skip_space()
            self._require("::=")
            self._take_match(_SPACE)
            rules[name] = self._alternatives()
            if self._peek() not in ("", "\r", "\n"):
                raise self._expected("the end of the rule")
            self._take_match(_SPACE)

        for reference in self._references:
            if reference.name not in rules:
                raise GbnfError(f"line {reference.line}: the rule {reference.name[:80]!r} is not defined")
        if ROOT_RULE not in rules:
            raise GbnfError(f"there is no rule named {ROOT_RULE!r}")
        return rules

    def _alternatives(self) -> Expression:
        alternatives = [self._sequence()]
        while self._take_bar():
            alternatives.append(self._sequence())
        return choice_of(alternatives)

    def _take_bar(self) -> bool:
        """Move past a `|` and the space around it, if one is next on this line or a later one."""
        before = self._position
        self._take_match(_SPACE)
        if not self._take("|"):
            self._position = before
            return False
        self._take_match(_SPACE)
        return True

    def _sequence(self) -> Expression:
        parts = []
        while part := self._atom():
            self._skip_space()
            parts.append(self._repeats_of(part))
        return sequence_of(parts)

    def _atom(self) -> Expression | None:
        match self._peek():
            case '"':
                return self._literal()
            case "[":
                return self._character_class()
            case "<" | "!":
                return self._token_reference()
            case "(":
                return self._group()
        if self._take("."):
            return CharacterClass(_CHARACTER_RANGES)
        if name := self._take_match(_NAME):
            self._references.append(RuleReference(name, self._line()))
            return self._references[-1]
        return None

    def _group(self) -> Expression:
        opening_line = self._line()
        self._open_groups += 1
        if self._open_groups > MAX_NESTING:
            raise self._error(f"parentheses may be nested at most {MAX_NESTING} deep")
        self._require("(")
        self._skip_space()
        body = self._alternatives()
        if not self._take(")"):
            raise self._expected(f"')' for the '(' of line {opening_line}")
        self._open_groups -= 1
        return body

    def _repeats_of(self, part: Expression) -> Expression:
        """The part with each repeat operator that follows it."""
        for _ in range(MAX_NESTING + 1):
            if self._peek() == "{":
                minimum, maximum = self._repeat_bounds()
                part = Literal("") if maximum == 0 else Repeat(part, minimum, maximum)
            elif self._peek() in _REPEAT_OPERATORS:
                part = Repeat(part, *_REPEAT_OPERATORS[self._peek()])
                self._position += 1
            else:
                return part
            self._skip_space()
        raise self._error(f"at most {MAX_NESTING} repeat operators may follow each other")

    def _repeat_bounds(self) -> tuple[int, int | None]:
        self._require("{")
        self._skip_space()
        minimum = self._number()
        maximum: int | None = minimum
        self._skip_space()
        if self._take(","):
            self._skip_space()
            maximum = None if self._peek() == "}" else self._number()
            self._skip_space()
        self._require("}")
        if minimum > MAX_REPEATS:
            raise self._error(f"a repeat may demand at most {MAX_REPEATS} times")
        if maximum is None or maximum > MAX_REPEATS:
            return minimum, None
        if maximum < minimum:
            raise self._error(f"the repeat {{{minimum},{maximum}}} has its greater bound first")
        return minimum, maximum

    def _literal(self) -> Expression:
        opening_line = self._line()
        self._require('"')
        code_points = []
        while not self._take('"'):
            code_points.append(self._code_point("string", opening_line))
        if all(map(_is_character, code_points)):
            return Literal("".join(map(chr, code_points)))
        return CharacterClass(())  # No text holds such a code point.

    def _character_class(self) -> Expression:
        opening_line = self._line()
        self._require("[")
        is_negated = self._take("^")
        ranges = []
        while not self._take("]"):
            first = last = self._code_point("character class", opening_line)
            if not self._source.startswith("-]", self._position) and self._take("-"):
                last = self._code_point("character class", opening_line)
            ranges.append((first, last))
        if not ranges:
            return Literal("")  # llama-server reads both [] and [^] as the empty text.
        others = _other_characters(ranges)
        members = others if is_negated else _other_characters(others)
        if len(members) > MAX_CLASS_RANGES:
            raise self._error(f"a character class may hold at most {MAX_CLASS_RANGES} separate ranges")
        return CharacterClass(tuple(members))

    def _code_point(self, construct: str, opening_line: int) -> int:
        """One character or escape, within a string or a class."""
        character = self._peek()
        if not character:
            raise GbnfError(f"line {opening_line}: a {construct} is never closed")
        if character != "\\":
            self._position += 1
            return ord(character)
        if escape := self._take_match(_HEX_ESCAPE):
            return int(escape[2:], 16)
        letter = self._source[self._position + 1 : self._position + 2]
        if letter not in _ESCAPES:
            raise self._expected(r"one of the escapes \xHH \uHHHH \UHHHHHHHH \t \r \n \\ \" \[ \] \-")
        self._position += 2
        return ord(_ESCAPES[letter])

    def _token_reference(self) -> TokenReference:
        line = self._line()
        is_negated = self._take("!")
        token: int | str
        if self._take("<["):
            token = self._number()
            self._require("]>")
            if token > _MAX_TOKEN_ID:
                raise self._error(f"the token id {token} is too large")
        else:
            token = self._take_match(_TOKEN_TEXT)
            if not token:
                raise self._expected("a token, such as <think> or <[42]>")
        if is_negated:
            self._negated_tokens.add(token)
            if len(self._negated_tokens) > MAX_NEGATED_TOKENS:
                raise self._error(f"at most {MAX_NEGATED_TOKENS} different tokens may be negated")
        return TokenReference(token, is_negated, line)

    def _number(self) -> int:
        digits = self._take_match(_NUMBER)
        if not digits:
            raise self._expected("a number")
        if len(digits) > _MAX_DIGITS:
            raise self._error(f"a number may have at most {_MAX_DIGITS} digits")
        return int(digits)

    def _skip_space(self) -> None:
        """Move past space and comments. A line break ends a rule, so it is space only within parentheses."""
        self._take_match(_SPACE if self._open_groups else _SPACE_IN_LINE)

    def _peek(self) -> str:
        """The next character, or nothing at the end."""
        return self._source[self._position : self._position + 1]

    def _take(self, text: str) -> bool:
        """Move past the text, if it is next."""
        is_next = self._source.startswith(text, self._position)
        if is_next:
            self._position += len(text)
        return is_next

    def _take_match(self, pattern: re.Pattern[str]) -> str:
        """Move past what the pattern matches here, and return that."""
        found = pattern.match(self._source, self._position)
        if not found:
            return ""
        self._position = found.end()
        return found[0]

    def _require(self, text: str) -> None:
        if not self._take(text):
            raise self._expected(repr(text))

    def _line(self) -> int:
        return bisect_right(self._line_starts, self._position)

    def _error(self, message: str) -> GbnfError:
        return GbnfError(f"line {self._line()}: {message}")

    def _expected(self, what: str) -> GbnfError:
        ahead = self._source[self._position : self._position + _QUOTED_CHARACTERS]
        found = _LINE_BREAK.split(ahead)[0]
        return self._error(f"expected {what}, but found {repr(found) if found else 'the end of the line'}")


def _is_character(code_point: int) -> bool:
    return code_point < 0xD800 or 0xE000 <= code_point <= 0x10FFFF


def _other_characters(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The ranges of the characters that are in none of these. A range that runs backwards is empty."""
    excluded = sorted((first, last) for first, last in ranges if first <= last)
    others = []
    for start, end in _CHARACTER_RANGES:
        for first, last in excluded:
            if start < first and start <= end:
                others.append((start, min(first - 1, end)))
            start = max(start, last + 1)
        if start <= end:
            others.append((start, end))
    return others
