"""Fields for features that Treadle lacks. Ignoring one would give an answer that looks right and is not.

Front ends send such fields with every request, so each is accepted at the values that switch it off.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import not_
from typing import Any

from pydantic import ValidationError

from treadle.daemon.fields.errors import FieldError, field_error
from treadle.daemon.fields.json_body import Json

LEGACY_FUNCTIONS = "the function calling that `tools` replaced"


def as_given(value: Any) -> Any:
    return value


@dataclass(frozen=True, slots=True)
class UnsupportedField:
    """A field that is refused unless its value switches its feature off."""

    name: str
    feature: str  # completes "NAME asks for ..."
    read: Callable[[Any], Any] = as_given
    is_off: Callable[[Any], bool] = not_  # by default any empty value: 0, false, "", [] or {}


def refuse_unsupported(body: Json, fields: Iterable[UnsupportedField]) -> None:
    """Raises `FieldError` for the first of `fields` that `body` switches on."""
    for field in fields:
        given = body.get(field.name)
        if given is None:
            continue
        try:
            value = field.read(given)
        except ValidationError as error:
            raise field_error(error, field.name) from None
        if not field.is_off(value):
            raise FieldError(field.name, asks_for(field.feature))


def asks_for(feature: str) -> str:
    """The complaint about a field that asks for a feature which Treadle lacks."""
    return f"asks for {feature}, which Treadle does not support"
