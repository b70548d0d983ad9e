"""A chat's messages, in the one form that templates see."""

from itertools import groupby
from operator import not_
from typing import Any

from treadle.daemon.fields.model import REQUIRED, BadValueError, Field, Table, mapping, text
from treadle.daemon.fields.unsupported import OLD_FUNCTIONS, lacking
from treadle.daemon.http.body import Json, decode_body
from treadle.daemon.http.errors import FieldError
from treadle.workers.protocol.errors import InputError

MAX_MESSAGES = 4096
MAX_CALLS = 128  # in one message
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def objects(value: Any, most: int) -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadValueError("must be a list of objects")
    if len(value) > most:
        raise BadValueError(f"may hold at most {most} items")
    return value


def function_type(value: Any) -> str:
    if text(value) != "function":
        raise BadValueError(f"asks for a tool of type {value[:64]!r}, which Treadle does not support")
    return "function"


def _role(value: Any) -> str:
    if value == "function":
        raise BadValueError(f"asks for {OLD_FUNCTIONS}, which Treadle does not support")
    if text(value) not in ROLES:
        raise BadValueError(f"must be one of {', '.join(ROLES)}")
    return ROLES[value]


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise BadValueError("must be a string or a list of parts")
    texts = []
    for part in value:
        match part:
            case {"type": "text", "text": str(words)} | {"type": "refusal", "refusal": str(words)}:
                texts.append(words)
            case {"type": str(kind)} if kind not in ("text", "refusal"):
                raise BadValueError(f"has a part of type {kind[:64]!r}, which Treadle does not support")
            case _:
                raise BadValueError('must hold parts such as {"type": "text", "text": "Hello"}')
    return "\n".join(texts)


def _arguments(value: Any) -> Json | str:
    """Templates want an object. A call that was cut short holds none, and must not end its chat for good."""
    if not isinstance(value, str):
        return mapping(value)
    try:
        return decode_body(value.encode()) if value.strip() else {}
    except InputError:
        return value


MESSAGE = Table(
    Field("role", _role, REQUIRED),
    Field("content", _content),
    Field("refusal", _content),
    Field("name", text),
    Field("reasoning_content", text, aliases=("reasoning",), is_neutral=not_),
    Field("tool_calls", lambda value: objects(value, MAX_CALLS)),
    Field("tool_call_id", text),
    lacking("function_call", OLD_FUNCTIONS),
    lacking("audio", "images or audio"),
    lacking("images", "images or audio"),  # as Ollama's clients attach them
)
CALL = Table(Field("id", text), Field("type", function_type, "function"), Field("function", mapping, REQUIRED))
CALLED = Table(Field("name", text, REQUIRED), Field("arguments", _arguments, {}))


def messages(value: Any) -> list[Json]:
    if not objects(value, MAX_MESSAGES):
        raise BadValueError("must hold a message")
    found: list[Json] = []
    read = (_message(each, index) for index, each in enumerate(value))
    for are_results, group in groupby(read, lambda message: message["role"] == "tool"):
        run = list(group)
        found += _paired(run, found[-1].get("tool_calls", []) if found else []) if are_results else run
    return found


def _message(given: Json, index: int) -> Json:
    """A key that has nothing to say is left out, since templates ask whether it is there."""
    path = f"messages[{index}]."
    values = MESSAGE.parse(given, path)
    role = values["role"]
    if refusal := values.pop("refusal"):
        values["content"] = f"{values['content']}\n{refusal}" if values["content"] else refusal
    if values["content"] is None and role not in ("assistant", "tool"):  # a function may return nothing
        raise FieldError(f"{path}content", "is required")
    if values["tool_calls"] and role != "assistant":
        raise FieldError(f"{path}tool_calls", "belong in an assistant's message")
    calls = []
    for number, each in enumerate(values["tool_calls"] or ()):
        call = CALL.parse(each, f"{path}tool_calls[{number}].")
        function = CALLED.parse(call["function"], f"{path}tool_calls[{number}].function.")
        calls.append(call | {"id": call["id"] or f"c{index:04}n{number:03}", "function": function})
    values["tool_calls"] = calls
    return {"role": role, "content": values["content"] or ""} | {key: each for key, each in values.items() if each}


def _paired(results: list[Json], calls: list[Json]) -> list[Json]:
    """Results in their calls' order, which is all that most templates show of which is which."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    answered = {result.get("tool_call_id") for result in results}
    unanswered = (id for id in places if id not in answered)
    for result in results:
        result["tool_call_id"] = id = result.get("tool_call_id") or next(unanswered, "")
        if id in places:
            result.setdefault("name", calls[places[id]]["function"]["name"])
    return sorted(results, key=lambda result: places.get(result["tool_call_id"], len(places)))
