"""llama-server's `lora` field: a list of adapters' ids, each with a scale."""

from typing import Annotated, Any

from pydantic import PlainValidator, ValidationError

from treadle.daemon.fields.types import integer, number, reader
from treadle.workers.protocol.adapters import MAX_ADAPTER_SCALE, MAX_REGISTERED_ADAPTERS

_read_id = reader(Annotated[int, integer(0)])
_read_scale = reader(Annotated[float, number(-MAX_ADAPTER_SCALE, MAX_ADAPTER_SCALE)])


def _read_scales(value: Any) -> dict[int, float]:
    if not isinstance(value, list) or len(value) > MAX_REGISTERED_ADAPTERS:
        raise ValueError(f"must be a list of at most {MAX_REGISTERED_ADAPTERS} objects, each with an id and a scale")
    try:
        scales = {_read_id(entry["id"]): _read_scale(entry["scale"]) for entry in value}
    except (ValidationError, KeyError, TypeError):
        raise ValueError(
            f"must list objects with a whole id, and a scale from -{MAX_ADAPTER_SCALE} to {MAX_ADAPTER_SCALE}"
        ) from None
    if len(scales) < len(value):
        raise ValueError("has an id twice")
    return scales


ScalesById = Annotated[dict[int, float], PlainValidator(_read_scales)]
