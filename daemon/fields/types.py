"""The types of request fields, as pydantic annotations.

They accept what clients really send, as long as nothing is lost: "5" or 5.0 for the integer 5, and 1 or "true" for
true. A boolean is never a number.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import GetPydanticSchema, PlainValidator, TypeAdapter
from pydantic_core import CoreSchema, core_schema

from treadle.daemon.fields.json_body import MAX_NUMBER

MAX_INTEGER = 2**31 - 1

_INTEGER_TEXT = re.compile(r"-?[0-9]{1,30}")
_NUMBER_TEXT = re.compile(r"-?[0-9]{0,30}\.?[0-9]{1,30}([eE][-+]?[0-9]{1,3})?")


def integer(low: float | None = None, high: float | None = None) -> GetPydanticSchema:
    """The annotation for a whole number within inclusive bounds."""
    least = -MAX_INTEGER if low is None else int(low)
    most = MAX_INTEGER if high is None else int(high)
    schema = core_schema.int_schema(ge=least, le=most, strict=True)
    return _converted(_to_integer, schema, f"must be a whole number from {least} to {most}")


def number(low: float | None = None, high: float | None = None) -> GetPydanticSchema:
    """The annotation for a number within inclusive bounds."""
    least = -MAX_NUMBER if low is None else low
    most = MAX_NUMBER if high is None else high
    schema = core_schema.float_schema(ge=least, le=most, strict=True, allow_inf_nan=False)
    return _converted(_to_number, schema, f"must be a number from {least:g} to {most:g}")


def flag() -> GetPydanticSchema:
    """The annotation for true or false."""
    return _converted(_to_flag, core_schema.bool_schema(strict=True), "must be true or false")


def strings(most: int, longest: int) -> PlainValidator:
    """The annotation for one string or a list of them, as a tuple without empty strings or repeats."""
    return PlainValidator(lambda value: read_strings(value, most, longest), json_schema_input_type=str | list[str])


def read_strings(value: Any, most: int, longest: int) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("must be a string or a list of strings")
    if len(items) > most or any(len(item) > longest for item in items):
        raise ValueError(f"may hold at most {most} strings of {longest} characters")
    return tuple(dict.fromkeys(filter(None, items)))


def read_token_ids(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise ValueError("must be a list of token ids")
    return tuple(value)


def reader(annotation: Any) -> Callable[[Any], Any]:
    """A function that reads one value of this type, or raises pydantic's `ValidationError`."""
    return TypeAdapter(annotation).validate_python


def _converted(convert: Callable[[Any], Any], schema: CoreSchema, complaint: str) -> GetPydanticSchema:
    """The annotation that converts a value, checks it by `schema`, and has one complaint for every fault."""
    checked = core_schema.custom_error_schema(schema, "bad_value", custom_error_message=complaint)
    return GetPydanticSchema(lambda *_: core_schema.no_info_before_validator_function(convert, checked))


def _to_number(value: Any) -> Any:
    if isinstance(value, str) and _INTEGER_TEXT.fullmatch(value):
        return int(value)
    if isinstance(value, str) and _NUMBER_TEXT.fullmatch(value):
        return float(value)
    return value


def _to_integer(value: Any) -> Any:
    value = _to_number(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _to_flag(value: Any) -> Any:
    if value in (1, "true"):
        return True
    if value in (0, "false"):
        return False
    return value


Flag = Annotated[bool, flag()]
OptionalFlag = Annotated[bool | None, flag()]
TokenIds = Annotated[tuple[int, ...], PlainValidator(read_token_ids, json_schema_input_type=list[int])]

read_flag: Callable[[Any], bool] = reader(Flag)
read_integer: Callable[[Any], int] = reader(Annotated[int, integer()])
read_number: Callable[[Any], float] = reader(Annotated[float, number()])
read_text: Callable[[Any], str] = reader(str)
read_object: Callable[[Any], dict[str, Any]] = reader(dict[str, Any])
