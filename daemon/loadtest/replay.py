"""Reads replay files: JSON Lines with a request's body on each line, or one JSON array of them."""

import json
from dataclasses import replace
from math import isfinite
from typing import Any

from treadle.daemon.loadtest.settings import MAX_TOKENS, Json, RecordedRequest
from treadle.daemon.system.syntax_errors import json_syntax_hint
from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import InputError

FORMAT_VERSION = 1
TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict")
MAX_SHOWN_ERRORS = 10
MAX_DEPTH = 64
MAX_DIGITS = 100
MAX_SECONDS = 1e10  # leaves room for Unix times
BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"


def read_replay(path: str) -> tuple[RecordedRequest, ...]:
    """The requests of a replay file. If they have times, they are in order of time, and the first is at 0."""
    text = read_text(path)
    is_array = text.lstrip().startswith("[")
    unit = "item" if is_array else "line"
    entries = _array_items(text, path) if is_array else _lines(text)
    requests = []
    errors = []
    for number, entry in entries.items():
        try:
            requests.append(_parse_request(number, parse_json_object(entry)))
        except ValueError as error:
            errors.append(f"{unit} {number}: {error}")

    times = [request.at_seconds for request in requests if request.at_seconds is not None]
    if times:
        untimed = [request for request in requests if request.at_seconds is None]
        errors += [f"{unit} {request.line}: it has no `at`, and others do" for request in untimed]
    if errors:
        raise InputError(f"{path}: {_list_errors(errors)}")
    if not requests:
        raise InputError(f"{path} holds no requests")
    if not times:
        return tuple(requests)
    start = min(times)
    in_order = sorted(zip(times, requests, strict=True), key=lambda pair: pair[0])
    return tuple(replace(request, at_seconds=seconds - start) for seconds, request in in_order)


def parse_json_object(text: str) -> Json:
    """Parses a JSON object that can be sent on as JSON: finite numbers, and a modest depth. Raises ValueError."""
    try:
        parsed = json.loads(text, parse_constant=_parse_float, parse_float=_parse_float, parse_int=_parse_int)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one whole JSON object {_describe_syntax_error(error)}") from None
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    if not isinstance(parsed, dict):
        raise ValueError("it must be a JSON object, one to a line or to an item")
    if _is_too_deep(parsed):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return parsed


def _lines(text: str) -> dict[int, str]:
    """The text of each line that is not empty, by its number."""
    lines = (line.strip().lstrip(BYTE_ORDER_MARK) for line in text.split("\n"))  # concatenated files keep their BOMs
    return {number: line for number, line in enumerate(lines, 1) if line}


def _array_items(text: str, path: str) -> dict[int, str]:
    """The text of each item of a file that is one JSON array, by its number from 1."""
    try:
        return {number: json.dumps(item) for number, item in enumerate(json.loads(text, parse_int=_parse_int), 1)}
    except json.JSONDecodeError as error:
        cause = _describe_syntax_error(error)
        raise InputError(f"{path}: line {error.lineno}: it is not one whole JSON array {cause}") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    return f"({error.msg.removesuffix(' at')} at column {error.colno}){json_syntax_hint(error)}"


def _is_too_deep(parsed: Json) -> bool:
    containers: list[Any] = [parsed]  # the objects and arrays at one depth
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for container in containers:
            children += container.values() if isinstance(container, dict) else container
        containers = [child for child in children if isinstance(child, dict | list)]
        if not containers:
            return False
    return True


def _parse_float(text: str) -> float:
    number = float(text)
    if not isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _parse_int(text: str) -> int:
    if len(text) > MAX_DIGITS:
        raise ValueError(f"a number has more than {MAX_DIGITS} digits")
    return int(text)


def _list_errors(errors: list[str]) -> str:
    shown = "; ".join(errors[:MAX_SHOWN_ERRORS])
    hidden = len(errors) - MAX_SHOWN_ERRORS
    return f"{shown}; and {hidden:,} more" if hidden > 0 else shown


def _parse_request(line_number: int, line: Json) -> RecordedRequest:
    """Checks one line, and separates the request's body from its time and its limit on tokens. Raises ValueError."""
    if line.pop("version", None) not in (None, FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ValueError(f"this Treadle reads only version {FORMAT_VERSION}")
    given_time = line.pop("at", None)
    at_seconds = None if given_time is None else _number_in_range(given_time, "at", 0, MAX_SECONDS)
    fields = line["body"] if isinstance(line.get("body"), dict) else line  # OpenAI's batch files wrap the body
    body = {name: value for name, value in fields.items() if value is not None and name != "stream_options"}
    _check_prompt(body)
    if body.get("n", 1) not in (1, "1"):
        raise ValueError("`n` must be 1, since one answer is timed")
    output_tokens = _pop_output_tokens(body)
    return RecordedRequest(line_number, body, output_tokens, at_seconds)


def _check_prompt(body: Json) -> None:
    if ("messages" in body) == ("prompt" in body):
        raise ValueError("it needs either `messages` or `prompt`")
    if "messages" in body:
        if not _is_message_list(body["messages"]):
            raise ValueError("`messages` must be a list of objects, each with a `role`")
        return
    prompt = body["prompt"]
    if not prompt or not isinstance(prompt, str | list):
        raise ValueError("`prompt` must be text or a list of tokens, and not empty")
    if isinstance(prompt, list) and len(prompt) > 1 and not any(isinstance(item, int) for item in prompt):
        raise ValueError("`prompt` holds several prompts: give each a line, since one answer is timed")


def _is_message_list(messages: Any) -> bool:
    if not messages or not isinstance(messages, list):
        return False
    return all(isinstance(message, dict) and "role" in message for message in messages)


def _pop_output_tokens(body: Json) -> int | None:
    """Removes every limit on tokens from `body`, and returns the first. As in llama.cpp, a negative is no limit."""
    limits = [_number_in_range(body.pop(name), name, -2, MAX_TOKENS) for name in TOKEN_LIMIT_FIELDS if name in body]
    if not limits:
        return None
    limit = limits[0]
    if limit == 0 or not limit.is_integer():
        raise ValueError("the limit on tokens must be a whole number other than 0")
    return int(limit) if limit > 0 else None


def _number_in_range(value: Any, field_name: str, minimum: float, maximum: float) -> float:
    """A field's number, which may be written as a string. Raises ValueError."""
    try:
        number = float(value)
    except (ValueError, TypeError, OverflowError):
        number = None
    if number is None or isinstance(value, bool) or not minimum <= number <= maximum:
        raise ValueError(f"`{field_name}` must be a number from {minimum:,.0f} to {maximum:,.0f}")
    return number
