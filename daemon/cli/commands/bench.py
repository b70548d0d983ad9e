"""`treadle bench`: run an experiment of `loadtest/`, and report it."""

import asyncio
import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.daemon.cli import EXIT_INTERRUPTED
from treadle.daemon.cli.flags.bench import BenchFlags
from treadle.daemon.cli.flags.client_keys import default_daemon_key
from treadle.daemon.cli.flags.typer_options import with_flags
from treadle.daemon.loadtest.replay import read_replay
from treadle.daemon.loadtest.settings import Json
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.loadtest.target import TargetServer

# These flags can give the command's own daemon other keys beside its random key.
KEY_FLAGS = ("--api-key", "--admin-key", "--config")
EXIT_FAILED = 1
EXIT_OBJECTIVE_MISSED = 3


@with_flags
def bench(
    *,
    serve_flags: Annotated[
        list[str] | None, typer.Argument(metavar="-- SERVE_FLAGS", help="For the daemon of -m or -hf.")
    ] = None,
    flags: BenchFlags,
) -> None:
    """Load any OpenAI-compatible server, and find how many users it holds."""
    from treadle.daemon.loadtest.experiments import Experiment
    from treadle.daemon.loadtest.reporting.console import ExperimentProgress, print_report
    from treadle.daemon.loadtest.run import check_file_limit
    from treadle.daemon.loadtest.target import TargetServer
    from treadle.daemon.terminal.private_daemon import private_daemon

    serve_arguments = serve_flags or []
    flags.check(serve_arguments)
    recorded = () if flags.replay is None else read_replay(flags.replay)
    load = flags.to_load(recorded)
    workload = flags.to_workload(recorded)
    objective = flags.to_objective()
    targets = _url_targets(flags)
    check_file_limit(load)  # before the daemon starts, which inherits the raised limit

    progress = ExperimentProgress()
    with ExitStack() as stack:
        if flags.model_arguments:
            daemon = stack.enter_context(private_daemon([*flags.model_arguments, *serve_arguments], progress.say))
            has_other_keys = any(word.startswith(KEY_FLAGS) for word in serve_arguments)
            given_key = _value_for_server(flags.api_key, 0) if has_other_keys else None
            targets.insert(0, TargetServer(daemon.url, given_key or daemon.key, _value_for_server(flags.model_name, 0)))
        experiment = Experiment(
            targets, load, workload, objective, flags.round_count, flags.highest_sweep_load, flags.penalty_cost
        )
        asyncio.run(progress.watch(experiment))

    report = experiment.report()
    try:
        if flags.as_json:
            print(json.dumps(report, indent=2), flush=True)
            for warning in report["warnings"]:
                progress.say(f"Warning: {warning}")
        else:
            print_report(report)
    finally:  # a closed pipe must not cost the page too
        if flags.html is not None:
            _write_html(report, flags.html)
    raise typer.Exit(_exit_status(report))


def _url_targets(flags: BenchFlags) -> list["TargetServer"]:
    """The servers other than the command's own daemon, which is server 0 if there is one."""
    from treadle.daemon.loadtest.target import TargetServer

    first_index = 1 if flags.model_arguments else 0
    uses_default_key = not flags.url and not flags.api_key
    targets = []
    for index, url in enumerate(flags.urls, first_index):
        key = default_daemon_key() if uses_default_key else _value_for_server(flags.api_key, index)
        try:
            targets.append(TargetServer(url, key, _value_for_server(flags.model_name, index)))
        except TreadleError as error:
            raise InvalidSettingError(str(error)) from None
    return targets


def _value_for_server(values: list[str] | None, index: int) -> str | None:
    """One server's value of a flag that is given once for all, or once for each. An empty value is none."""
    if not values:
        return None
    value = values[0] if len(values) == 1 else values[index]
    return value or None


def _write_html(report: Json, path: str) -> None:
    from treadle.daemon.loadtest.reporting.html_page import render_html_report

    try:
        Path(path).write_text(render_html_report(report), "utf-8", "replace")
    except OSError as error:
        raise TreadleError(f"cannot write the report to {path!r}: {error.strerror}") from None


def _exit_status(report: Json) -> int:
    from treadle.daemon.loadtest.figures import is_unreachable

    if report["interrupted"]:
        return EXIT_INTERRUPTED
    answering_servers = {run["server"] for run in report["runs"] if run["completed"]}
    if len(answering_servers) < len(report["servers"]) or any(map(is_unreachable, report["runs"])):
        return EXIT_FAILED
    return EXIT_OBJECTIVE_MISSED if report["met"] is False else 0
