"""The request fields that constrain an answer: a JSON schema, a GBNF grammar or a regular expression."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.triggers import read_triggers
from treadle.daemon.fields.types import Flag, read_flag, read_object, read_text
from treadle.daemon.fields.unsupported import asks_for

MAX_GRAMMAR_CHARACTERS = 256 << 10

_ASCII_SYMBOL = re.compile(r"[^A-Za-z0-9\x80-\U0010ffff]")


@dataclass(frozen=True, slots=True)
class GrammarSource:
    """A schema, grammar or regular expression as it was given, not yet compiled. Without text it allows anything."""

    kind: Literal["json_schema", "strict_json_schema", "gbnf", "regex"] = "gbnf"
    text: str = ""

    def __post_init__(self) -> None:
        if len(self.text) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"may hold at most {MAX_GRAMMAR_CHARACTERS} characters")


@dataclass(frozen=True, slots=True)
class AnswerConstraint:
    """What an answer must match, and the field that said so. With an empty source it lifts the server's default."""

    field: str
    source: GrammarSource
    triggers: tuple[str, ...] = ()  # with any, it is lazy: see `EngineRequest.grammar_triggers`


def read_schema(value: Any) -> GrammarSource:
    if value == "":
        return GrammarSource()
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None
    return GrammarSource("json_schema", json.dumps(read_object(value)))


def _read_grammar(value: Any) -> GrammarSource:
    """GBNF, or a schema, which KoboldCpp's clients send in the same field."""
    stripped = read_text(value).strip()
    if stripped.startswith("{"):
        return read_schema(stripped)
    return GrammarSource("gbnf", value if stripped else "")


def read_response_format(value: Any) -> GrammarSource:
    """OpenAI's `response_format`, and the variants of it that clients send."""
    match read_object(value):
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": dict(schema)} as wrapper}:
            return _wrapped_schema(schema, wrapper)
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return _wrapped_schema(schema, value)
        case {"type": "json_object"} if value.get("schema") is None and not value.get("json_schema"):
            return read_schema({"type": "object"})
    has_schema = bool(value.get("schema") or value.get("json_schema"))
    if value.get("type", "json_schema" if has_schema else "text") != "text":
        raise ValueError(
            "must have the type text, json_object, or json_schema with an object in schema or json_schema.schema"
        )
    return GrammarSource()


def _wrapped_schema(schema: Json, wrapper: Json) -> GrammarSource:
    is_strict = wrapper.get("strict") in (True, "true")
    return GrammarSource("strict_json_schema" if is_strict else "json_schema", json.dumps(schema))


def _read_regex(value: Any) -> GrammarSource:
    return GrammarSource("regex", read_text(value))


def _read_choice(value: Any) -> GrammarSource:
    """One of some strings, as a regular expression."""
    if not isinstance(value, list) or not all(isinstance(choice, str) for choice in value):
        raise ValueError("must be a list of strings")
    if not value:
        return GrammarSource()
    if sum(map(len, value)) + len(value) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"may hold at most {MAX_GRAMMAR_CHARACTERS} characters")
    escaped = (_ASCII_SYMBOL.sub(lambda symbol: f"\\x{ord(symbol[0]):02x}", choice) for choice in value)
    return GrammarSource("regex", f"({'|'.join(escaped)})")


def _read_json_object(value: Any) -> GrammarSource:
    return read_schema({"type": "object"}) if read_flag(value) else GrammarSource()


def _read_structured_outputs(value: Any) -> GrammarSource:
    """vLLM's object, which holds one constraint."""
    readers = {
        "json": read_schema,
        "regex": _read_regex,
        "choice": _read_choice,
        "grammar": _read_grammar,
        "json_object": _read_json_object,
    }
    given = {key: item for key, item in read_object(value).items() if item is not None and item is not False}
    given.pop("disable_fallback", None)  # There is one backend.
    if others := given.keys() - readers.keys():
        raise ValueError(asks_for(repr(min(others)[:64])))
    if len(given) > 1:
        raise ValueError(f"may hold only one of {', '.join(readers)}")
    return next((readers[key](item) for key, item in given.items()), GrammarSource())


class ConstraintFields(RequestFields):
    """Every field that can hold a constraint. They are not aliases, so that two which differ are refused."""

    grammar: Annotated[GrammarSource | None, PlainValidator(_read_grammar)] = None
    json_schema: Annotated[GrammarSource | None, PlainValidator(read_schema)] = None
    regex: Annotated[GrammarSource | None, PlainValidator(_read_regex)] = None
    response_format: Annotated[GrammarSource | None, PlainValidator(read_response_format)] = None
    guided_grammar: Annotated[GrammarSource | None, PlainValidator(_read_grammar)] = None
    guided_json: Annotated[GrammarSource | None, PlainValidator(read_schema)] = None
    guided_regex: Annotated[GrammarSource | None, PlainValidator(_read_regex)] = None
    guided_choice: Annotated[GrammarSource | None, PlainValidator(_read_choice)] = None
    structured_outputs: Annotated[GrammarSource | None, PlainValidator(_read_structured_outputs)] = None
    grammar_lazy: Flag = False
    grammar_triggers: Annotated[tuple[str, ...], PlainValidator(read_triggers)] = ()
    grammar_retain_state: Flag = False  # SillyTavern sets it on every Continue, with a grammar or without.

    def constraint(self, other: AnswerConstraint | None = None) -> AnswerConstraint | None:
        """The one constraint that these fields and any `other` ask for, or None if they say nothing of one."""
        given = {name: source for name, source in self if isinstance(source, GrammarSource)}
        if other:
            given[other.field] = other.source
        # As on llama-server, an empty schema allows any JSON, but beside a `grammar` field it counts as absent.
        if self.grammar is not None and self.json_schema == read_schema({}):
            del given["json_schema"]
        if not given:
            return None
        fields_by_source = {source: name for name, source in given.items() if source.text}
        if not fields_by_source:
            return AnswerConstraint(next(iter(given)), GrammarSource())

        name, *other_names = fields_by_source.values()
        if other_names:
            raise FieldError(other_names[0], f"cannot be used together with {name}")
        if self.grammar_retain_state:
            raise FieldError("grammar_retain_state", asks_for("a grammar that outlasts its request"))
        if self.grammar_lazy and not self.grammar_triggers:
            raise FieldError("grammar_lazy", "needs grammar_triggers")
        return AnswerConstraint(name, given[name], self.grammar_triggers if self.grammar_lazy else ())
