"""The fields that go with every request of a terminal chat, from its flags and from `/set`."""

import json
from typing import Annotated, Any

from treadle.daemon.fields.constraints import ConstraintFields
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.logit_bias import bias_as_json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.fields.sampling import SamplingFields
from treadle.daemon.fields.types import integer
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.workers.protocol.errors import InputError

_TEXT_FIELDS = ("negative_prompt", "regex")  # whose values are never read as JSON


class _LengthFields(RequestFields):
    """The one field that `/set` knows beside those for sampling and constraints."""

    max_tokens: Annotated[int | None, integer(-1), spelt("max_tokens", "n_predict")] = None


def request_fields(defaults: RequestDefaults) -> Json:
    """The request fields that are equivalent to the sampling and constraint flags."""
    sampling = defaults.sampling
    constraint = defaults.constraint
    fields = dict(sampling.params)
    if sampling.logit_bias:
        fields["logit_bias"] = [bias_as_json(target, bias) for target, bias in sampling.logit_bias]
    if sampling.negative_prompt is not None:
        fields["negative_prompt"] = sampling.negative_prompt
    if constraint:
        fields[constraint.field] = constraint.source.text
    return fields


def set_field(fields: Json, spelling: str, text: str) -> None:
    """Set a field, for `/set`. The text is JSON, or else a string. Empty text restores the daemon's default."""
    model, name = _find_field(spelling.lstrip("-").replace("-", "_"))
    if not text:
        fields.pop(name, None)
        return
    value = text if name in _TEXT_FIELDS else _json_or_text(text)
    parsed = getattr(model.parse({name: value}), name)
    # A number is stored as parsed. Any other value is stored as given, since its parsed type may not fit in JSON.
    fields[name] = parsed if type(parsed) in (int, float) else value


def _find_field(spelling: str) -> tuple[type[RequestFields], str]:
    """The class that reads a field, and the field's own name."""
    for model in (SamplingFields, ConstraintFields, _LengthFields):
        for name in model.model_fields:
            if spelling in model.spellings_of(name):
                return model, name
    raise InputError(f"there is no setting called {spelling}")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
