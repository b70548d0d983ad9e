"""Turns a schema, a GBNF grammar or a regular expression into llguidance's form, and checks it.

It runs in a `Sandbox`: a long chain of rules can take minutes, or overflow the library's stack.
"""

import json
import re
from typing import Any, NamedTuple

from llguidance import LLMatcher

from treadle.workers.constraints.gbnf.lark import gbnf_to_lark
from treadle.workers.constraints.input_grammars import INPUT_ARGUMENT, InputGrammar
from treadle.workers.constraints.schemas.faults import SchemaError, Strictness
from treadle.workers.constraints.schemas.probe import byte_tokenizer
from treadle.workers.constraints.schemas.writer import SchemaLark, schema_lark

SCHEMA_LARK_PREFIX = "// JSON schema"  # how the Lark of a JSON schema begins
SCHEMA_KINDS = ("json_schema", "strict_json_schema")  # the kinds of `translate` whose source is a JSON schema

# Where a grammar leaves one way on, llguidance would insist on one spelling of it in tokens. We let the model choose.
_NO_FORCING_OPTION = '%llguidance {"no_forcing": true}'
_MAX_SCHEMA_LARK_CHARACTERS = 4 << 20  # The daemon caches it, and sends it to a worker with each request.
_TOO_LARGE = f"a grammar of more than {_MAX_SCHEMA_LARK_CHARACTERS} characters"
_LOOSENED_COMMENT = "// loosened:"
_MAX_ERROR_CHARACTERS = 400
# In llguidance's errors: a quoted line of the grammar, or a line and column in it.
_SOURCE_LOCATION = re.compile(r"(?m)^ *\d+ \|.*$|^at \d+\(\d+\): ")


class GrammarTranslation(NamedTuple):
    """Either a grammar or an error, with the other field empty. It is the pair that a `Sandbox` expects."""

    grammar: str = ""  # for `EngineRequest.grammar`
    error: str = ""  # what is wrong and where, worded to follow the name of the request's field


class ArgumentRule(NamedTuple):
    """The grammar of one tool's arguments."""

    lark: str  # an expression
    types: dict[str, list[str]]  # its `ArgumentTypes`


def argument_rule(
    schema: dict[str, Any], strictness: Strictness = Strictness.DEFAULT, notation: str | None = None
) -> ArgumentRule:
    """The rule for arguments in this notation, or else in JSON. It raises `SchemaError`."""
    written = schema_lark(schema, strictness, is_for_tool=True, notation=notation)
    return ArgumentRule(f"%lark {{\n{_with_comments(written)}}}", written.member_types)


def loosened_keywords(lark: str) -> list[str]:
    """The JSON schema keywords that a translated grammar does not enforce everywhere."""
    lines = (line for line in lark.split("\n") if line.startswith(_LOOSENED_COMMENT))
    return sorted({keyword for line in lines for keyword in line.removeprefix(_LOOSENED_COMMENT).split()})


def grammar_from_lark(lark: str) -> str:
    """`EngineRequest.grammar` for a grammar in Lark, which is not checked."""
    return LLMatcher.grammar_from_lark(f"{lark}\n{_NO_FORCING_OPTION}\n")


def translate(kind: str, source: Any) -> GrammarTranslation:
    """Translate and check a source. What `source` holds depends on `kind`:

    - one of `SCHEMA_KINDS`: a JSON schema
    - "regex" or "gbnf": its text
    - "arguments": a notation's name or None, and by each tool's name its schema, whether that is strict, and any
      `InputGrammar`. The result is JSON, with each tool's `ArgumentRule`
    - "tools": a chat answer's Lark, which holds those rules
    - "prefix": a translated grammar, and a text that must be the start of something it matches
    """
    if kind in SCHEMA_KINDS:
        return _translate_schema(source, Strictness.STRICT if kind == "strict_json_schema" else Strictness.DEFAULT)
    if kind == "arguments":
        return _translate_arguments(*source)
    if kind == "tools":
        return _check_tools(source)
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
    return " ".join(message.split())[:_MAX_ERROR_CHARACTERS]


def _to_lark(kind: str, source: Any) -> str:
    if kind == "regex":
        return str(json.loads(LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"])
    return gbnf_to_lark(source)


def _check_lark(lark: str) -> GrammarTranslation:
    """Check that a grammar is valid, and that some text can begin it. A good grammar is compiled only once."""
    grammar = grammar_from_lark(lark)
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return GrammarTranslation(grammar)
    error = LLMatcher.validate_grammar(grammar)
    return GrammarTranslation(error=f"is not valid: {tidy_error(error)}" if error else "matches no text at all")


def _with_comments(written: SchemaLark) -> str:
    if len(written.lark) > _MAX_SCHEMA_LARK_CHARACTERS:
        raise SchemaError(f"makes {_TOO_LARGE}")
    return f"{SCHEMA_LARK_PREFIX}\n{_LOOSENED_COMMENT} {' '.join(written.loosened)}\n{written.lark}"


def _translate_schema(schema: dict[str, Any], strictness: Strictness) -> GrammarTranslation:
    try:
        return _check_lark(_with_comments(schema_lark(schema, strictness)))
    except SchemaError as error:
        return GrammarTranslation(error=str(error))


def _translate_arguments(
    notation: str | None, tools: dict[str, tuple[dict[str, Any], bool, list[Any] | None]]
) -> GrammarTranslation:
    """Each tool's rule. A tool that is not strict, and whose schema cannot be translated, takes any object."""
    rules = {}
    for name, (schema, is_strict, input_grammar) in tools.items():
        try:
            if input_grammar:
                schema["properties"][INPUT_ARGUMENT]["pattern"] = InputGrammar(*input_grammar).pattern()
            rules[name] = argument_rule(schema, Strictness.STRICT if is_strict else Strictness.LENIENT, notation)
            error = _check_lark(f"start: {rules[name].lark}").error
        except SchemaError as schema_error:
            error = str(schema_error)
        if error and is_strict:
            return GrammarTranslation(error=f"give {name} a schema that {error}")
        if error:
            any_object = argument_rule({"type": "object"}, Strictness.LENIENT, notation)
            lark = any_object.lark.replace(_LOOSENED_COMMENT, f"{_LOOSENED_COMMENT} parameters", 1)
            rules[name] = any_object._replace(lark=lark)
    if sum(len(rule.lark) for rule in rules.values()) > _MAX_SCHEMA_LARK_CHARACTERS:
        return GrammarTranslation(error=f"make {_TOO_LARGE}")
    return GrammarTranslation(json.dumps(rules))


def _check_tools(lark: str) -> GrammarTranslation:
    """Check a whole answer's grammar. Its content may name tokens, so it can be validated here, but not run."""
    grammar = grammar_from_lark(lark)
    error = LLMatcher.validate_grammar(grammar)
    if error:
        return GrammarTranslation(error=f"make a grammar that is not valid: {tidy_error(error)}")
    return GrammarTranslation(grammar)


def _check_prefix(grammar: str, prefix: str) -> GrammarTranslation:
    """Check that a text which the grammar matches can begin with `prefix`."""
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0)
    if not matcher.consume_tokens(list(prefix.encode())):
        return GrammarTranslation(
            error="is not the start of any JSON that is generated for the schema: let it hold only JSON, with keys in "
            "the schema's order and no blank lines, and move any other words to the user's turn"
        )
    return GrammarTranslation(grammar)
