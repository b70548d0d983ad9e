"""A value as a source gave it, and its conversion to the setting's type. Every source's values are converted alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from treadle.daemon.settings.declaration import Setting
from treadle.daemon.settings.errors import InvalidSettingError

# Whether a switch is on, or else the texts of a setting's values.
RawValue = bool | tuple[str, ...]
# A value that leaves the setting at its default, and still hides what lower sources say.
USE_DEFAULT: RawValue = ()


@dataclass(frozen=True, slots=True)
class GivenValue:
    """What one source says of one setting."""

    setting: Setting
    value: RawValue
    source: str | None = None  # for messages: a variable, or a key and its file. None is the command line.


def combine(setting: Setting, earlier: RawValue, later: RawValue) -> RawValue:
    """The value of a setting that one source gives twice: a list grows, and anything else is replaced."""
    if setting.is_repeated and isinstance(earlier, tuple) and isinstance(later, tuple):
        return earlier + later
    return later


def typed_values(given_values: Sequence[GivenValue]) -> dict[Setting, Any]:
    """Each setting's value in its declared type. Raises `InvalidSettingError` for the first invalid value."""
    combined: dict[Setting, GivenValue] = {}
    # Faults in variables and the file are reported before those on the command line.
    for given in sorted(given_values, key=lambda given: given.source is None):
        if given.value == USE_DEFAULT:
            continue
        earlier = combined.get(given.setting)
        value = combine(given.setting, earlier.value, given.value) if earlier else given.value
        combined[given.setting] = GivenValue(given.setting, value, given.source)
    return {setting: _convert(given) for setting, given in combined.items()}


def _convert(given: GivenValue) -> Any:
    setting = given.setting
    if isinstance(given.value, bool):
        return given.value
    if setting.is_repeated:
        return list(given.value)
    if setting.value_type is str:
        return given.value[0]
    return _convert_numbers(given, given.value if setting.value_count > 1 else given.value[0])


def _convert_numbers(given: GivenValue, texts: str | tuple[str, ...]) -> Any:
    """Read numbers with pydantic, as Typer does for the other commands. NaN is in no range."""
    from pydantic import Field, TypeAdapter, ValidationError

    setting = given.setting
    annotation: Any = Annotated[setting.value_type, Field(ge=setting.info.min, le=setting.info.max)]
    try:
        return TypeAdapter(annotation).validate_python(texts)
    except ValidationError as error:
        culprit = given.source or " / ".join(f"'{flag}'" for flag in setting.flags)
        raise InvalidSettingError(error.errors()[0]["msg"], culprit) from None
