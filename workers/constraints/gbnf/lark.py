"""Writes a GBNF grammar in llguidance's Lark, where names in capitals are lexemes and the others are rules."""

import json
from typing import NamedTuple

from llguidance import LLMatcher

from treadle.workers.constraints.gbnf.automaton import Lexemes
from treadle.workers.constraints.gbnf.expressions import (
    ROOT_RULE,
    CharacterClass,
    Choice,
    Expression,
    GbnfError,
    Literal,
    Repeat,
    RuleReference,
    Sequence,
    TokenReference,
)
from treadle.workers.constraints.gbnf.lexemes import choose_lexemes
from treadle.workers.constraints.gbnf.parser import parse_gbnf
from treadle.workers.constraints.gbnf.regular import Grammar
from treadle.workers.constraints.gbnf.rewrites import rewrite
from treadle.workers.constraints.gbnf.tokens import token_placeholder

MAX_DEPTH = 300  # of rules and groups within each other, which llguidance follows on its stack

_NO_CHARACTER = r"/[^\x00-\x{10FFFF}]/"


def gbnf_to_lark(source: str) -> str:
    """Lark that matches the same texts, once a `TokenBinder` has bound its tokens. Raises `GbnfError`."""
    grammar = rewrite(parse_gbnf(source))
    lark = _LarkWriter(grammar, choose_lexemes(grammar)).write()
    if _makes_llguidance_panic(lark):
        return _LarkWriter(grammar, Lexemes(set())).write()
    return lark


def _makes_llguidance_panic(lark: str) -> bool:
    """Whether the grammar meets a bug in llguidance 1.9, which a few lexemes with overlapping alternatives do."""
    try:
        LLMatcher.validate_grammar(lark)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # The class cannot be imported.
            raise
        return True
    return False


class _Symbol(NamedTuple):
    """What a name in the Lark stands for."""

    expression: Expression
    is_lexical: bool  # It is a lexeme or a part of one.


class _LarkWriter:
    """Writes one grammar. Every group gets a definition of its own, since Lark allows little nesting."""

    def __init__(self, grammar: Grammar, lexemes: Lexemes) -> None:
        self._grammar = grammar
        self._lexemes = lexemes
        self._names: dict[_Symbol, str] = {}
        self._token_names: dict[tuple[int | str, bool], str] = {}
        self._mentioned: list[_Symbol] = []  # by the definition that is being written
        self._source_line = 1  # of the latest reference to a rule
        self._definitions: list[str] = []

    def write(self) -> str:
        """Define the symbols depth first, as llguidance will read them."""
        start = self._name(self._grammar.rules[ROOT_RULE], in_lexeme=False)
        defined = set()
        path = [iter(self._mentioned)]
        while path:
            symbol = next(path[-1], None)
            if symbol is None:
                path.pop()
            elif symbol not in defined:
                if len(path) > MAX_DEPTH:
                    raise GbnfError(f"line {self._source_line}: rules and groups may nest at most {MAX_DEPTH} deep")
                defined.add(symbol)
                self._mentioned = []
                definition = self._definition(*symbol)
                self._definitions.append(f"{self._names[symbol]}: {definition}")
                path.append(iter(self._mentioned))
        return "\n".join([f"start: {start}", *self._definitions])

    def _name(self, expression: Expression, in_lexeme: bool) -> str:
        """The name of the rule or lexeme for an expression, which will be defined."""
        symbol = _Symbol(expression, in_lexeme or expression in self._lexemes.whole)
        self._mentioned.append(symbol)
        return self._names.setdefault(symbol, f"{'LEXEME' if symbol.is_lexical else 'rule'}_{len(self._names)}")

    def _definition(self, expression: Expression, in_lexeme: bool) -> str:
        match expression:
            case Choice(parts):
                return " | ".join(self._alternative(part, in_lexeme) for part in parts)
            case Literal(text) if not in_lexeme and len(text) > 1:
                # The Lark comment keeps the text whole, for code that searches a grammar for a reasoning tag.
                return f"{' '.join(map(_quoted, text))} // {_quoted(text)}"
        return self._alternative(expression, in_lexeme)

    def _alternative(self, expression: Expression, in_lexeme: bool) -> str:
        """Lark for an expression, as a row of atoms with their repeat operators."""
        is_split = in_lexeme or expression not in self._lexemes.whole
        if is_split and isinstance(expression, Sequence):
            return " ".join(self._term(part, in_lexeme) for part in self._lexemes.parts_of(expression, in_lexeme))
        return self._term(expression, in_lexeme)

    def _term(self, expression: Expression, in_lexeme: bool) -> str:
        """Lark for an expression, as one atom and perhaps a repeat operator."""
        is_split = in_lexeme or expression not in self._lexemes.whole
        if is_split and isinstance(expression, Repeat):
            return self._atom(expression.part, in_lexeme) + _repeat_operator(expression)
        return self._atom(expression, in_lexeme)

    def _atom(self, expression: Expression, in_lexeme: bool) -> str:
        is_lexical = in_lexeme or expression in self._lexemes.whole
        match expression:
            case Literal(text) if is_lexical or len(text) <= 1:
                return _quoted(text)
            case CharacterClass(ranges):
                return _class_pattern(ranges)
            case TokenReference():
                return self._token_name(expression)
            case RuleReference(name, line):
                self._source_line = line
                return self._name(self._grammar.rules[name], is_lexical)
        return self._name(expression, in_lexeme)

    def _token_name(self, reference: TokenReference) -> str:
        key = (reference.token, reference.is_negated)
        if key not in self._token_names:
            self._token_names[key] = f"token_{len(self._token_names)}"
            self._definitions.append(f"{self._token_names[key]}: {token_placeholder(reference)}")
        return self._token_names[key]


def _quoted(text: str) -> str:
    """A Lark string, which is JSON's but may hold no bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _class_pattern(ranges: tuple[tuple[int, int], ...]) -> str:
    members = ""
    for first, last in ranges:
        members += rf"\x{{{first:X}}}" if first == last else rf"\x{{{first:X}}}-\x{{{last:X}}}"
    return f"/[{members}]/" if members else _NO_CHARACTER


def _repeat_operator(repeat: Repeat) -> str:
    match repeat.minimum, repeat.maximum:
        case 0, None:
            return "*"
        case 1, None:
            return "+"
        case minimum, None:
            return f"{{{minimum},}}"
    return f"{{{repeat.minimum},{repeat.maximum}}}"
