"""The fields that constrain an answer: a JSON schema, a GBNF grammar or a regular expression."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from treadle.daemon.fields.model import BadValueError, Field, flag, mapping, text
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.workers.constraints.argument_order import any_order_rule
from treadle.workers.constraints.translator import SCHEMA_KINDS, schema_rule
from treadle.workers.protocol.errors import InputError
from treadle.workers.sandbox.parent import Sandbox

MAX_GRAMMAR_CHARACTERS = 256 << 10
REMEMBERED_GRAMMARS = 64

_ASCII_SYMBOL = re.compile(r"[^A-Za-z0-9\x80-\U0010ffff]")


@dataclass(frozen=True, slots=True)
class Source:
    """A constraint as it was given, not yet checked. An empty one is a field that says to have none."""

    kind: str = ""
    text: str = ""

    def __post_init__(self) -> None:
        if len(self.text) > MAX_GRAMMAR_CHARACTERS:
            raise BadValueError(f"may hold at most {MAX_GRAMMAR_CHARACTERS} characters")


def _schema(value: Any) -> Source:
    if value == "":
        return Source()
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadValueError(f"is not valid JSON: {error}") from None
    return Source("json_schema", json.dumps(mapping(value)))


def _grammar(value: Any) -> Source:
    """KoboldCpp's clients also send a schema here."""
    source = text(value).strip()
    return _schema(source) if source.startswith("{") else Source("gbnf", source and value)


def _response_format(value: Any) -> Source:
    match mapping(value):
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": dict(schema)} as wrapper}:
            return _wrapped_schema(schema, wrapper)
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return _wrapped_schema(schema, value)
        case {"type": "json_object"} if value.get("schema") is None and not value.get("json_schema"):
            return _schema({"type": "object"})
    has_schema = bool(value.get("schema") or value.get("json_schema"))
    if value.get("type", "json_schema" if has_schema else "text") != "text":
        raise BadValueError("must have the type text, json_object, or json_schema with an object in json_schema.schema")
    return Source()


def _wrapped_schema(schema: Json, wrapper: Json) -> Source:
    is_strict = wrapper.get("strict") in (True, "true")
    return Source("strict_json_schema", json.dumps(schema)) if is_strict else _schema(schema)


def _regex(value: Any) -> Source:
    return Source("regex", text(value))


def _choice(value: Any) -> Source:
    """One of some strings, as a regular expression."""
    if not isinstance(value, list) or not all(isinstance(choice, str) for choice in value):
        raise BadValueError("must be a list of strings")
    if not value:
        return Source()
    if sum(map(len, value)) + len(value) > MAX_GRAMMAR_CHARACTERS:
        raise BadValueError(f"may hold at most {MAX_GRAMMAR_CHARACTERS} characters")
    escaped = (_ASCII_SYMBOL.sub(lambda symbol: f"\\x{ord(symbol[0]):02x}", choice) for choice in value)
    return Source("regex", f"({'|'.join(escaped)})")


def _json_object(value: Any) -> Source:
    return _schema({"type": "object"}) if flag(value) else Source()


def _structured_outputs(value: Any) -> Source:
    """vLLM's object, which holds one constraint."""
    readers = {"json": _schema, "regex": _regex, "choice": _choice, "grammar": _grammar, "json_object": _json_object}
    given = {key: setting for key, setting in mapping(value).items() if setting is not None and setting is not False}
    given.pop("disable_fallback", None)  # there is one backend
    if others := given.keys() - readers.keys():
        raise BadValueError(f"asks for {min(others)[:64]!r}, which Treadle does not support")
    if len(given) > 1:
        raise BadValueError(f"may hold only one of {', '.join(readers)}")
    return next((readers[key](setting) for key, setting in given.items()), Source())


