"""Sets of flags that a command takes as `**flags`.

A group is a function whose parameters are flags, and which returns the fields of `ServeSettings` that they set.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import InputError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

Command = TypeVar("Command", bound=Callable[..., Any])
Fields = dict[str, Any]
Group = Callable[..., Fields]


def keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def flag_group(*added: inspect.Parameter) -> Callable[[Command], Command]:
    """A decorator. Typer reads a command's flags from its signature, so they are put there."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return command

    return decorate


def with_groups(groups: Iterable[Group]) -> Callable[[Command], Command]:
    parameters = (each for group in groups for each in inspect.signature(group).parameters.values())
    return flag_group(*(each.replace(kind=each.KEYWORD_ONLY) for each in parameters))


def options_from(groups: Iterable[Group], flags: dict[str, Any]) -> "ServeSettings":
    from treadle.daemon.settings.serve import (
        ServeSettings,  # imported late, like the rest of the daemon, to keep --help quick
    )

    fields: Fields = {}
    for group in groups:
        fields |= group(**{name: flags[name] for name in inspect.signature(group).parameters})
    return ServeSettings(**fields)


def read_flag_file(path: str, flag: str, may_be_empty: bool = False) -> str:
    try:
        text = read_text(path)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    if not (text.strip() or may_be_empty):
        raise typer.BadParameter(f"{path} is empty", param_hint=flag)
    return text


def notice(words: str) -> None:
    print("Note:", words, file=sys.stderr)
