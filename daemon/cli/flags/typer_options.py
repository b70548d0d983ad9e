"""Shows Typer the settings that are declared with `FlagInfo`, and turns our errors about them into Typer's."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import wraps
from itertools import zip_longest
from typing import Annotated, Any, get_args

import typer

from treadle.daemon.settings.declaration import FlagInfo, Setting, build_group, declared_settings
from treadle.daemon.settings.errors import InvalidSettingError, SettingError

JsonFlag = Annotated[bool, FlagInfo("--json", help="Print JSON, for scripts.")]


class CommandLineError(typer.TyperException):
    """A `SettingError` that is about no single value, as Typer reports it."""

    exit_code = 2


@contextmanager
def as_usage_errors() -> Iterator[None]:
    """Turn a `SettingError` into the exception of Typer's that exits with status 2."""
    try:
        yield
    except InvalidSettingError as error:
        raise typer.BadParameter(error.complaint, param_hint=error.culprit) from None
    except SettingError as error:
        raise CommandLineError(str(error)) from None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A decorator for a command whose parameters may be flag groups, or be annotated with a `FlagInfo`.

    Typer reads flags from a signature, so the result has a parameter for each flag. It builds the groups from them.
    """
    groups: dict[str, type] = {}
    typer_parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        annotation = parameter.annotation
        if isinstance(annotation, type) and is_dataclass(annotation):
            groups[name] = annotation
            for setting in declared_settings(annotation):
                typer_parameters.append(_typer_parameter(_parameter_name(setting), setting))
        elif any(isinstance(metadata, FlagInfo) for metadata in get_args(annotation)):
            typer_parameters.append(_typer_parameter(name, Setting.declare(name, annotation, parameter.default)))
        else:
            typer_parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, group in groups.items():
            values = {setting: arguments.pop(_parameter_name(setting)) for setting in declared_settings(group)}
            arguments[name] = build_group(group, values)
        with as_usage_errors():
            command(**arguments)

    run_command.__signature__ = inspect.Signature(typer_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in typer_parameters}
    return run_command


def _parameter_name(setting: Setting) -> str:
    """A name for a group's setting that no parameter of the command itself has."""
    return f"flag_{setting.name.removeprefix('--').replace('-', '_')}"


def _typer_parameter(name: str, setting: Setting) -> inspect.Parameter:
    info = setting.info
    spellings: list[Any] = [
        f"{flag}/{negated_flag}" if negated_flag else flag
        for flag, negated_flag in zip_longest(setting.flags, setting.negated_flags)
    ]
    option = typer.Option(
        *spellings,
        help=info.help,
        metavar=info.metavar,
        rich_help_panel=info.panel,
        show_default=info.show_default,
        min=info.min,
        max=info.max,
    )
    value_type = setting.value_type | None if setting.default is None else setting.value_type
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=Annotated[value_type, option]
    )
