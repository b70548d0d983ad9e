"""What Pydantic and Zod write for ordinary types is served, and what is generated under `strict` validates."""

import datetime
import json
import re
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired
from uuid import UUID

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, create_model
from typing_extensions import TypedDict

from tests.support.schemas import Language, response_grammar, tool_grammar

WALKS = 3
GRAMMARS = (response_grammar, tool_grammar)


class Colour(Enum):
    RED = "red"
    GREEN = "grün"
    BLUE = 'bl"ue'


class Level(IntEnum):
    LOW = 1
    HIGH = 10


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool


class Leaf(BaseModel):
    kind: Literal["leaf"]


class Pair(BaseModel):
    kind: Literal["pair"]
    left: "Annotated[Leaf | Pair, Field(discriminator='kind')]"


class Tree(BaseModel):
    name: str
    parent: "Tree | None" = Field(None, description="A reference with a sibling")


class Contact(BaseModel):
    name: str | None = None
    city: str | None = None


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    first_name: str = Field(alias="first/name")


class Extensible(BaseModel):
    model_config = ConfigDict(extra="allow")
    count: int


class Empty(BaseModel):
    pass


class Point(NamedTuple):
    x: int
    y: float = 0


class Film(TypedDict):
    title: str
    year: NotRequired[int]


@dataclass
class Span:
    start: datetime.date
    days: int = 1


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


PYDANTIC_TYPES = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "None": None,
    "Any": Any,
    "bytes": bytes,
    "StrictInt": pydantic.StrictInt,
    "PositiveInt": pydantic.PositiveInt,
    "NegativeInt": pydantic.NegativeInt,
    "NonNegativeInt": pydantic.NonNegativeInt,
    "PositiveFloat": pydantic.PositiveFloat,
    "NegativeFloat": pydantic.NegativeFloat,
    "NonPositiveFloat": pydantic.NonPositiveFloat,
    "FiniteFloat": pydantic.FiniteFloat,
    "int64": bounded(int, ge=-(2**63), le=2**63 - 1),
    "uint64": bounded(int, ge=0, lt=2**64),
    "above 64 bits": bounded(int, gt=2**70),
    "float32": bounded(float, ge=-3.4e38, le=3.4e38),
    "probability": bounded(float, gt=0, lt=1),
    "latitude": bounded(float, ge=-90, le=90),
    "multiple of 7": bounded(int, multiple_of=7),
    "multiple of a quarter": bounded(float, multiple_of=0.25, gt=0, le=100),
    "short str": bounded(str, min_length=2, max_length=5),
    "pattern": bounded(str, pattern=r"^[A-Z]{2}-\d{3}$"),
    "pattern anywhere": bounded(str, pattern=r"@\w"),
    "pattern with a flag": bounded(str, pattern=r"(?i)^(?P<answer>yes|no)$"),
    "pattern of letters": bounded(str, pattern=r"^\p{Lu}\p{L}+$", max_length=9),
    "pattern with a look-ahead": bounded(str, pattern=re.compile(r"^(?!a)(?=.*1)[ab1]{2,6}$")),
    "StringConstraints": Annotated[str, StringConstraints(to_lower=True, max_length=3)],
    "SecretStr": pydantic.SecretStr,
    "Path": Path,
    "UUID": UUID,
    "UUID1": pydantic.UUID1,
    "UUID4": pydantic.UUID4,
    "UUID5": pydantic.UUID5,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "AwareDatetime": pydantic.AwareDatetime,
    "timedelta": datetime.timedelta,
    "AnyUrl": pydantic.AnyUrl,
    "IPv4Address": IPv4Address,
    "IPv6Address": IPv6Address,
    "IPvAnyAddress": pydantic.IPvAnyAddress,
    "Enum": Colour,
    "IntEnum": Level,
    "Literal": Literal["only"],
    "mixed Literal": Literal["a", 1, True, None],
    "Optional": int | None,
    "Union": int | str | list[bool],
    "union of models": Cat | Dog,
    "discriminated union": bounded(Cat | Dog, discriminator="kind"),
    "recursive discriminated union": Pair,
    "list": list[int],
    "bare list": list,
    "list of a length": bounded(list[bool], min_length=2, max_length=4),
    "list of lists": list[list[float]],
    "list of models": list[Dog],
    "deque": deque[int],
    "tuple": tuple[int, str, bool],
    "variadic tuple": tuple[int, ...],
    "empty tuple": tuple[()],
    "NamedTuple": Point,
    "set of an Enum": set[Colour],
    "frozenset of Literals": bounded(frozenset[Literal[1, 2, 3]], min_length=2),
    "dict": dict[str, int],
    "bare dict": dict,
    "dict by Enum": dict[Colour, int],
    "dict by Literal": dict[Literal["a", "b"], bool],
    "dict by UUID": dict[UUID, bool],
    "dict by date": dict[datetime.date, bool],
    "dict by pattern": dict[bounded(str, pattern="^[a-z]{2}$"), bool],
    "dict by short str": dict[bounded(str, max_length=2), bool],
    "dict of a size": bounded(dict[str, bool], min_length=1, max_length=2),
    "OrderedDict": OrderedDict[str, bool],
    "Counter": Counter[str],
    "JsonValue": pydantic.JsonValue,
    "recursive model": Tree,
    "optional fields": Contact,
    "closed model with an alias": Closed,
    "open model": Extensible,
    "empty model": Empty,
    "RootModel": pydantic.RootModel[list[int]],
    "TypedDict": Film,
    "dataclass": Span,
}
# Pydantic checks more of these than their schemas say, or than a format that is enforced does.
UNDERSTATED_PYDANTIC_TYPES = {
    "Decimal": Decimal,
    "Fraction": Fraction,
    "HttpUrl": pydantic.HttpUrl,
    "IPv4Network": IPv4Network,
    "Base64Str": pydantic.Base64Str,
    "Json": pydantic.Json[list[int]],
    "Pattern": re.Pattern,
    "ByteSize": pydantic.ByteSize,
    "FutureDate": pydantic.FutureDate,
    "dict by int": dict[int, bool],
}
ZOD_SCHEMAS = json.loads((Path(__file__).parent / "zod" / "schemas.json").read_text())
ZOD_BACK_REFERENCE = ZOD_SCHEMAS.pop("doubledLetter")
ZOD_EMOJI = ZOD_SCHEMAS.pop("emoji")  # The jsonschema library cannot read its Unicode properties.


