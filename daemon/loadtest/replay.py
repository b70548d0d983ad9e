"""Replay files: a request's body on each line."""

import json
from math import isfinite
from typing import Any

from treadle.daemon.loadtest.settings import MAX_TOKENS, Json, Recorded
from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import InputError

FORMAT_VERSION = 1
SHOWN_FAULTS, MAX_DEPTH, MAX_DIGITS = 10, 64, 100
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict")
MAX_SECONDS = 1e10  # leaves room for Unix times


def read_replay(path: str) -> tuple[Recorded, ...]:
    """If lines have times, they are in order of time, and the first is at 0."""
    text, found, faults = read_text(path), [], []
    if text.lstrip().startswith("["):
        raise InputError(f"{path} is a JSON array: put one request on each line, as `jq -c '.[]'` does")
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\N{ZERO WIDTH NO-BREAK SPACE}"):  # files that were joined keep their marks
            try:
                found.append(_recorded(number, json_object(line)))
            except ValueError as error:
                faults.append(f"line {number}: {error}")
    times = [each.at_seconds for each in found if each.at_seconds is not None]
    if times:
        faults += [f"line {each.line}: it has no `at`, and others do" for each in found if each.at_seconds is None]
    if faults:
        more = f"; and {len(faults) - SHOWN_FAULTS:,} more" * (len(faults) > SHOWN_FAULTS)
        raise InputError(f"{path}: {'; '.join(faults[:SHOWN_FAULTS])}{more}")
    if not found:
        raise InputError(f"{path} holds no requests")
    if times:
        start, ordered = min(times), sorted(zip(times, found, strict=True), key=lambda pair: pair[0])
        found = [Recorded(each.line, each.body, each.output_tokens, at - start) for at, each in ordered]
    return tuple(found)


def json_object(text: str) -> Json:
    """One that can be sent on as JSON. Raises ValueError."""
    try:
        found = json.loads(text, parse_constant=_finite, parse_float=_finite, parse_int=_whole)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"it is not one whole JSON object ({cause})") from None
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    if not isinstance(found, dict):
        raise ValueError("it must be a JSON object, one to a line")
    level: list[Any] = [found]
    for _ in range(MAX_DEPTH):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return found
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _finite(text: str) -> float:
    if not isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _whole(text: str) -> int:
    if len(text) > MAX_DIGITS:
        raise ValueError(f"a number has more than {MAX_DIGITS} digits")
    return int(text)


def _recorded(number: int, line: Json) -> Recorded:
    if line.pop("version", None) not in (None, FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ValueError(f"this Treadle reads only version {FORMAT_VERSION}")
    at = _number(line.pop("at", None), "`at`", 0, MAX_SECONDS)
    given = line["body"] if isinstance(line.get("body"), dict) else line  # OpenAI's batch files wrap it
    body = {name: value for name, value in given.items() if value is not None and name != "stream_options"}
    if ("messages" in body) == ("prompt" in body):
        raise ValueError("it needs either `messages` or `prompt`")
    match body:
        case {"messages": [_, *_] as said} if all(isinstance(each, dict) and "role" in each for each in said):
            pass
        case {"messages": _}:
            raise ValueError("`messages` must be a list of objects, each with a `role`")
        case {"prompt": prompt} if not (prompt and isinstance(prompt, str | list)):
            raise ValueError("`prompt` must be text or a list of tokens, and not empty")
        case {"prompt": [_, _, *_] as several} if not any(isinstance(each, int) for each in several):
            raise ValueError("`prompt` holds several prompts: give each a line, since one answer is timed")
    if body.get("n", 1) not in (1, "1"):
        raise ValueError("`n` must be 1, since one answer is timed")
    limits = [_number(body.pop(name), f"`{name}`", -2, MAX_TOKENS) for name in LIMIT_FIELDS if name in body]
    if limits and (not limits[0] or limits[0] % 1):
        raise ValueError("the limit on tokens must be a whole number other than 0")
    return Recorded(number, body, int(limits[0]) if limits and limits[0] and limits[0] > 0 else None, at)


def _number(value: Any, name: str, least: float, most: float) -> float | None:
    if value is None:
        return None
    try:
        if not isinstance(value, bool) and least <= (number := float(value)) <= most:
            return number
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"{name} must be a number from {least:,.0f} to {most:,.0f}")
