"""Turns a schema, a GBNF grammar or a regular expression into llguidance's form, and checks it.

It runs in a `Sandbox`: a long chain of rules can take minutes, or overflow the library's stack.
"""

import json
import re
from functools import cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from treadle.workers.constraints.gbnf.lark import gbnf_to_lark

SCHEMA_LARK_PREFIX = "start: %json"  # how the Lark of a JSON schema begins
SCHEMA_KINDS = ("json_schema", "strict_json_schema")  # the kinds of `translate` whose source is a JSON schema
# The white space between JSON's tokens. If it were unbounded, a small model could fill its whole answer with it.
JSON_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,24}"

# Where a grammar leaves one way on, llguidance would insist on one spelling of it in tokens. We let the model choose.
_NO_FORCING_OPTION = '%llguidance {"no_forcing": true}'
_MAX_ERROR_CHARACTERS = 400
# In llguidance's errors: a quoted line of the grammar, or a line and column in it.
_SOURCE_LOCATION = re.compile(r"(?m)^ *\d+ \|.*$|^at \d+\(\d+\): ")


class GrammarTranslation(NamedTuple):
    """A grammar or an error, of which the other is empty. It is the pair that a `Sandbox` expects."""

    grammar: str = ""  # for `EngineRequest.grammar`
    error: str = ""  # what is wrong and where, worded to follow the name of the request's field


def schema_rule(schema: dict[str, Any], lenient: bool = False, strict: bool = False) -> str:
    """A Lark expression for the schema. With `lenient`, a keyword that cannot be enforced is passed over.

    oneOf is read as anyOf, as on llama-server. With `strict` it is refused, unless no value can match two branches.
    """
    options = {"whitespace_pattern": JSON_WHITE_SPACE, "coerce_one_of": not strict, "lenient": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def grammar_from_lark(lark: str) -> str:
    """`EngineRequest.grammar` for a grammar in Lark, which is not checked."""
    return LLMatcher.grammar_from_lark(f"{lark}\n{_NO_FORCING_OPTION}\n")


def translate(kind: str, source: Any) -> GrammarTranslation:
    """Translate and check a source. What that is depends on `kind`:

    - one of `SCHEMA_KINDS`: a JSON schema
    - "regex" or "gbnf": its text
    - "tools": a chat answer's Lark, and the rule for each tool's arguments by the tool's name
    - "prefix": a translated grammar, and a text that must be the start of something it matches
    """
    if kind == "tools":
        return _check_tools(*source)
    if kind == "prefix":
        return _check_prefix(*source)
    try:
        lark = _to_lark(kind, source)
    except MemoryError:
        raise
    except Exception as error:  # llguidance raises plain exceptions.
        return GrammarTranslation(error=f"is not valid: {error}")
    return _check_lark(lark)


def tidy_error(message: str) -> str:
    """An error of llguidance's without its parser's state, or locations in a translation that the user never saw."""
    message = _SOURCE_LOCATION.sub("", message.partition("<state>")[0])
    if "oneOf constraints are not supported" in message:
        return "a value could match several branches of a oneOf, which cannot be enforced: use anyOf, or drop strict"
    return " ".join(message.split())[:_MAX_ERROR_CHARACTERS]


def _to_lark(kind: str, source: Any) -> str:
    if kind in SCHEMA_KINDS:
        return f"start: {schema_rule(source, strict=kind == 'strict_json_schema')}"
    if kind == "regex":
        return str(json.loads(LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"])
    return gbnf_to_lark(source)


def _check_lark(lark: str) -> GrammarTranslation:
    """Check that a grammar is valid, and that some text can begin it."""
    grammar = grammar_from_lark(lark)
    error = LLMatcher.validate_grammar(grammar)
    if error:
        return GrammarTranslation(error=f"is not valid: {tidy_error(error)}")
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():
        return GrammarTranslation(error="matches no text at all")
    return GrammarTranslation(grammar)


def _check_tools(lark: str, argument_rules: dict[str, str]) -> GrammarTranslation:
    """Check each tool's rule, and then the whole. A rule that nothing matches would be a dead end within its call."""
    for name, rule in argument_rules.items():
        error = _check_lark(f"start: {rule}").error
        if error:
            return GrammarTranslation(error=f"give {name} a schema that {error}")
    # The whole may name tokens, so it can be validated here, but only a worker can run it.
    grammar = grammar_from_lark(lark)
    error = LLMatcher.validate_grammar(grammar)
    if error:
        return GrammarTranslation(error=f"make a grammar that is not valid: {tidy_error(error)}")
    return GrammarTranslation(grammar)


def _check_prefix(grammar: str, prefix: str) -> GrammarTranslation:
    """Check that a text which the grammar matches can begin with `prefix`."""
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    if not matcher.consume_tokens(list(prefix.encode())):
        return GrammarTranslation(error="is not the start of any JSON that the schema allows")
    return GrammarTranslation(grammar)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
