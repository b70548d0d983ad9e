"""The fields that constrain an answer: a JSON schema, a GBNF grammar or a regular expression."""

import json
from typing import Any

from treadle.daemon.api.body import Json
from treadle.daemon.api.errors import FieldError
from treadle.daemon.api.fields import BadValueError, Field, mapping, text
from treadle.workers.errors import InputError
from treadle.workers.sampling.grammars import check_grammar

MAX_GRAMMAR_CHARACTERS = 256 << 10
_EMPTY_SCHEMA = "{}"


def _checked(kind: Any, source: Any) -> str:
    if len(source if isinstance(source, str) else json.dumps(source)) > MAX_GRAMMAR_CHARACTERS:
        raise BadValueError(f"may hold at most {MAX_GRAMMAR_CHARACTERS} characters")
    try:
        return check_grammar(kind, source)
    except InputError as error:
        raise BadValueError(f"is not valid: {error}") from None


def _schema(value: Any) -> str:
    if value == "":
        return ""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadValueError(f"is not valid JSON: {error}") from None
    return _checked("json_schema", mapping(value))


def _bare_schema(value: Any) -> str:
    return _EMPTY_SCHEMA if value == {} else _schema(value)


def _grammar(value: Any) -> str:
    """KoboldCpp's clients also send a schema here."""
    source = text(value).strip()
    return _schema(source) if source.startswith("{") else source and _checked("gbnf", value)


def _regex(value: Any) -> str:
    return text(value) and _checked("regex", value)


def _response_format(value: Any) -> str:
    match mapping(value):
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return _schema(schema)
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return _schema(schema)
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": {}}:
            return _schema({"type": "object"})
    if value.get("type", "text") != "text":
        raise BadValueError("must have the type text, json_object, or json_schema with a json_schema object")
    return ""


CONSTRAINT_FIELDS = (
    Field("grammar", _grammar),
    Field("json_schema", _bare_schema),
    Field("regex", _regex),
    Field("response_format", _response_format),
)


def chosen_grammar(values: Json) -> str:
    """As on llama-server, an empty schema allows any JSON, but beside a `grammar` field it is only a blank form."""
    if values.get("json_schema") == _EMPTY_SCHEMA:
        values = values | {"json_schema": "" if values.get("grammar") is not None else _schema({})}
    given = [each.name for each in CONSTRAINT_FIELDS if values.get(each.name)]
    if len({values[name] for name in given}) > 1:
        raise FieldError(given[1], f"cannot be used together with {given[0]}")
    return values[given[0]] if given else ""
