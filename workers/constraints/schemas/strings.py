"""Lexemes for the strings that a schema allows, by their length, `pattern` and `format`."""

from typing import NamedTuple

from treadle.workers.constraints.schemas.branches import Branch
from treadle.workers.constraints.schemas.faults import NoValueError
from treadle.workers.constraints.schemas.formats import FORMAT_PATTERNS
from treadle.workers.constraints.schemas.patterns import (
    CHARACTER,
    RAW_CHARACTER,
    PatternSyntaxError,
    UnsupportedPatternError,
    pattern_expression,
)
from treadle.workers.constraints.schemas.probe import first_bytes
from treadle.workers.constraints.schemas.rules import repeat
from treadle.workers.constraints.schemas.subschema import Subschema
from treadle.workers.text.chat.tool_calls.spelling import lark_string

# A character in any spelling. Its \u escape is one outside the surrogates, or a pair of those.
_FREE_CHARACTER = (
    r'([^"\\\x00-\x1F]|\\["\\\x2Fbfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))"
)


class RawQuotes(NamedTuple):
    """The texts around a string in which nothing is escaped."""

    opening: str
    closing: str
    padding: str = ""  # comes before `closing`, and is no part of the string. A string with no constraint may lack it

    def around(self, expression: str) -> str:
        opening = lark_string(self.opening) if self.opening else ""
        return f"({opening} {expression} {lark_string(self.padding + self.closing)})"

    def any_string(self) -> str:
        """The Lark for any text up to the first `closing`."""
        opening = lark_string(self.opening) if self.opening else ""
        through_closing = f"{opening} /(?s:.*)/ {lark_string(self.closing)}"
        return f"({through_closing}) & ~({through_closing} /(?s:.+)/)"


def string_lexeme(branch: Branch, is_key: bool = False, raw: RawQuotes | None = None) -> str:
    """The Lark for the branch's strings, with their quotes, which are JSON's unless `raw` is given.

    A key gets only one spelling, or an escape could make a named key pass for another key.
    """
    least, most = branch.count_range("minLength", "maxLength")
    if most is not None and most < least:
        raise NoValueError(branch.path)
    length = raw.around(f"/{RAW_CHARACTER}{repeat(least, most)}/") if raw else f'/"{CHARACTER}{repeat(least, most)}"/'
    length_conditions = [length] if least or most is not None else []

    conditions: list[str] = []
    for part in branch.having("pattern"):
        lexeme = pattern_lexeme(part, "pattern", part.get("pattern"), raw)
        if lexeme and first_bytes(" & ".join([*conditions, lexeme, *length_conditions])):
            conditions.append(lexeme)
        elif lexeme:
            part.unenforceable("pattern", "it is too complex, or no string of the right length matches it")
    for part in branch.having("format"):
        lexeme = _format_lexeme(part.get("format"), raw)
        if lexeme and first_bytes(" & ".join([*conditions, lexeme, *length_conditions])):
            conditions.append(lexeme)
        elif not conditions:  # Zod writes a pattern for each format of its own.
            part.faults.loosened.add("format")
    if raw:
        return " & ".join([*conditions, *length_conditions, raw.any_string()])
    if conditions:
        return " & ".join(conditions + length_conditions)
    return length if is_key else f'/"{_FREE_CHARACTER}{repeat(least, most)}"/'


def pattern_lexeme(part: Subschema, keyword: str, pattern: str, raw: RawQuotes | None = None) -> str | None:
    """The Lark for the strings in which a pattern of that keyword is found, or None if the pattern is passed over."""
    try:
        return _quoted(pattern, raw)
    except PatternSyntaxError as error:
        part.faults.invalid(part.path, keyword, f"is not a regular expression: {error}")
    except UnsupportedPatternError as error:
        part.unenforceable(keyword, f"it has {error}", "simplify it")
    return None


def _format_lexeme(name: str, raw: RawQuotes | None) -> str | None:
    return _quoted(f"^(?:{FORMAT_PATTERNS[name]})$", raw) if name in FORMAT_PATTERNS else None


def _quoted(pattern: str, raw: RawQuotes | None) -> str:
    if raw:
        return raw.around(pattern_expression(pattern, is_raw=True))
    return f'(/"/ {pattern_expression(pattern)} /"/)'
