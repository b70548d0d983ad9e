"""`treadle bench`."""

import asyncio
import json
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags import bench_values as values
from treadle.daemon.cli.flags import memory as flags
from treadle.daemon.cli.flags.client_keys import DEFAULT_URL, default_daemon_key
from treadle.daemon.loadtest.replay import read_replay
from treadle.daemon.loadtest.settings import MAX_TOKENS, MAX_USERS, Json, Load, Objective, Workload
from treadle.workers.protocol.errors import TreadleError

SERVERS, LOAD, WORK, JUDGING, OUTPUT = "Servers", "Load", "Workload", "Objective and experiments", "Output"
SWEEP_OBJECTIVE, SWEEP_LIMIT = "first=2s,token=100ms", 4096
KEY_FLAGS = ("--api-key", "--admin-key", "--config")  # which can give the daemon of -m keys besides its random one
FAILED, MISSED, INTERRUPTED = 1, 3, 130


def _flag(panel: str, name: str, metavar: str | None, help: str, default: str | bool = False, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=default, rich_help_panel=panel, **more)


def _count(panel: str, name: str, help: str, default: str | bool = False, most: int = MAX_USERS) -> Any:
    return _flag(panel, name, "N", help, default, min=1, max=most)


def bench(
    serve_flags: Annotated[
        list[str] | None, typer.Argument(metavar="-- SERVE_FLAGS", help="For the daemon of -m or -hf.")
    ] = None,
    url: Annotated[list[str] | None, _flag(SERVERS, "--url", "URL", "Repeat it to compare.", DEFAULT_URL)] = None,
    model: flags.Model = None,
    hf_repo: flags.HfRepo = None,
    api_key: Annotated[
        list[str] | None, _flag(SERVERS, "--api-key", "KEY", "A bearer token for all servers, or one each.")
    ] = None,
    model_name: Annotated[
        list[str] | None, _flag(SERVERS, "--model-name", "NAME", "For all servers, or one each.", "the first listed")
    ] = None,
    users: Annotated[int | None, _count(LOAD, "--users", "Clients, each with one request at a time.", "1")] = None,
    rate: Annotated[float | None, _flag(LOAD, "--rate", "R", "Requests a second, at random (Poisson) times.")] = None,
    burst: Annotated[int | None, _count(LOAD, "--burst", "Send that rate N at once, at even intervals.")] = None,
    requests: Annotated[int | None, _count(LOAD, "--requests", "Requests in a run.", "by the load", 10**7)] = None,
    duration: Annotated[str | None, _flag(LOAD, "--duration", "TIME", "Send for so long, such as 30s or 5m.")] = None,
    timeout: Annotated[str, _flag(LOAD, "--timeout", "TIME", "For one request.", True)] = "10m",
    workload: Annotated[
        str | None,
        _flag(WORK, "--workload", "NAME", "chat, turns, shared, long, roleplay, guidance, json or mix.", "chat"),
    ] = None,
    replay: Annotated[str | None, _flag(WORK, "--replay", "PATH", "Send the requests of a JSON Lines file.")] = None,
    prompt_tokens: Annotated[str | None, _flag(WORK, "--prompt-tokens", "N[-N]", "With the template.")] = None,
    output_tokens: Annotated[str | None, _flag(WORK, "--output-tokens", "N[-N]", "Enforced, and checked.")] = None,
    prefix_tokens: Annotated[
        int | None, _count(WORK, "--prefix-tokens", "The part that shared prompts share.", "7/8", MAX_TOKENS)
    ] = None,
    turns: Annotated[int | None, _count(WORK, "--turns", "Requests in a conversation.", "6", 1000)] = None,
    extra_body: Annotated[str | None, _flag(WORK, "--extra-body", "JSON", "Fields for every request.")] = None,
    seed: Annotated[int | None, _flag(WORK, "--seed", "N", "Repeats a workload.", "random")] = None,
    objective: Annotated[
        str | None, _flag(JUDGING, "--objective", "LIMITS", "Such as first=1s,token=50ms; also gap and total.")
    ] = None,
    share: Annotated[float | None, _flag(JUDGING, "--share", "PERCENT", "Of requests must meet it.", "95")] = None,
    sweep: Annotated[bool, _flag(JUDGING, "--sweep", None, "Find the most users, or rate, that meets it.")] = False,
    sweep_limit: Annotated[int | None, _count(JUDGING, "--sweep-limit", "Go no higher.", str(SWEEP_LIMIT))] = None,
    penalty_cost: Annotated[
        bool, _flag(JUDGING, "--penalty-cost", None, "Show what penalised users cost plain ones.")
    ] = False,
    rounds: Annotated[int | None, _count(JUDGING, "--rounds", "Repeats.", "1, or 3 to compare", 1000)] = None,
    html: Annotated[str | None, _flag(OUTPUT, "--html", "PATH", "Also write a page with plots.")] = None,
    as_json: Annotated[bool, _flag(OUTPUT, "--json", None, "Print the report as JSON.")] = False,
) -> None:
    """Load any OpenAI-compatible server, and find how many users it holds."""
    from treadle.daemon.loadtest.experiments import Experiment
    from treadle.daemon.loadtest.reporting.console import Watcher, show
    from treadle.daemon.loadtest.run import check_room
    from treadle.daemon.loadtest.target import Target
    from treadle.daemon.loadtest.workloads import KINDS
    from treadle.daemon.terminal.private_daemon import own_daemon

    source = [word for pair in (("-m", model), ("-hf", hf_repo)) if pair[1] is not None for word in map(str, pair)]
    urls = url or [DEFAULT_URL] * (not source)
    servers, name = len(urls) + bool(source), workload or ("chat" if replay is None else "replay")
    prompt_span = values.span(prompt_tokens, "--prompt-tokens")
    shortest = (prompt_span or KINDS["shared"].prompt_tokens)[0]
    has_address = any(word.partition("=")[0] in ("--host", "--port") for word in serve_flags or ())
    for is_wrong, cause in (
        (serve_flags and not source, "what follows the flags is for `treadle serve`, and needs -m or -hf"),
        (has_address, "the daemon of -m or -hf takes a free loopback port: leave out --host and --port"),
        (any(mark in each for each in urls for mark in "?#"), "--url takes no query or fragment: a key is --api-key"),
        (len(api_key or ()) not in (0, 1, servers), "give --api-key once, or once for each server"),
        (len(model_name or ()) not in (0, 1, servers), "give --model-name once, or once for each server"),
        (users and rate is not None, "give either --users or --rate"),
        (rate is not None and not 0.001 <= rate <= MAX_USERS, f"--rate must be from 0.001 to {MAX_USERS:,}"),
        (burst and rate is None, "--burst needs --rate"),
        (requests and requests < (users or 1), "--requests must be at least --users"),
        (workload not in (None, *KINDS, "mix"), f"--workload must be {', '.join(KINDS)} or mix"),
        (replay is not None and (workload or prompt_span), "--replay has no use for --workload or --prompt-tokens"),
        (prefix_tokens and name not in ("shared", "mix"), "--prefix-tokens needs --workload shared or mix"),
        (prefix_tokens and prefix_tokens >= shortest, f"--prefix-tokens must be below --prompt-tokens ({shortest})"),
        (turns and name not in ("turns", "mix"), "--turns needs --workload turns or mix"),
        (share is not None and objective is None and not sweep, "--share needs --objective"),
        (share is not None and not 1 < share <= 100, "--share is a percentage, above 1 and up to 100"),
        (sweep_limit and not sweep, "--sweep-limit needs --sweep"),
        (sweep and (sweep_limit or SWEEP_LIMIT) < (users or rate or 1), "--sweep-limit is below the first load"),
        (sweep and (rounds or penalty_cost), "--sweep goes with neither --rounds nor --penalty-cost"),
        (penalty_cost and rate is None and (users or 1) < 2, "--penalty-cost needs --rate, or --users 2 or more"),
        (penalty_cost and name in ("roleplay", "mix"), f"--penalty-cost needs plain users, and {name} has penalties"),
        (html is not None and not values.is_writable(Path(html)), f"cannot write the report to {html!r}"),
        (html and values.holds_other_data(Path(html)), f"--html would overwrite {html!r}, which is not an HTML page"),
        (replay == "", "--replay needs a path"),
    ):
        if is_wrong:
            raise typer.BadParameter(cause)

    recorded = () if replay is None else read_replay(replay)
    is_paced = users or rate or sweep
    load = Load(
        users or 1,
        rate,
        burst,
        () if is_paced else tuple(each.at_seconds for each in recorded if each.at_seconds is not None),
        requests or (len(recorded) if recorded and duration is None else None),
        None if duration is None else values.seconds(duration, "--duration"),
        values.seconds(timeout, "--timeout"),
    )
    if load.times and (requests or 0) > len(load.times):
        raise typer.BadParameter(f"the file has times for {len(load.times):,} requests: add --users or --rate for more")
    work = Workload(
        name,
        prompt_span,
        values.span(output_tokens, "--output-tokens"),
        prefix_tokens,
        turns or Workload.turns,
        secrets.randbelow(10**6) if seed is None else seed,
        values.extra_fields(extra_body),
        recorded,
    )
    objective = SWEEP_OBJECTIVE if objective is None and sweep else objective
    goal = None if objective is None else Objective(values.limits(objective), share / 100 if share else Objective.share)
    keys, names = _for_each(api_key, servers), _for_each(model_name, servers)
    if not (url or source or api_key):
        keys = [default_daemon_key()]
    try:
        targets = [Target(*each) for each in zip(urls, keys[bool(source) :], names[bool(source) :], strict=True)]
    except TreadleError as error:
        raise typer.BadParameter(str(error)) from None
    check_room(load)  # before the daemon starts, which inherits the raised limit
    watcher = Watcher()
    with ExitStack() as stack:
        if source:
            own = stack.enter_context(own_daemon([*source, *(serve_flags or ())], watcher.say))
            has_users_keys = any(word.startswith(KEY_FLAGS) for word in serve_flags or ())
            targets.insert(0, Target(own.url, keys[0] if has_users_keys and keys[0] else own.key, names[0]))
        rounds = rounds or (3 if not sweep and (servers > 1 or penalty_cost) else 1)
        limit = (sweep_limit or SWEEP_LIMIT) if sweep else None
        experiment = Experiment(targets, load, work, goal, rounds, limit, penalty_cost)
        asyncio.run(watcher.watch(experiment))
    report = experiment.report()
    try:
        if as_json:
            print(json.dumps(report, indent=2), flush=True)
        else:
            show(report)
        for warning in report["warnings"] if as_json else ():
            watcher.say(f"Warning: {warning}")
    finally:  # a closed pipe must not cost the page too
        if html is not None:
            _write_page(report, html)
    raise typer.Exit(_status(report))


def _write_page(report: Json, path: str) -> None:
    from treadle.daemon.loadtest.reporting.html_page import page

    try:
        Path(path).write_text(page(report), "utf-8", "replace")
    except OSError as error:
        raise TreadleError(f"cannot write the report to {path!r}: {error.strerror}") from None


def _for_each(given: list[str] | None, servers: int) -> list[str | None]:
    return [given[index % len(given)] or None if given else None for index in range(servers)]


def _status(report: Json) -> int:
    from treadle.daemon.loadtest.figures import is_unreachable

    if report["interrupted"]:
        return INTERRUPTED
    answering = {run["server"] for run in report["runs"] if run["completed"]}
    if len(answering) < len(report["servers"]) or any(map(is_unreachable, report["runs"])):
        return FAILED
    return MISSED if report["met"] is False else 0
