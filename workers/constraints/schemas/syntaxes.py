"""How a schema's grammar writes scalars, keys and objects: as JSON, or in another notation for a tool's arguments."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from treadle.workers.constraints.schemas.branches import Branch
from treadle.workers.constraints.schemas.rules import LarkRules, enclosed, literal
from treadle.workers.constraints.schemas.strings import RawQuotes, string_lexeme
from treadle.workers.text.chat.tool_calls.argument_readers import CONTAINER_OPENERS
from treadle.workers.text.chat.tool_calls.notations import NOTATIONS, LiteralNotation, TaggedNotation
from treadle.workers.text.chat.tool_calls.spelling import GAP_LEXEME, lark_string, spelling_lark

WantedTypes = Literal["all", "strings", "others"]


class WrittenValues(NamedTuple):
    """The rule or lexeme for some values, and their types."""

    name: str
    types: set[str]


# Writes a member's values of the wanted types, in a syntax. It gives None if there are no such values.
ValueWriter = Callable[["JsonSyntax", WantedTypes], WrittenValues | None]

_BARE_KEY = r"""[^\x00-\x20"'(),:<=>\[\]{}]+"""
_BARE_WORDS = f"{_BARE_KEY}( {_BARE_KEY})*"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1F]|\\['"\\bfnrt])*'/"""
STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


class JsonSyntax:
    """Plain JSON. The other syntaxes override what differs from it. Methods return Lark."""

    separator = "COMMA"
    bare_key: str | None = None  # the lexeme for any key, if keys are not JSON strings
    is_typed_by_schema = False  # whether only the schema tells a string from a value that it spells

    def scalar(self, value: Any) -> str:
        return literal(value)

    def string(self, branch: Branch) -> str:
        return string_lexeme(branch)

    def key(self, name: str) -> str:
        return self.scalar(name)

    def ordered(self, names: Iterable[str]) -> list[str]:
        """An object's keys, in the order in which a model expects to write them."""
        return list(names)

    def member(self, key: str, write_value: ValueWriter) -> str:
        return f"{key} COLON {self._any_value(write_value)}"

    def _any_value(self, write_value: ValueWriter) -> str:
        values = write_value(self, "all")
        assert values
        return values.name

    def object(self, body: str, may_be_empty: bool) -> str:
        """An object whose members are `body`. That is empty if it can have none."""
        return enclosed("OBJECT", body, may_be_empty)


def syntaxes_for(notation_name: str | None, rules: LarkRules) -> tuple[JsonSyntax, JsonSyntax]:
    """The syntax of a tool's arguments themselves, and that of the objects within them."""
    match NOTATIONS.get(notation_name or ""):
        case TaggedNotation() as tagged:
            return _TaggedArguments(tagged, rules), JsonSyntax()
        case LiteralNotation(raw_quote="") as python:
            return _KeywordArguments(python), _PythonSyntax()
        case LiteralNotation(raw_quote=quote):
            return _BareKeySyntax(quote), _BareKeySyntax(quote)
    return JsonSyntax(), JsonSyntax()


class _ConstantSyntax(JsonSyntax):
    """JSON, in which true, false and null may also be written as in Python."""

    def scalar(self, value: Any) -> str:
        is_constant = value is None or isinstance(value, bool)
        return f'({literal(value)} | "{value}")' if is_constant else literal(value)


class _PythonSyntax(_ConstantSyntax):
    """JSON or Python's literals. A string with a constraint is JSON's."""

    def scalar(self, value: Any) -> str:
        if isinstance(value, str) and repr(value) == f"'{value}'":
            return f"({literal(value)} | {lark_string(repr(value))})"
        return super().scalar(value)

    def string(self, branch: Branch) -> str:
        is_constrained = any(map(branch.having, STRING_KEYWORDS))
        return string_lexeme(branch) if is_constrained else f"{string_lexeme(branch)} | {_SINGLE_QUOTED}"


class _KeywordArguments(_PythonSyntax):
    """The arguments of a call in Python: `(zone='UTC', hours=12)`."""

    bare_key = f"/{_BARE_KEY}/"

    def __init__(self, notation: LiteralNotation) -> None:
        self._opening, self._closing = map(lark_string, notation.brackets)
        self._assignment = lark_string(notation.assignment)

    def key(self, name: str) -> str:
        return lark_string(name) if re.fullmatch(_BARE_KEY, name) else literal(name)

    def member(self, key: str, write_value: ValueWriter) -> str:
        return f"{key} {self._assignment} {self._any_value(write_value)}"

    def object(self, body: str, may_be_empty: bool) -> str:
        members = f"({body}){'?' if may_be_empty else ''}" if body else ""
        return f"{self._opening} {members} {self._closing}"


class _RawStrings(_ConstantSyntax):
    """A syntax whose strings have other quotes than JSON's, and no escapes."""

    def __init__(self, quotes: RawQuotes) -> None:
        self._quotes = quotes

    def scalar(self, value: Any) -> str:
        if not isinstance(value, str):
            return super().scalar(value)
        return self._quotes.around(lark_string(value) if value else "")

    def string(self, branch: Branch) -> str:
        return string_lexeme(branch, raw=self._quotes)


class _BareKeySyntax(_RawStrings):
    """Gemma's objects: `{hours:12,zone:<|"|>UTC<|"|>}`. Its template sorts keys, so it learnt that order."""

    def __init__(self, quote: str) -> None:
        quotes = RawQuotes(quote, quote)
        super().__init__(quotes)
        # A key has one spelling, or a named key could pass for another. So only a key that cannot be bare has quotes.
        self.bare_key = f"(/{_BARE_WORDS}/ | ({quotes.any_string()} & ~{quotes.around(f'/{_BARE_WORDS}/')}))"

    def key(self, name: str) -> str:
        return lark_string(name) if re.fullmatch(_BARE_WORDS, name) else self.scalar(name)

    def ordered(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=str.lower)


class _TaggedArguments(JsonSyntax):
    """Arguments that each stand in tags: `<parameter=zone>UTC</parameter>`."""

    bare_key = r'/[^\x00-\x1F"<>]+/'

    def __init__(self, notation: TaggedNotation, rules: LarkRules) -> None:
        self._notation = notation
        self._rules = rules
        self.is_typed_by_schema = notation.is_typed_by_schema
        self._strings = _RawStrings(RawQuotes("", notation.after_value, notation.padding))
        self._gap = rules.rule(f"{rules.lexeme(GAP_LEXEME)}?")
        self.separator = self._gap

    def key(self, name: str) -> str:
        return lark_string(name)

    def member(self, key: str, write_value: ValueWriter) -> str:
        notation = self._notation
        alternatives = []
        strings = write_value(self._strings, "strings")
        others = write_value(_ConstantSyntax(), "others")
        if strings:
            lexeme = strings.name
            if others and self.is_typed_by_schema:  # A value that opens as a container of its schema's is read as one.
                openers = [lark_string(opener) for name, opener in CONTAINER_OPENERS.items() if name in others.types]
                lexeme = self._rules.lexeme(" & ".join([lexeme, *(f"~({opener} /(?s:.*)/)" for opener in openers)]))
            alternatives.append(f"{spelling_lark(notation.before_string, self._gap, key)} {lexeme}")
        if others:
            before = spelling_lark(notation.before_other, self._gap, key)
            alternatives.append(f"{before} {others.name} {self._gap} {lark_string(notation.after_value)}")
        return f"({' | '.join(alternatives)})"

    def object(self, body: str, may_be_empty: bool) -> str:
        members = f"({body} {self._gap}){'?' if may_be_empty else ''}" if body else ""
        return f"{members} {lark_string(self._notation.end)}"
