"""Decodes a request's bytes to a JSON object, within limits on its nesting and its numbers."""

import json
import re
import sys
from typing import Any, TypeVar

from treadle.daemon.fields.errors import FieldError
from treadle.workers.protocol.errors import InputError

Json = dict[str, Any]
T = TypeVar("T")

MAX_DEPTH = 64
MAX_STRUCTURES = 1 << 18  # The parser holds the GIL, and millions of lists or keys would stall every stream.
MAX_COMMAS = 1 << 22  # so that a body with room for images holds no more numbers than any other
MAX_NUMBER = 1e30  # well inside float32, so that a few can be added
# These hold schemas and the arguments of calls, which no sampler computes with. They may hold any finite double.
_DOUBLE_FIELDS = frozenset(
    [
        "json_schema",
        "response_format",
        "guided_json",
        "structured_outputs",
        "tools",
        "functions",
        "messages",
        "text",
        "input",
        "format",
        "output_config",
        "output_format",
    ]
)
LONG_LIST_ITEMS = 64  # A longer list, such as a prompt's token ids, is worth checking all at once.

_SURROGATE = re.compile("[\ud800-\udfff]")
# Signs that a body may hold a surrogate: an escape, UTF-8's first byte for one, or the zero bytes of UTF-16 or UTF-32.
_SURROGATE_SIGNS = (b"\\ud", b"\\uD", b"\xed", b"\0")


def decode_body(raw: bytes, max_number: float = MAX_NUMBER) -> Json:
    """The JSON object in `raw`. Its numbers are finite, and its strings hold whole characters."""
    if sum(map(raw.count, b"[{:")) > MAX_STRUCTURES:
        raise InputError(f"the body holds more than {MAX_STRUCTURES} opening brackets and colons")
    if len(raw) > 2 * MAX_COMMAS and raw.count(b",") > MAX_COMMAS:
        raise InputError(f"the body holds more than {MAX_COMMAS} commas")
    try:
        body = json.loads(raw)
    except RecursionError:
        raise InputError(f"the body is nested more than {MAX_DEPTH} deep") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
    except ValueError:
        raise InputError("the body holds a number with too many digits") from None
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    for name, value in body.items():
        limit = sys.float_info.max if name in _DOUBLE_FIELDS else max_number
        if complaint := _find_fault([value], limit, depth=1):
            printable_name = ascii(name[:64])[1:-1]
            raise FieldError(printable_name, complaint)
    may_hold_surrogates = any(sign in raw for sign in _SURROGATE_SIGNS)
    return with_whole_characters(body) if may_hold_surrogates else body


def with_whole_characters(value: T) -> T:
    """JSON data with U+FFFD for each lone surrogate, such as a client leaves when it cuts a string within an emoji."""
    text, count = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
    return json.loads(text) if count else value


def _find_fault(values: list[Any], max_number: float, depth: int) -> str | None:
    """A complaint about the first number or nesting among `values` that is past its limit."""
    if len(values) > LONG_LIST_ITEMS and _are_small_numbers(values):
        return None
    for value in values:
        if isinstance(value, str):  # Most are, and this is the quickest test.
            continue
        if isinstance(value, (int, float)):
            if not abs(value) <= max_number:  # NaN fails every comparison.
                return f"holds a number that is not finite, or is beyond {max_number:g}"
        elif isinstance(value, (list, dict)):
            if depth == MAX_DEPTH:
                return f"is nested more than {MAX_DEPTH} deep"
            children = value if isinstance(value, list) else list(value.values())
            if complaint := _find_fault(children, max_number, depth + 1):
                return complaint
    return None


def _are_small_numbers(values: list[Any]) -> bool:
    """Whether all are numbers, and so small that even the sum of their sizes is within the limit."""
    try:
        return bool(sum(map(abs, values)) < MAX_NUMBER)
    except (TypeError, OverflowError):
        return False


def user_named_in(body: Json) -> object:
    """What a body says of its user, in OpenAI's fields or Anthropic's. It need not be text."""
    metadata = body.get("metadata")
    return body.get("user") or body.get("safety_identifier") or (isinstance(metadata, dict) and metadata.get("user_id"))
