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

_TEXT_FIELDS = ("negative_prompt", "regex")  # whose words are never read as JSON


class _LengthFields(RequestFields):
    max_tokens: Annotated[int | None, integer(-1), spelt("max_tokens", "n_predict")] = None


def from_flags(defaults: RequestDefaults) -> Json:
    """The request fields that say what the sampling flags say."""
    sampling, constraint = defaults.sampling, defaults.constraint
    fields = dict(sampling.params)
    if sampling.logit_bias:
        fields["logit_bias"] = [bias_as_json(target, bias) for target, bias in sampling.logit_bias]
    if sampling.negative_prompt is not None:
        fields["negative_prompt"] = sampling.negative_prompt
    if constraint:
        fields[constraint.field] = constraint.source.text
    return fields


def change(fields: Json, spelling: str, words: str) -> None:
    """Carry out `/set`. The words are JSON, or else a string. With none, the daemon's default holds again."""
    model, name = _find_field(spelling.lstrip("-").replace("-", "_"))
    if not words:
        fields.pop(name, None)
        return
    value = words if name in _TEXT_FIELDS else _json_or_text(words)
    parsed = getattr(model.parse({name: value}), name)
    fields[name] = parsed if type(parsed) in (int, float) else value


def _find_field(spelling: str) -> tuple[type[RequestFields], str]:
    """The class that reads a field, and the field's own name."""
    for model in (SamplingFields, ConstraintFields, _LengthFields):
        for name in model.model_fields:
            if spelling in model.spellings_of(name):
                return model, name
    raise InputError(f"there is no setting called {spelling}")


def _json_or_text(words: str) -> Any:
    try:
        return json.loads(words, parse_constant=str)
    except (ValueError, RecursionError):
        return words
