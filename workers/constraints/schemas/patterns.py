"""Turns a schema's `pattern` into a Lark expression for the text between a string's quotes.

It reads JavaScript's syntax, with the flags and named groups that Pydantic's users write. Each character has one
spelling in JSON here, so `A & B` and `~A` mean for the text what they would for the string. That makes a look-ahead an
intersection with the rest of the pattern. In a raw string, which some formats of tool calls have, nothing is escaped.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from treadle.workers.constraints.schemas.probe import first_bytes
from treadle.workers.constraints.schemas.rules import json_text

_ESCAPED = r'"\\\x00-\x1F'  # the characters that JSON has to escape, as the inside of a class
_ESCAPED_CODES = frozenset([*range(0x20), ord('"'), ord("\\")])
CHARACTER = rf'([^{_ESCAPED}]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))'
RAW_CHARACTER = "(?s:.)"
_CACHED_PATTERNS = 64
_MAX_EXPRESSION_CHARACTERS = 1 << 18  # A dot takes hundreds, and a group with a look-ahead doubles what follows it.

_CLASS_ESCAPES = {
    "d": "[0-9]",
    "D": "[^0-9]",
    "w": "[0-9A-Za-z_]",
    "W": "[^0-9A-Za-z_]",
    "s": r"[\s]",
    "S": r"[^\s\x1C-\x1F\x{FEFF}]",  # Validators differ on whether the last five are white space.
}
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "a": "\a", "b": "\b"}
_HEX = "[0-9a-fA-F]"


class PatternSyntaxError(Exception):
    """A pattern is not a regular expression. The message says why."""


class UnsupportedPatternError(Exception):
    """A pattern has something that no lexeme can check. The message names it."""


@dataclass(frozen=True, slots=True)
class _Anchor:
    is_start: bool


@dataclass(frozen=True, slots=True)
class _Group:
    """Alternatives, of which some hold an anchor or a look-ahead."""

    alternatives: list["_Terms"]


@dataclass(frozen=True, slots=True)
class _LookAhead:
    body: "_Term"
    is_negative: bool


_Term = str | _Anchor | _Group | _LookAhead  # A string is a regular expression in llguidance's syntax.
_Terms = tuple[_Term, ...]


@lru_cache(_CACHED_PATTERNS)
def pattern_expression(pattern: str, is_raw: bool = False) -> str:
    """The Lark for the texts in which the pattern is found."""
    character = RAW_CHARACTER if is_raw else CHARACTER
    terms = (_PatternParser(pattern, is_raw).parse(),)
    from_start = _expression(terms, character, is_at_start=True)
    from_within = _expression(terms, character, is_at_start=False)
    if from_start is None:
        raise UnsupportedPatternError("a ^ that no string can match")
    if from_within is None:
        return f"({from_start})"
    if from_within == from_start:
        return f"(/{character}*/ {from_start})"
    return f"({from_start} | /{character}+/ {from_within})"


def _expression(terms: _Terms, character: str, is_at_start: bool) -> str | None:
    """The Lark for the rest of a text, if that begins with a match of the terms. None if it cannot."""
    if not terms:
        return f"/{character}*/"
    term, later = terms[0], terms[1:]
    if isinstance(term, _Group):
        options = [_expression(alternative + later, character, is_at_start) for alternative in term.alternatives]
        return _within_limit(f"({' | '.join(filter(None, options))})") if any(options) else None
    rest = _expression(later, character, is_at_start and not isinstance(term, str))
    if rest is None:
        return None
    if isinstance(term, str):
        return _within_limit(f"/{term}/ {rest}")
    if isinstance(term, _Anchor):
        if term.is_start:
            return rest if is_at_start else None
        return f'("" & ({rest}))' if later else '""'
    ahead = _expression((term.body,), character, is_at_start)
    if ahead is None:
        return rest if term.is_negative else None
    return f"(({rest}) & {'~' if term.is_negative else ''}({ahead}))"


def _within_limit(expression: str) -> str:
    if len(expression) > _MAX_EXPRESSION_CHARACTERS:
        raise UnsupportedPatternError("too many parts")
    return expression


class _PatternParser:
    """Reads one pattern, by recursive descent."""

    def __init__(self, pattern: str, is_raw: bool) -> None:
        self._pattern = pattern
        self._is_raw = is_raw
        self._position = 0
        self._flags = ""

    def parse(self) -> _Term:
        term = self._alternatives()
        if self._position < len(self._pattern):
            raise PatternSyntaxError("a ) closes no group")
        return term

    def _take(self, expected: str) -> re.Match[str] | None:
        """Step over a match of the regular expression, if one comes next."""
        match = re.compile(expected, re.DOTALL).match(self._pattern, self._position)
        if match:
            self._position = match.end()
        return match

    def _alternatives(self) -> _Term:
        alternatives = [self._sequence()]
        while self._take(r"\|"):
            alternatives.append(self._sequence())
        if all(isinstance(term, str) for terms in alternatives for term in terms):
            return f"({'|'.join(''.join(map(str, terms)) for terms in alternatives)})"
        return _Group(alternatives)

    def _sequence(self) -> _Terms:
        terms: list[_Term] = []
        while not self._take(r"(?=[|)]|\Z)"):
            if flags := self._take(r"\(\?([a-zA-Z-]+)\)"):
                self._add_flags(flags[1])
                continue
            term = self._repeated(self._atom())
            if terms and isinstance(terms[-1], str) and isinstance(term, str):
                terms[-1] += term
            else:
                terms.append(term)
        return tuple(terms)

    def _repeated(self, term: _Term) -> _Term:
        quantifier = self._take(r"([*+?]|\{[0-9]+(?:,[0-9]*)?\})\??")  # A lazy repeat matches the same strings.
        if not quantifier:
            return term
        if self._take(r"\+"):
            raise UnsupportedPatternError("a possessive repeat")
        if isinstance(term, str):
            return f"({term}){quantifier[1]}"
        if quantifier[1] == "?":
            return _Group([(term,), ()])
        raise UnsupportedPatternError("an anchor or a look-ahead that is repeated")

    def _atom(self) -> _Term:
        if self._take(r"\^|\\A"):
            return _Anchor(is_start=True)
        if self._take(r"\$|\\[zZ]"):
            return _Anchor(is_start=False)
        if self._take(r"\\[bB]"):
            raise UnsupportedPatternError("a word boundary")
        if self._take(r"\\[1-9k]|\(\?P="):
            raise UnsupportedPatternError("a back-reference")
        if self._take(r"[*+?]"):
            raise PatternSyntaxError("a repeat follows nothing")
        if self._take(r"\("):
            return self._group()
        if self._take(r"\."):
            return self._spelt(r"[\s\S]" if "s" in self._flags else r"[^\n\r\x{2028}\x{2029}]")
        if self._take(r"\["):
            return self._spelt(self._class())
        member = self._class_member()
        if len(member) > 1 or "i" in self._flags:
            return self._spelt(f"[{_in_class(member)}]")
        return _regex_literal(member if self._is_raw else json_text(member)[1:-1])

    def _group(self) -> _Term:
        outer_flags = self._flags
        if self._take(r"\?<[=!]"):
            raise UnsupportedPatternError("a look-behind")
        look_ahead = self._take(r"\?([=!])")
        if not look_ahead and (opening := self._take(r"\?P?<\w+>|\?([a-zA-Z-]*):")):
            self._add_flags(opening[1] or "")
        elif not look_ahead and self._take(r"\?"):
            raise UnsupportedPatternError("an unknown kind of group")
        body = self._alternatives()
        if not self._take(r"\)"):
            raise PatternSyntaxError("a ( is not closed")
        self._flags = outer_flags
        return _LookAhead(body, is_negative=look_ahead[1] == "!") if look_ahead else body

    def _add_flags(self, flags: str) -> None:
        if flags.strip("isu"):
            raise UnsupportedPatternError("a flag other than i, s and u")
        self._flags += flags

    def _class(self) -> str:
        """The class that has just been opened, in llguidance's syntax."""
        if self._take(r"\^\]"):
            return r"[\s\S]"
        members = ["^"] if self._take(r"\^") else []
        if self._take(r"\]"):  # As Python and Rust read it. In JavaScript it would end a class that nothing matches.
            members.append(_in_class("]"))
        while not self._take(r"\]"):
            if posix_class := self._take(r"\[:\^?[a-z]+:\]"):
                members.append(posix_class[0])
                continue
            first = self._class_member()
            members.append(_in_class(first))
            if len(first) == 1 and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                members.append(f"-{_in_class(self._class_member())}")
        return f"[{''.join(members)}]"

    def _class_member(self) -> str:
        """The next character, or else the class that the next escape stands for, which is longer than one character."""
        if plain := self._take(r"[^\\]"):
            return plain[0]
        if unicode_property := self._take(r"\\[pP](\{[\w=^ -]+\}|[A-Z])"):
            return unicode_property[0]
        if pair := self._take(rf"\\u([dD][89abAB]{_HEX}{{2}})\\u([dD][c-fC-F]{_HEX}{{2}})"):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if code := self._take(rf"\\(?:x({_HEX}{{2}})|u({_HEX}{{4}})|U({_HEX}{{8}})|[ux]\{{({_HEX}{{1,6}})\}})"):
            code_point = int("".join(code.groups("")), 16)
            if 0xD800 <= code_point <= 0xDFFF or code_point > 0x10FFFF:
                raise UnsupportedPatternError("an escape that is not a whole character")
            return chr(code_point)
        if control := self._take(r"\\c([a-zA-Z])"):
            return chr(ord(control[1]) % 32)
        if escape := self._take(r"\\(.)"):
            return (_CLASS_ESCAPES | _CONTROL_ESCAPES).get(escape[1], escape[1])
        raise PatternSyntaxError("it ends within a class or an escape")

    def _spelt(self, character_class: str) -> str:
        """A regular expression for each character in the class, as the string spells it."""
        codes = first_bytes(f"/{self._with_case(character_class)}/")
        if not codes:
            raise UnsupportedPatternError("a class of characters that is empty or unknown")
        escapes = [_regex_literal(json_text(chr(code))[1:-1]) for code in sorted(codes & _ESCAPED_CODES)]
        if not escapes or self._is_raw:
            return self._with_case(character_class)
        plain = [self._with_case(f"[{character_class}&&[^{_ESCAPED}]]")] if codes - _ESCAPED_CODES else []
        return f"({'|'.join(plain + escapes)})"

    def _with_case(self, character_class: str) -> str:
        return f"(?i:{character_class})" if "i" in self._flags else character_class


def _in_class(member: str) -> str:
    return _regex_literal(member) if len(member) == 1 else member


def _regex_literal(text: str) -> str:
    return "".join(letter if letter.isascii() and letter.isalnum() else rf"\x{{{ord(letter):X}}}" for letter in text)
