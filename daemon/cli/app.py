"""The table of commands, and how a mistaken command line is reported."""

import sys
from typing import Annotated

import typer

from treadle import __version__
from treadle.daemon.cli.commands.batch import BatchCommand, batch
from treadle.daemon.cli.commands.bench import bench
from treadle.daemon.cli.commands.chat import chat
from treadle.daemon.cli.commands.cluster import cluster_commands
from treadle.daemon.cli.commands.doctor import doctor
from treadle.daemon.cli.commands.inspect import inspect
from treadle.daemon.cli.commands.keys import keys_commands
from treadle.daemon.cli.commands.perplexity import perplexity
from treadle.daemon.cli.commands.plan import PlanCommand, plan
from treadle.daemon.cli.commands.rope import rope
from treadle.daemon.cli.commands.serve import ServeOrCheckCommand, serve
from treadle.daemon.cli.commands.stored import list_stored, pull, remove_stored
from treadle.daemon.cli.commands.usage import usage
from treadle.daemon.cli.serve_command import ServeCommand
from treadle.workers.protocol.errors import TreadleError

COMMANDS = (serve, chat, batch, pull, list_stored, remove_stored, usage, bench, inspect, plan, rope, perplexity, doctor)
COMMAND_NAMES: dict[object, str] = {list_stored: "list", remove_stored: "rm"}  # where it is not the function's
# The commands whose flags Typer does not read.
COMMAND_CLASSES: dict[object, type[ServeCommand]] = {serve: ServeOrCheckCommand, plan: PlanCommand, batch: BatchCommand}


def run() -> int:
    """Run the command that `sys.argv` names. Returns its exit status, having reported any mistake in one line."""
    app = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_root_command)
    for command in COMMANDS:
        app.command(COMMAND_NAMES.get(command), cls=COMMAND_CLASSES.get(command))(command)
    app.add_typer(keys_commands())
    app.add_typer(cluster_commands())
    try:
        return app(sys.argv[1:] or ["--help"], prog_name="treadle", standalone_mode=False) or 0
    except typer.TyperException as error:
        print("treadle:", *error.format_message().split(), file=sys.stderr)
        return error.exit_code
    except (TreadleError, OSError) as error:
        print("treadle:", *str(error).splitlines(), file=sys.stderr)
        return 1


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print("treadle", __version__)
        raise typer.Exit


def _root_command(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Serve GGUF language models to many people at once."""