CONSTRAINT_FIELDS = (
    Field("grammar", _grammar),
    Field("json_schema", _schema),
    Field("regex", _regex),
    Field("response_format", _response_format),
    # vLLM's. They are not aliases, so that two constraints which differ are refused, and neither is lost.
    Field("guided_grammar", _grammar),
    Field("guided_json", _schema),
    Field("guided_regex", _regex),
    Field("guided_choice", _choice),
    Field("structured_outputs", _structured_outputs),
)
RETAIN_STATE = Field("grammar_retain_state", flag, False)  # SillyTavern sets it on every Continue, grammar or none


def given_sources(values: Json) -> dict[str, Source]:
    """As on llama-server, an empty schema allows any JSON, but beside a `grammar` field it is only a blank form."""
    given = {each.name: values[each.name] for each in CONSTRAINT_FIELDS if values.get(each.name) is not None}
    if "grammar" in given and given.get("json_schema") == _schema({}):
        del given["json_schema"]
    return given


def is_constrained(values: Json) -> bool:
    return bool(values.get("tools")) or any(source.text for source in given_sources(values).values())


class Constraints:
    """Checks sources in a process of their own, and remembers the latest, since clients send theirs every time."""

    def __init__(self) -> None:
        self._sandbox = Sandbox("treadle.workers.constraints.translator:translate", "", cpu_seconds=3)
        self._translate = lru_cache(REMEMBERED_GRAMMARS)(self._ask)
        loosener = Sandbox("treadle.workers.constraints.loose_schemas:enforceable", "the tools' schemas", cpu_seconds=3)
        self._loosen = lru_cache(REMEMBERED_GRAMMARS)(loosener.call)

    def grammar(self, values: Json) -> str | None:
        """`EngineRequest.grammar`, or None if the values say nothing of one."""
        given = given_sources(values)
        acting = {source: name for name, source in given.items() if source.text}
        if not acting:
            return "" if given else None
        (source, name), *others = acting.items()
        if others:
            raise FieldError(others[0][1], f"cannot be used together with {name}")
        if values.get(RETAIN_STATE.name):
            raise FieldError(
                RETAIN_STATE.name, "asks for a grammar that outlasts its request, which Treadle does not support"
            )
        grammar, complaint = self._translate(source.kind, source.text)
        if complaint:
            raise FieldError(name, complaint)
        return grammar

    def checked_prefix(self, grammar: str, prefix: str) -> str:
        """`EngineRequest.grammar_prefix` for a message that is continued under a schema's grammar."""
        try:
            self._sandbox.call("prefix", [grammar, prefix])
        except InputError as error:
            raise FieldError("messages", f"end in one to be continued, which {error}") from None
        return prefix

    def with_tools(self, lark: Callable[[tuple[str, ...]], str], tools: dict[str, tuple[Json, bool]]) -> str:
        """`EngineRequest.grammar` for an answer's Lark, which is made from a rule for each tool's arguments.

        `tools` has each one's schema, and whether it is strict.
        """

        def translated(tools: dict[str, tuple[Json, bool]]) -> tuple[str, str]:
            in_order = {name: schema_rule(schema, not strict, strict) for name, (schema, strict) in tools.items()}
            any_order = {name: any_order_rule(*tools[name]) or rule for name, rule in in_order.items()}
            # Taken apart, a schema can fail that works whole, as when nothing matches one optional argument.
            for rules in (any_order, in_order):
                grammar, complaint = self._translate("tools", json.dumps([lark(tuple(rules.values())), rules]))
                if not complaint:
                    break
            return grammar, complaint

        grammar, complaint = translated(tools)
        loose = {name: schema for name, (schema, strict) in tools.items() if not strict}
        if complaint and loose:
            try:
                loose = json.loads(self._loosen(json.dumps(loose)))
            except InputError:
                raise FieldError("tools", complaint) from None
            grammar, complaint = translated(tools | {name: (schema, False) for name, schema in loose.items()})
        if complaint:
            raise FieldError("tools", complaint)
        return grammar

    def _ask(self, kind: str, text: str) -> tuple[str, str]:
        given = json.loads(text) if kind in (*SCHEMA_KINDS, "tools") else text
        try:
            return self._sandbox.call(kind, given), ""
        except InputError as error:
            return "", str(error)
