"""The fields that go with every request, from flags and from `/set`."""

import json
import math
from typing import Any

from treadle.daemon.fields.constraints import CONSTRAINT_FIELDS, Source
from treadle.daemon.fields.model import Field, Table, integer
from treadle.daemon.fields.sampling import SAMPLING_FIELDS
from treadle.daemon.terminal.client import Json
from treadle.workers.protocol.errors import InputError

FIELDS = (*SAMPLING_FIELDS, *CONSTRAINT_FIELDS, Field("max_tokens", integer(-1), None, ("n_predict",)))


def from_flags(parsed: Json) -> Json:
    """Values that the parser has read, as a request would give them."""
    fields: Json = {name: value.text if isinstance(value, Source) else value for name, value in parsed.items()}
    if biases := fields.get("logit_bias"):
        fields["logit_bias"] = [[target, False if bias == -math.inf else bias] for target, bias in biases]
    return fields


def change(fields: Json, name: str, words: str) -> None:
    """The words are JSON, or else a string. With none, the field goes back to the daemon's default."""
    name = name.lstrip("-").replace("-", "_")
    field = next((each for each in FIELDS if name in (each.name, *each.aliases)), None)
    if field is None:
        raise InputError(f"there is no setting called {name}")
    if not words:
        fields.pop(field.name, None)
        return
    value = words if field.name in ("negative_prompt", "regex") else _value(words)
    parsed = Table(field).parse({field.name: value})[field.name]
    fields[field.name] = parsed if type(parsed) in (int, float) else value


def _value(words: str) -> Any:
    try:
        return json.loads(words, parse_constant=str)
    except (ValueError, RecursionError):
        return words
