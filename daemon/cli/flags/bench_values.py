"""Parsers for the values of `treadle bench`'s flags: ranges, times, limits and extra fields."""

import re

from treadle.daemon.loadtest.replay import TOKEN_LIMIT_FIELDS, parse_json_object
from treadle.daemon.loadtest.settings import MAX_TOKENS, Json, TokenRange
from treadle.daemon.settings.errors import InvalidSettingError

LIMIT_NAMES = ("first", "token", "gap", "total")
# The load test sets these itself.
RESERVED_FIELDS = ("messages", "prompt", "model", "stream", "stream_options", "n", *TOKEN_LIMIT_FIELDS)
MAX_SECONDS = 30 * 86400
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


def parse_token_range(text: str | None, flag: str) -> TokenRange | None:
    """A number, or a range such as 64-256, 64:256 or 64..256."""
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,9})(?:\s*(?:-|:|\.\.)\s*(\d{1,9}))?", text.strip()):
        min_tokens = int(match[1])
        max_tokens = int(match[2] or match[1])
        if 1 <= min_tokens <= max_tokens <= MAX_TOKENS:
            return min_tokens, max_tokens
    raise InvalidSettingError(f"give a number or a rising range such as 64-256, from 1 to {MAX_TOKENS:,}", flag)


def parse_seconds(text: str, flag: str, *, needs_unit: bool = False) -> float:
    """A time such as 50ms or 5m. A bare number is seconds, unless a unit is needed."""
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", text.strip().lower()):
        unit = match[2]
        if not unit and not needs_unit:
            unit = "s"
        if unit in _UNIT_SECONDS:
            seconds = float(match[1]) * _UNIT_SECONDS[unit]
            if 0 < seconds <= MAX_SECONDS:
                return seconds
    raise InvalidSettingError(f"{text!r} is not a time such as 50ms, 30s or 5m, of up to 30 days", flag)


def parse_limits(text: str) -> dict[str, float]:
    """The value of --objective: each limit's seconds, by its name."""
    limits = {}
    for part in text.split(","):
        name, _, value = part.partition("=")
        name = name.strip()
        if name not in LIMIT_NAMES or name in limits:
            names = ", ".join(LIMIT_NAMES)
            complaint = f"give limits such as first=1s,token=50ms, naming each of {names} at most once"
            raise InvalidSettingError(complaint, "--objective")
        limits[name] = parse_seconds(value.strip(), "--objective", needs_unit=True)
    return limits


def parse_extra_body(text: str | None) -> Json:
    """The value of --extra-body: fields for every request."""
    if text is None:
        return {}
    try:
        body = parse_json_object(text)
    except ValueError as error:
        raise InvalidSettingError(str(error), "--extra-body") from None
    for name in RESERVED_FIELDS:
        if name in body:
            raise InvalidSettingError(f"{name} is set by the harness", "--extra-body")
    return body
