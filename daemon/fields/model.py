"""The base class of every set of request fields.

It adds three rules to pydantic's: null means absent, a field may arrive under several spellings at once, and a field
for a feature that Treadle lacks is refused by name.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from treadle.daemon.fields.errors import field_error
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.types import reader
from treadle.daemon.fields.unsupported import UnsupportedField, refuse_unsupported


def spelt(*spellings: str) -> Any:
    """The annotation for a field with several spellings. Of those that arrive together, the first one wins.

    A spelling whose value is the default, or is `Neutral`, asks for nothing, and yields to a later one.
    """
    return Field(validation_alias=AliasChoices(*spellings))


@dataclass(frozen=True, slots=True)
class Neutral:
    """The annotation that says which values of a field switch it off."""

    matches: Callable[[Any], bool]


class Merged:
    """The annotation for a list that holds the items of all its spellings."""


class FieldNames(frozenset[str]):
    """Every name that a route reads or refuses in a body. /openapi.json describes the classes that read them."""

    groups: tuple[type["RequestFields"], ...]

    @classmethod
    def of(cls, groups: Iterable[type["RequestFields"]], other_names: Iterable[str] = ()) -> Self:
        groups = tuple(groups)
        names = cls((*other_names, *(name for group in groups for name in _all_spellings(group))))
        names.groups = groups
        return names


class RequestFields(BaseModel):
    """Some of a JSON object's fields, typed. Other fields of the object are passed over."""

    model_config = ConfigDict(frozen=True)

    unsupported: ClassVar[tuple[UnsupportedField, ...]] = ()

    @classmethod
    def parse(cls, body: Json) -> Self:
        """Raises `FieldError` for the first field at fault."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise field_error(error) from None

    @classmethod
    @cache
    def spellings(cls) -> FieldNames:
        """Every name that this class reads or refuses."""
        return FieldNames.of([cls])

    @classmethod
    def spellings_of(cls, name: str) -> tuple[str, ...]:
        aliases = cls.model_fields[name].validation_alias
        return tuple(map(str, aliases.choices)) if isinstance(aliases, AliasChoices) else (name,)

    @model_validator(mode="wrap")
    @classmethod
    def _apply_rules(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(body, dict):
            return validate(body)  # which refuses it
        given = {name: value for name, value in body.items() if value is not None}
        for name, spellings in _fields_with_aliases(cls):
            present = [spelling for spelling in spellings if spelling in given]
            if len(present) > 1:
                values = {spelling: given.pop(spelling) for spelling in present}
                given |= _one_spelling(cls, name, values)
        fields = validate(given)
        refuse_unsupported(given, cls.unsupported)
        return fields


def _one_spelling(model: type[RequestFields], name: str, values: Json) -> Json:
    """Of the spellings of one field that arrived together, the one to read, with its value."""
    field = model.model_fields[name]
    is_merged = Merged in field.metadata
    neutral = next((note for note in field.metadata if isinstance(note, Neutral)), None)
    items: list[Any] = []
    for spelling, value in values.items():
        try:
            parsed = _field_reader(model, name)(value)
        except ValidationError:
            return {spelling: value}  # so that the fault is reported under this spelling
        if is_merged:
            items += parsed
        elif parsed != field.default and not (neutral and neutral.matches(parsed)):
            return {spelling: value}
    first = next(iter(values))
    return {first: list(dict.fromkeys(items)) if is_merged else values[first]}


def _all_spellings(model: type[RequestFields]) -> frozenset[str]:
    read = (spelling for name in model.model_fields for spelling in model.spellings_of(name))
    return frozenset((*read, *(field.name for field in model.unsupported)))


@cache
def _fields_with_aliases(model: type[RequestFields]) -> list[tuple[str, tuple[str, ...]]]:
    return [(name, model.spellings_of(name)) for name, field in model.model_fields.items() if field.validation_alias]


@cache
def _field_reader(model: type[RequestFields], name: str) -> Callable[[Any], Any]:
    return reader(model.model_fields[name].rebuild_annotation())
