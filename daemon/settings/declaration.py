"""How a setting is declared: as a field of a dataclass, called a flag group, that is annotated with a `FlagInfo`.

    @dataclass(frozen=True)
    class ListenFlags:
        port: Annotated[int, FlagInfo(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080

That one line gives --port and its help, TREADLE_PORT, LLAMA_ARG_PORT and the config file's `port`. A field of a group
may also be another group, or a `FlagTable`.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Self, TypeVar, get_args, get_origin

FlagGroup = TypeVar("FlagGroup")


@dataclass(frozen=True, slots=True)
class FlagInfo:
    """What a declaration says of a setting beside its type and default."""

    # With spaces between: "-c --ctx-size". A switch may have a negation after a slash: "--ui/--no-ui".
    # If left out, the flag is named after its field, and a switch gets a --no- form.
    spellings: str = ""
    _: KW_ONLY
    help: str
    metavar: str | None = None
    panel: str | None = None  # its heading in --help
    show_default: bool | str = True  # a string is shown in place of the default
    min: float | None = None  # Both bounds are inclusive.
    max: float | None = None
    # Whether an empty variable is checked as a value. It usually means "not set", which could leave the server open.
    fails_closed: bool = False
    is_secret: bool = False
    # Among several models, whether a value at the top level is every model's. If not, it is only for that of -m or -hf.
    is_inherited: bool = True
    takes_many_words: bool = False  # On a command line, every word up to the next flag is one of its values.
    # For a value that holds paths among other things: makes the relative ones start from a config file's folder.
    paths_from: Callable[[Path, str], str] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Setting:
    """One declared setting. There is one object for each declaration, so they are compared by identity."""

    value_type: Any  # without `| None`: bool, int, float, str, a list of strings, or a tuple
    default: Any
    info: FlagInfo
    flags: tuple[str, ...]
    negated_flags: tuple[str, ...]

    @classmethod
    def declare(cls, name: str, annotation: Any, default: Any) -> Self:
        """The setting of a field or parameter whose annotation is `Annotated[type, FlagInfo(...)]`."""
        value_type, info = get_args(annotation)
        if isinstance(value_type, UnionType):
            value_type = get_args(value_type)[0]
        flag = flag_for(name)
        usual_spelling = f"{flag}/{negated(flag)}" if value_type is bool else flag
        pairs = [spelling.partition("/") for spelling in (info.spellings or usual_spelling).split()]
        flags = tuple(on for on, _, _ in pairs)
        negated_flags = tuple(off for _, _, off in pairs if off)
        return cls(value_type, default, info, flags, negated_flags)

    @property
    def long_flags(self) -> list[str]:
        """The spellings that start with two dashes. Each also names a variable and a key of the config file."""
        return [flag for flag in self.flags if flag.startswith("--")]

    @property
    def name(self) -> str:
        """The flag by which messages call it."""
        return self.long_flags[0]

    @property
    def is_switch(self) -> bool:
        return self.value_type is bool

    @property
    def is_repeated(self) -> bool:
        """Whether each use of the flag adds to a list."""
        return get_origin(self.value_type) is list

    @property
    def value_count(self) -> int:
        """How many words follow the flag on a command line."""
        if self.is_switch:
            return 0
        if get_origin(self.value_type) is tuple:
            return len(get_args(self.value_type))
        return 1


@dataclass(frozen=True, slots=True, eq=False)
class FlagTable:
    """The annotation for a field that holds many generated settings, as a dict of those that have a value."""

    settings: Mapping[str, Setting]


def flag_for(name: str) -> str:
    """The flag that is named after a field: --top-k for top_k."""
    return f"--{name.replace('_', '-')}"


def negated(flag: str) -> str:
    return f"--no-{flag.removeprefix('--')}"


def declared_settings(group: type) -> list[Setting]:
    """Every setting of a flag group, in the order of --help."""
    settings = []
    for member in _members(group).values():
        if isinstance(member, Setting):
            settings.append(member)
        elif isinstance(member, FlagTable):
            settings += member.settings.values()
        else:
            settings += declared_settings(member)
    return settings


def build_group(group: type[FlagGroup], values: Mapping[Setting, Any]) -> FlagGroup:
    """A flag group that holds these typed values. A setting that has none keeps its default."""
    arguments: dict[str, Any] = {}
    group_type: type = group
    for name, member in _members(group_type).items():
        if isinstance(member, Setting):
            arguments[name] = values.get(member, member.default)
        elif isinstance(member, FlagTable):
            table = {key: values.get(setting) for key, setting in member.settings.items()}
            arguments[name] = {key: value for key, value in table.items() if value not in (None, [], ())}
        else:
            arguments[name] = build_group(member, values)
    return group(**arguments)


@cache
def _members(group: type) -> dict[str, Setting | FlagTable | type]:
    """What each field of a flag group declares, by the field's name."""
    members: dict[str, Setting | FlagTable | type] = {}
    for field in fields(group):
        if isinstance(field.type, type) and is_dataclass(field.type):
            members[field.name] = field.type
            continue
        _, metadata = get_args(field.type)
        is_table = isinstance(metadata, FlagTable)
        members[field.name] = metadata if is_table else Setting.declare(field.name, field.type, field.default)
    return members
