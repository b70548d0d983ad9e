"""Turns a schema, a GBNF grammar or a regular expression into llguidance's form, and checks it.

It runs in a `Sandbox`: a long chain of rules can take minutes, or overflow the library's stack.
"""

import json
import re
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

SCHEMA_START = "start: %json"
SCHEMA_KINDS = ("json_schema", "strict_json_schema")
# Where a grammar leaves one way on, llguidance would insist on one spelling of it in tokens. We let the model choose.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Unbounded white space lets a small model fill its whole answer with it.
JSON_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,24}"
# A comment, a string, a class or regular expression, a count, or a name.
_GBNF_WORD = re.compile(r'#.*|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[^}]*\}|[\w-]+')
_LARK_WORD = re.compile(r'//.*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|%?\w+')


def schema_rule(schema: dict[str, Any], lenient: bool = False, strict: bool = False) -> str:
    """A Lark expression for the schema. With `lenient`, a keyword that cannot be enforced is passed over.

    oneOf is read as anyOf, as on llama-server. With `strict` it is refused, unless no value can match two branches.
    """
    options = {"whitespace_pattern": JSON_WHITE_SPACE, "coerce_one_of": not strict, "lenient": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def finished(lark: str) -> str:
    return LLMatcher.grammar_from_lark(f"{lark}\n{_OPTIONS}\n")


def translate(kind: str, source: Any) -> tuple[str, str]:
    """`EngineRequest.grammar`, or else what is wrong and where."""
    if kind == "tools":
        return _with_tools(*source)
    if kind == "prefix":
        return _after_prefix(*source)
    try:
        if kind in SCHEMA_KINDS:
            lark = f"start: {schema_rule(source, strict=kind == 'strict_json_schema')}"
        elif kind == "regex":
            lark = json.loads(LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"]
        else:
            lark = _mended(gbnf_to_lark(_GBNF_WORD.sub(_Names(), source)))
    except MemoryError:
        raise
    except Exception as error:  # The converter raises plain exceptions, and recurses.
        return "", f"is not valid: {error}"
    return _checked(lark)


def _with_tools(lark: str, rules: dict[str, str]) -> tuple[str, str]:
    """`rules` are the tools' arguments, by name. One that nothing matches would be a dead end within its call."""
    for name, rule in rules.items():
        if complaint := _checked(f"start: {rule}")[1]:
            return "", f"give {name} a schema that {complaint}"
    # It may name tokens, so only a worker can try it.
    cause = LLMatcher.validate_grammar(grammar := finished(lark))
    return ("", f"make a grammar that is not valid: {tidy_cause(cause)}") if cause else (grammar, "")


def _after_prefix(grammar: str, prefix: str) -> tuple[str, str]:
    """Checks that a text which the grammar matches can begin so."""
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    is_start = matcher.consume_tokens(list(prefix.encode()))
    return (grammar, "") if is_start else ("", "is not the start of any JSON that the schema allows")


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _checked(lark: str) -> tuple[str, str]:
    grammar = finished(lark)
    if cause := LLMatcher.validate_grammar(grammar):
        return "", f"is not valid: {tidy_cause(cause)}"
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    matcher.compute_bitmask()
    return ("", "matches no text at all") if matcher.is_error() else (grammar, "")


def tidy_cause(cause: str) -> str:
    """Without the parser's state, or lines and places in a translation that the user never saw."""
    cause = re.sub(r"(?m)^ *\d+ \|.*$|^at \d+\(\d+\): ", "", cause.partition("<state>")[0])
    if "oneOf constraints are not supported" in cause:
        return "a value could match several branches of a oneOf, which cannot be enforced: use anyOf, or drop strict"
    return " ".join(cause.split())[:400]


class _Names:
    """Rewrites what the converter lacks: long escapes, and names that clash with its own or once their case is gone."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._taken = {"start"}

    def __call__(self, match: re.Match[str]) -> str:
        word = match[0]
        if word[0] in '#"[{':
            return re.sub(r"\\U([0-9a-fA-F]{8})|\\.", lambda each: chr(int(each[1], 16)) if each[1] else each[0], word)
        if word not in self._given:
            plain = re.sub("[-_]", "", word).lower()
            is_free = word == "root" or (plain not in self._taken and plain != "root" and word[0].isalpha())
            self._given[word] = word if is_free else f"rule{len(self._given)}-{word}"
            self._taken.add(plain)
        return self._given[word]


def _mended(lark: str) -> str:
    """Closes two gaps between GBNF and its translation, in which rules have small letters and lexemes capitals.

    A dot matches a newline too. And since lexemes are greedy, a grammar with no recursion becomes a single one.
    """
    lark = _LARK_WORD.sub(lambda word: "/(?s:.)/" if word[0] == "/./" else word[0], lark)
    if [word for word in _LARK_WORD.findall(lark) if word[0].islower()] != ["start"]:
        return lark
    return _LARK_WORD.sub(lambda word: "start: WHOLE_ANSWER_\nWHOLE_ANSWER_" if word[0] == "start" else word[0], lark)
