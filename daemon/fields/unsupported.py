"""Refuses a field for a feature that Treadle lacks. Ignoring one would give an answer that looks right and is not.

Front ends send such fields with every request, so each is accepted at the values that switch it off.
"""

from collections.abc import Callable
from typing import Any

from treadle.daemon.fields.model import BadValueError, Field, Reader, anything

OLD_FUNCTIONS = "the function calling that `tools` replaced"


def lacking(name: str, feature: str, read: Reader = anything, off: Callable[[Any], bool] | None = None) -> Field:
    """By default a feature is off at any empty value: 0, false, "", [] or {}."""

    def refuse(value: Any) -> None:
        value = read(value)
        if not (off(value) if off else not value):
            raise BadValueError(f"asks for {feature}, which Treadle does not support")

    return Field(name, refuse)
