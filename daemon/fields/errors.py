"""The error for a field that cannot be accepted, and its translation from pydantic's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from treadle.workers.protocol.errors import InputError, TreadleError

# For each of pydantic's types of error, the words that follow the field's name.
_COMPLAINTS = {
    "missing": "is required",
    "string_type": "must be a string",
    "string_too_long": "may hold at most {max_length} characters",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "list_type": "must be a list",
    "tuple_type": "must be a list",
    "too_long": "may hold at most {max_length} items",
    "too_short": "must not be empty",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}


class FieldError(InputError, ValueError):
    """A field of a request is at fault. The message is the field's name followed by `complaint`.

    `details` go into the error's body, where `type` replaces the usual one. It is a `ValueError` so that a validator
    can raise it, with a name relative to the object that is being validated.
    """

    def __init__(self, field: str, complaint: str, **details: Any) -> None:
        super().__init__(f"{field} {complaint}")
        self.field = field
        self.complaint = complaint
        self.details = details


class ContextOverflowError(FieldError):
    """A prompt does not fit the context. Its `details` have `n_prompt_tokens` and `n_ctx`."""


class UnsupportedError(TreadleError):
    """The route is for a feature that this model, or Treadle, lacks."""


@contextmanager
def within_field(parent: str) -> Iterator[None]:
    """Put `parent` before the field that an error of this block names. A plain `ValueError` is about `parent`."""
    try:
        yield
    except FieldError as error:
        raise FieldError(f"{parent}.{error.field}", error.complaint, **error.details) from None
    except ValueError as error:
        raise FieldError(parent, str(error)) from None


def field_error(error: ValidationError, *parents: str) -> FieldError:
    """The first fault that pydantic found, with a path such as `messages[2].role`. `parents` lead to what it read."""
    fault = error.errors(include_url=False, include_input=False)[0]
    context = fault.get("ctx", {})
    path = [*parents, *fault["loc"]]
    if isinstance(inner := context.get("error"), FieldError):
        return FieldError(_joined([*path, inner.field]), inner.complaint)

    wording = _COMPLAINTS.get(fault["type"])
    complaint = wording.format(**context) if wording else fault["msg"]
    if isinstance(path[-1], int):  # The fault of a plain item is its list's.
        complaint = f"has an item that {complaint}"
    while isinstance(path[-1], int):
        path.pop()
    return FieldError(_joined(path), complaint)


def _joined(path: list[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
