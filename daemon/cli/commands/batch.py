"""`treadle batch`: answer a file of requests. `daemon/batches/` does the work."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NoReturn

import typer

from treadle.daemon.cli import EXIT_INTERRUPTED
from treadle.daemon.cli.flags.typer_options import as_usage_errors
from treadle.daemon.cli.serve_command import ServeCommand
from treadle.daemon.offline.settings import offline_settings
from treadle.daemon.settings.declaration import FlagInfo, build_group, declared_settings
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.sources.command_line import FlagReader
from treadle.daemon.settings.sources.given import GivenValue, typed_values
from treadle.daemon.system.logs import logging_to_stderr
from treadle.daemon.system.shortages import with_memory_limits
from treadle.daemon.system.signals import ShutdownSignals
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.batches.run import BatchSummary
    from treadle.daemon.batches.targets import BatchTarget
    from treadle.daemon.cli.serve_command import ParsedCommand

MAX_CONCURRENCY = 4096


@dataclass(frozen=True)
class BatchFlags:
    """The flags that `treadle batch` has beside those of `treadle serve`."""

    input_file: Annotated[
        str | None, FlagInfo("-i --input-file", metavar="PATH", help="The requests, one on each line.")
    ] = None
    output_file: Annotated[
        str | None, FlagInfo("-o --output-file", metavar="PATH", help="The results. A run resumes from this file.")
    ] = None
    url: Annotated[
        str | None, FlagInfo(metavar="URL", help="Send them to this daemon, with any --api-key, and load no model.")
    ] = None
    concurrency: Annotated[
        int | None,
        FlagInfo(
            metavar="N",
            min=1,
            max=MAX_CONCURRENCY,
            help="Lines under way at once.",
            show_default="enough to fill the slots, or 64 with --url",
        ),
    ] = None


class _RemoteBatch(NamedTuple):
    """What `BatchCommand` has read, if there is a --url."""

    own_flags: BatchFlags
    api_key: str | None


class BatchCommand(ServeCommand):
    """Reads the command line of `treadle batch`. With --url there is no model, and so no setting of one is read."""

    own_flags = BatchFlags

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own_settings = declared_settings(BatchFlags)
        command_line = FlagReader([*own_settings, *declared_settings(ServeFlags)], ctx.help_option_names)
        with as_usage_errors():
            command_line.read_arguments(args)
            if not command_line.wants_help:
                values = command_line.given_values()
                flags = build_group(BatchFlags, typed_values([item for item in values if item.setting in own_settings]))
                serve_values = [item for item in values if item.setting not in own_settings]
                if not (flags.input_file and flags.output_file):
                    raise SettingError("give the requests with -i, and a file for the results with -o")
                if flags.url is not None:
                    ctx.obj = _RemoteBatch(flags, _client_key(serve_values))
                    return []
                _refuse_server_flags(serve_values)
        return super().parse_args(ctx, args)


def _client_key(values: list[GivenValue]) -> str | None:
    """The value of --api-key, which is the only flag of `treadle serve` that has a use beside --url."""
    key = None
    for given in values:
        if "--api-key" not in given.setting.flags or isinstance(given.value, bool):
            raise SettingError(f"{given.setting.name} has no use with --url, whose daemon has its own settings")
        key = given.value[-1]
    return key


def _refuse_server_flags(values: list[GivenValue]) -> None:
    """Variables and the config file may be a server's too, so only the command line is held to this."""
    with_effect = offline_settings()
    for given in values:
        if given.setting not in with_effect and given.setting.name != "--config":
            raise SettingError(f"{given.setting.name} has no use in a batch: it is a setting of the HTTP server")


def batch(context: typer.Context) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to go on after an interruption.

    It takes the flags and variables of `treadle serve` that concern models and workers, and its --config file.
    """
    asyncio.run(_run_and_exit(context.obj))


async def _run_and_exit(command: "ParsedCommand | _RemoteBatch") -> NoReturn:
    status = 1
    try:
        with logging_to_stderr(False):
            status = await _run_until_signal(command)
    finally:
        os._exit(status)  # as `treadle serve` does, and for its reasons


async def _run_until_signal(command: "ParsedCommand | _RemoteBatch") -> int:
    """Returns the exit status, having reported how the run ended."""
    from treadle.daemon.batches.run import run_batch

    flags: BatchFlags = command.own_flags
    assert flags.input_file and flags.output_file
    signals = ShutdownSignals()
    running = asyncio.create_task(
        run_batch(Path(flags.input_file), Path(flags.output_file), lambda: _open_target(command), flags.concurrency)
    )
    stopping = asyncio.create_task(signals.stop_requested.wait())
    stopping.add_done_callback(lambda _: running.cancel())
    logging.getLogger("treadle.daemon.system.signals").disabled = True  # It speaks of a drain, and a batch has none.
    try:
        print(_describe(await running, flags.output_file), file=sys.stderr)
        return 0
    except asyncio.CancelledError:
        print("treadle: interrupted. The same command goes on from here", file=sys.stderr)
        return EXIT_INTERRUPTED
    except (TreadleError, OSError) as error:
        print("treadle:", *with_memory_limits(str(error)).splitlines(), file=sys.stderr)
    except Exception:
        logging.getLogger("treadle").exception("the batch failed")
    return 1


@asynccontextmanager
async def _open_target(command: "ParsedCommand | _RemoteBatch") -> AsyncIterator["BatchTarget"]:
    from treadle.daemon.batches.targets import own_workers, remote_daemon
    from treadle.daemon.system.open_files import raise_file_limit
    from treadle.daemon.terminal.progress import progress_display

    raise_file_limit()
    if isinstance(command, _RemoteBatch):
        async with remote_daemon(command.own_flags.url or "", command.api_key) as target:
            yield target
        return
    with progress_display() as display:
        logging.getLogger("treadle").handlers.clear()  # The root logger's handler writes the log instead.
        async with own_workers(command.settings, command.catalogue, display) as target:
            display.begin_serving()
            yield target


def _describe(summary: "BatchSummary", output_name: str) -> str:
    new_results = summary.results - summary.earlier_results
    earlier = f", after {summary.earlier_results:,} in earlier runs" if summary.earlier_results else ""
    return (
        f"Answered {new_results:,} lines in {summary.seconds:.1f} s{earlier}. "
        f"Results in {output_name}: {summary.results:,}. Errors among them: {summary.errors:,}."
    )