def model_of(annotation):
    return create_model("Answer", value=(annotation, ...))


def generated(schema, strict=True):
    return [text for grammar in GRAMMARS for text in Language(grammar(schema, strict)).walks(WALKS)]


@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantic_accepts_what_is_generated_for_its_type(name):
    model = model_of(PYDANTIC_TYPES[name])
    for text in generated(model.model_json_schema()):
        model.model_validate_json(text)


@pytest.mark.parametrize("name", UNDERSTATED_PYDANTIC_TYPES)
def test_a_type_that_pydantic_understates_is_served_as_its_schema_says(name):
    schema = model_of(UNDERSTATED_PYDANTIC_TYPES[name]).model_json_schema()
    for text in generated(schema):
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))


@pytest.mark.parametrize("name", ZOD_SCHEMAS)
def test_what_is_generated_for_a_zod_type_keeps_to_its_schema(name):
    formats = jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid"])
    validator = jsonschema.Draft202012Validator(ZOD_SCHEMAS[name], format_checker=formats)
    for text in generated(ZOD_SCHEMAS[name]):
        validator.validate(json.loads(text))


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_zods_emoji_are_told_from_other_text(grammar):
    language = Language(grammar(ZOD_EMOJI))
    assert [text for text in ("😀", "👍🏽🎉", "a", "😀a", "1", "") if f'{{"value": "{text}"}}' in language] == [
        "😀",
        "👍🏽🎉",
    ]


@pytest.mark.parametrize(
    ("schema", "keyword", "kind"),
    [
        (model_of(set[int]).model_json_schema(), "uniqueItems", list),
        (model_of(frozenset[str]).model_json_schema(), "uniqueItems", list),
        (model_of(bounded(str, pattern=re.compile("(?<!a)b"))).model_json_schema(), "pattern", str),
        (ZOD_BACK_REFERENCE, "pattern", str),
    ],
)
def test_what_cannot_be_enforced_is_loosened_or_under_strict_refused_by_its_path(schema, keyword, kind):
    assert all(isinstance(json.loads(text)["value"], kind) for text in generated(schema, strict=False))
    for grammar in GRAMMARS:
        _, complaint = grammar(schema, strict=True)
        assert re.search(f"at #/properties/value/{keyword}, since .*, or drop strict", complaint)


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_of_optional_fields_gets_only_its_own_keys(strict):
    keys = {key for text in generated(Contact.model_json_schema(), strict) for key in json.loads(text)}
    assert keys == {"name", "city"}
