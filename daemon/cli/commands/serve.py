"""`treadle serve`: run the daemon. Its flags are in `settings/flags/serve.py`, and `ServeCommand` reads them."""

import asyncio
import logging
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from treadle.daemon.cli.serve_command import ParsedCommand, ServeCommand
from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.sources.command_line import FlagReader
from treadle.daemon.system.logs import logging_to_stderr
from treadle.daemon.system.shortages import with_memory_limits
from treadle.daemon.tenants.access import OpenServerError
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.settings.catalogue import Catalogue
    from treadle.daemon.settings.serve import ServeSettings

_REUSE_PORT_HINT = ". Under --reuse-port nothing moves to the CPU by itself: the GPU needs room for both daemons"


@dataclass(frozen=True)
class CheckFlags:
    """The flag of `treadle serve` that is no setting of the daemon."""

    check: Annotated[
        bool, FlagInfo("--check", help="Read every setting and file, plan the memory, name every fault, and exit.")
    ] = False


class ServeOrCheckCommand(ServeCommand):
    """Reads the command line of `treadle serve`. Under --check, it ends there."""

    own_flags = CheckFlags

    def read_settings(self, command_line: FlagReader, own_flags: Any, log_format: str | None) -> ParsedCommand:
        if not own_flags.check:
            return super().read_settings(command_line, own_flags, log_format)
        from treadle.daemon.cli.check import find_faults

        faults = find_faults(command_line)
        for fault in faults:
            print("treadle:", *fault.splitlines(), file=sys.stderr)
        if not faults:
            print("No fault was found.")
        raise typer.Exit(2 if faults else 0)


def serve(context: typer.Context) -> None:
    """Serve models over HTTP, with the routes of OpenAI, Anthropic, Ollama, llama-server and KoboldCpp.

    Each flag is also a variable: TREADLE_CTX_SIZE for --ctx-size. Flags come first, then variables, then --config.
    """
    settings: ServeSettings = context.obj.settings
    asyncio.run(_serve_and_exit(settings, context.obj.catalogue))


async def _serve_and_exit(settings: "ServeSettings", catalogue: "Catalogue") -> NoReturn:
    status = 1
    try:
        with logging_to_stderr(settings.logs_json):
            status = await _serve(settings, catalogue)
    finally:
        # An orderly exit would wait for downloads, and run Ray's exit hooks against processes that are gone.
        os._exit(status)


async def _serve(settings: "ServeSettings", catalogue: "Catalogue") -> int:
    """Run the daemon until it stops. Returns the exit status, having reported any failure."""
    log = logging.getLogger("treadle")
    try:
        from treadle.daemon.server.lifecycle import run_daemon
        from treadle.daemon.terminal.progress import progress_display

        with progress_display() as display:
            log.handlers.clear()  # The root logger's handler writes the log instead.
            log.setLevel(settings.log_level.upper())
            await run_daemon(settings, catalogue, display)
        return 0
    except (TreadleError, OSError) as error:
        cause = with_memory_limits(str(error))
        _report_exit(cause + _REUSE_PORT_HINT if settings.reuses_port and "GPU" in cause else cause, settings)
        if isinstance(error, OpenServerError):
            return 2  # as for any other bad setting, so that a supervisor does not try again
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        explained_cause = with_memory_limits(cause)
        if explained_cause == cause:
            log.exception("the daemon failed")
        else:
            _report_exit(explained_cause, settings)
    return 1


def _report_exit(cause: str, settings: "ServeSettings") -> None:
    if settings.logs_json:
        logging.getLogger("treadle").error("%s", cause)
    else:
        print("treadle:", *cause.splitlines(), file=sys.stderr)
