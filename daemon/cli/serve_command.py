"""The Typer command behind `serve` and `plan`. `settings/` reads its command line, and Typer only prints its help."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TextIO, cast

import typer
from typer.core import TyperCommand

from treadle.daemon.cli.flags.typer_options import as_usage_errors, with_flags
from treadle.daemon.preprocessing.grammar_check import check_grammar
from treadle.daemon.settings.declaration import build_group, declared_settings
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.loading import GivenSettings, check_settings, gather_settings
from treadle.daemon.settings.sources.command_line import FlagReader
from treadle.daemon.settings.sources.given import typed_values
from treadle.daemon.system.logs import JsonLogStream, json_line

if TYPE_CHECKING:
    from treadle.daemon.settings.catalogue import Catalogue
    from treadle.daemon.settings.serve import ServeSettings


@dataclass(frozen=True)
class NoFlags:
    """The flag group of a command that has no flags of its own."""


class ParsedCommand(NamedTuple):
    """What a `ServeCommand` has read."""

    settings: "ServeSettings"
    catalogue: "Catalogue"
    own_flags: Any  # an instance of the command's `own_flags`


class ServeCommand(TyperCommand):
    """A command that takes all the settings of `treadle serve`. It leaves a `ParsedCommand` in the context's `obj`."""

    own_flags: ClassVar[type] = NoFlags  # the command's extra flag group, which only the command line can set

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own_settings = declared_settings(self.own_flags)
        command_line = FlagReader([*own_settings, *declared_settings(ServeFlags)], ctx.help_option_names)
        with _reporting_in(_guess_log_format(args)), as_usage_errors():
            command_line.read_arguments(args)
            own_values = [value for value in command_line.given_values() if value.setting in own_settings]
            own_flags = None if command_line.wants_help else build_group(self.own_flags, typed_values(own_values))
        if own_flags is None:
            self.params = _options_for_help(self.own_flags)
            return super().parse_args(ctx, ["--help"])
        ctx.obj = self.read_settings(command_line, own_flags, _guess_log_format(args))
        return []

    def read_settings(self, command_line: FlagReader, own_flags: Any, log_format: str | None) -> ParsedCommand:
        with _reporting_in(log_format), as_usage_errors():
            given = gather_settings(command_line, os.environ)
        with _reporting_in(given.text_of("--log-format")), as_usage_errors():
            settings = check_settings(given, check_grammar)
            return ParsedCommand(settings, _catalogue_of(given, settings), own_flags)


def read_catalogue(config_path: str) -> "Catalogue":
    """The models that `treadle serve --config` would have."""
    command_line = FlagReader(declared_settings(ServeFlags))
    command_line.read_flag("--config", config_path)
    given = gather_settings(command_line, os.environ)
    return _catalogue_of(given, check_settings(given, check_grammar))


def _catalogue_of(given: GivenSettings, settings: "ServeSettings") -> "Catalogue":
    from treadle.daemon.settings.catalogue import Catalogue  # Neither --help nor a refusal waits for this.

    catalogue = Catalogue(given, settings, check_grammar)
    catalogue.note_ignored()
    return catalogue


def _options_for_help(own_flags: type) -> list[Any]:
    """Typer's option for each flag. There are over a hundred, so they are made only when they are to be shown."""

    def takes_every_flag(own: NoFlags, flags: ServeFlags) -> None: ...

    takes_every_flag.__annotations__["own"] = own_flags
    app = typer.Typer(add_completion=False)
    app.command()(with_flags(takes_every_flag))
    return typer.main.get_command(app).params


def _guess_log_format(arguments: Sequence[str]) -> str | None:
    """The log's format as far as it shows before the command line is read, which may itself fail."""
    # --log-format json, --log_format=json, or llama-server's --log-jsonl
    formats = re.findall(r"--log[-_](?:format[= ]|(?=jsonl))(\w*)", " ".join(arguments))
    return formats[-1] if formats else os.environ.get("TREADLE_LOG_FORMAT", "").strip()


@contextmanager
def _reporting_in(log_format: str | None) -> Iterator[None]:
    """Write notes and refusals as JSON if the log is JSON, since they are lines of the log too."""
    if log_format not in ("json", "jsonl"):
        yield
        return
    try:
        with redirect_stderr(cast(TextIO, JsonLogStream(sys.stderr))):
            yield
    except typer.TyperException as error:
        sys.stderr.write(json_line("error", error.format_message()))
        raise typer.Exit(error.exit_code) from None
