"""The flags of `treadle bench`, the rules for which go together, and the load test's settings that they give."""

import os
import secrets
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from treadle.daemon.cli.flags.bench_values import parse_extra_body, parse_limits, parse_seconds, parse_token_range
from treadle.daemon.cli.flags.client_keys import DEFAULT_URL
from treadle.daemon.loadtest.settings import MAX_TOKENS, MAX_USERS, Load, Objective, RecordedRequest, Workload
from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.model import ModelFlags

DEFAULT_SWEEP_OBJECTIVE = "first=2s,token=100ms"
DEFAULT_SWEEP_LIMIT = 4096
ROUNDS_TO_COMPARE = 3
_HTML_START = b"<!doctype html"

_server_flag = partial(FlagInfo, panel="Servers")
_load_flag = partial(FlagInfo, panel="Load")
_workload_flag = partial(FlagInfo, panel="Workload")
_experiment_flag = partial(FlagInfo, panel="Objective and experiments")
_output_flag = partial(FlagInfo, panel="Output")
_load_count = partial(_load_flag, metavar="N", min=1, max=MAX_USERS)
_workload_count = partial(_workload_flag, metavar="N", min=1)
_experiment_count = partial(_experiment_flag, metavar="N", min=1)


@dataclass(frozen=True, kw_only=True)
class BenchFlags:
    """All the flags of `treadle bench`, in the order of --help."""

    url: Annotated[
        list[str] | None, _server_flag(metavar="URL", help="Repeat it to compare.", show_default=DEFAULT_URL)
    ] = None
    model: ModelFlags
    api_key: Annotated[
        list[str] | None, _server_flag(metavar="KEY", help="A bearer token for all servers, or one each.")
    ] = None
    model_name: Annotated[
        list[str] | None,
        _server_flag(metavar="NAME", help="For all servers, or one each.", show_default="the first listed"),
    ] = None

    users: Annotated[int | None, _load_count(help="Clients, each with one request at a time.", show_default="1")] = None
    think_time: Annotated[
        str | None, _load_flag(metavar="TIME", help="A user's mean pause after each answer, such as 20s.")
    ] = None
    rate: Annotated[float | None, _load_flag(metavar="R", help="Requests a second, at random (Poisson) times.")] = None
    burst: Annotated[int | None, _load_count(help="Send that rate N at once, at even intervals.")] = None
    requests: Annotated[int | None, _load_count(max=10**7, help="Requests in a run.", show_default="by the load")] = (
        None
    )
    duration: Annotated[str | None, _load_flag(metavar="TIME", help="Send for so long, such as 30s or 5m.")] = None
    timeout: Annotated[str, _load_flag(metavar="TIME", help="For one request.")] = "10m"

    workload: Annotated[
        str | None,
        _workload_flag(
            metavar="NAME",
            help="chat, turns, agent, shared, long, roleplay, guidance, json or mix.",
            show_default="chat",
        ),
    ] = None
    replay: Annotated[str | None, _workload_flag(metavar="PATH", help="Send the requests of a JSON or JSONL file.")] = (
        None
    )
    prompt_tokens: Annotated[str | None, _workload_flag(metavar="N[-N]", help="With the template.")] = None
    output_tokens: Annotated[str | None, _workload_flag(metavar="N[-N]", help="Enforced, and checked.")] = None
    prefix_tokens: Annotated[
        int | None, _workload_count(max=MAX_TOKENS, help="The part that shared prompts share.", show_default="7/8")
    ] = None
    turns: Annotated[int | None, _workload_count(max=1000, help="Requests in a conversation.", show_default="6")] = None
    extra_body: Annotated[str | None, _workload_flag(metavar="JSON", help="Fields for every request.")] = None
    seed: Annotated[int | None, _workload_flag(metavar="N", help="Repeats a workload.", show_default="random")] = None

    objective: Annotated[
        str | None, _experiment_flag(metavar="LIMITS", help="Such as first=1s,token=50ms; also gap and total.")
    ] = None
    share: Annotated[
        float | None, _experiment_flag(metavar="PERCENT", help="Of requests must meet it.", show_default="95")
    ] = None
    sweep: Annotated[bool, _experiment_flag("--sweep", help="Find the most users, or rate, that meets it.")] = False
    sweep_limit: Annotated[
        int | None, _experiment_count(max=MAX_USERS, help="Go no higher.", show_default=str(DEFAULT_SWEEP_LIMIT))
    ] = None
    penalty_cost: Annotated[
        bool, _experiment_flag("--penalty-cost", help="Show what penalised users cost plain ones.")
    ] = False
    rounds: Annotated[int | None, _experiment_count(max=1000, help="Repeats.", show_default="1, or 3 to compare")] = (
        None
    )

    html: Annotated[str | None, _output_flag(metavar="PATH", help="Also write a page with plots.")] = None
    as_json: Annotated[bool, _output_flag("--json", help="Print the report as JSON.")] = False

    @property
    def model_arguments(self) -> list[str]:
        """The arguments that name the model of the command's own daemon. With none, it starts no daemon."""
        return self.model.serve_arguments()

    @property
    def urls(self) -> list[str]:
        """The servers to load, beside the command's own daemon."""
        if self.url:
            return self.url
        return [] if self.model_arguments else [DEFAULT_URL]

    @property
    def server_count(self) -> int:
        return len(self.urls) + (1 if self.model_arguments else 0)

    @property
    def workload_name(self) -> str:
        return self.workload or ("chat" if self.replay is None else "replay")

    @property
    def highest_sweep_load(self) -> int | None:
        """The most users, or the highest rate, that a sweep tries. None if there is no sweep."""
        return (self.sweep_limit or DEFAULT_SWEEP_LIMIT) if self.sweep else None

    @property
    def round_count(self) -> int:
        is_comparison = not self.sweep and (self.server_count > 1 or self.penalty_cost)
        return self.rounds or (ROUNDS_TO_COMPARE if is_comparison else 1)

    def check(self, serve_arguments: list[str]) -> None:
        """Refuse flags that do not go together. `serve_arguments` are those after the --."""
        prompt_range = parse_token_range(self.prompt_tokens, "--prompt-tokens")
        self._check_servers(serve_arguments)
        self._check_load()
        self._check_workload(prompt_range[0] if prompt_range else None)
        self._check_experiment()
        self._check_paths()

    def to_load(self, recorded: tuple[RecordedRequest, ...]) -> Load:
        """The load that the flags ask for. A replay keeps its recorded times, unless a flag sets the pace."""
        is_paced = self.users or self.rate or self.sweep
        times = () if is_paced else tuple(line.at_seconds for line in recorded if line.at_seconds is not None)
        requests = self.requests
        if requests is None and recorded and self.duration is None:
            requests = len(recorded)
        duration_seconds = None if self.duration is None else parse_seconds(self.duration, "--duration")
        timeout_seconds = parse_seconds(self.timeout, "--timeout")
        if times and self.requests and self.requests > len(times):
            raise InvalidSettingError(f"the file has times for {len(times):,} requests: add --users or --rate for more")
        think_seconds = 0 if self.think_time is None else parse_seconds(self.think_time, "--think-time")
        if think_seconds and (self.rate or times):
            raise InvalidSettingError("--think-time is for --users, not for --rate or a replay's own times")
        return Load(
            self.users or 1, self.rate, self.burst, times, requests, duration_seconds, timeout_seconds, think_seconds
        )

    def to_workload(self, recorded: tuple[RecordedRequest, ...]) -> Workload:
        return Workload(
            self.workload_name,
            parse_token_range(self.prompt_tokens, "--prompt-tokens"),
            parse_token_range(self.output_tokens, "--output-tokens"),
            self.prefix_tokens,
            self.turns or Workload.turns,
            secrets.randbelow(10**6) if self.seed is None else self.seed,
            parse_extra_body(self.extra_body),
            recorded,
        )

    def to_objective(self) -> Objective | None:
        if self.objective is None and not self.sweep:
            return None
        limits = parse_limits(DEFAULT_SWEEP_OBJECTIVE if self.objective is None else self.objective)
        return Objective(limits, self.share / 100 if self.share else Objective.share)

    def _check_servers(self, serve_arguments: list[str]) -> None:
        self.model.check_optional()
        if serve_arguments and not self.model_arguments:
            raise InvalidSettingError("what follows the flags is for `treadle serve`, and needs -m or -hf")
        if any(word.partition("=")[0] in ("--host", "--port") for word in serve_arguments):
            raise InvalidSettingError("the daemon of -m or -hf takes a free loopback port: leave out --host and --port")
        if any("?" in url or "#" in url for url in self.urls):
            raise InvalidSettingError("--url takes no query or fragment: a key is --api-key")
        for flag, values in (("--api-key", self.api_key), ("--model-name", self.model_name)):
            if values and len(values) not in (1, self.server_count):
                raise InvalidSettingError(f"give {flag} once, or once for each server")

    def _check_load(self) -> None:
        if self.users and self.rate is not None:
            raise InvalidSettingError("give either --users or --rate")
        if self.rate is not None and not 0.001 <= self.rate <= MAX_USERS:
            raise InvalidSettingError(f"--rate must be from 0.001 to {MAX_USERS:,}")
        if self.burst and self.rate is None:
            raise InvalidSettingError("--burst needs --rate")
        if self.requests and self.users and self.requests < self.users:
            raise InvalidSettingError("--requests must be at least --users")

    def _check_workload(self, min_prompt_tokens: int | None) -> None:
        from treadle.daemon.loadtest.workloads import WORKLOAD_KINDS, sharing_kind

        if self.workload not in (None, *WORKLOAD_KINDS, "mix"):
            raise InvalidSettingError(f"--workload must be {', '.join(WORKLOAD_KINDS)} or mix")
        if self.replay is not None and (self.workload or min_prompt_tokens):
            raise InvalidSettingError("--replay has no use for --workload or --prompt-tokens")
        if self.prefix_tokens and self.workload_name not in ("shared", "agent", "mix"):
            raise InvalidSettingError("--prefix-tokens needs --workload shared, agent or mix")
        shortest_tokens = min_prompt_tokens or sharing_kind(self.workload_name).prompt_tokens[0]
        if self.prefix_tokens and self.prefix_tokens >= shortest_tokens:
            raise InvalidSettingError(f"--prefix-tokens must be below --prompt-tokens ({shortest_tokens})")
        if self.turns and self.workload_name not in ("turns", "agent", "mix"):
            raise InvalidSettingError("--turns needs --workload turns, agent or mix")

    def _check_experiment(self) -> None:
        if self.share is not None and self.objective is None and not self.sweep:
            raise InvalidSettingError("--share needs --objective")
        if self.share is not None and not 1 < self.share <= 100:
            raise InvalidSettingError("--share is a percentage, above 1 and up to 100")
        if self.sweep_limit and not self.sweep:
            raise InvalidSettingError("--sweep-limit needs --sweep")
        first_load = self.users or self.rate or 1
        if self.highest_sweep_load and self.highest_sweep_load < first_load:
            raise InvalidSettingError("--sweep-limit is below the first load")
        if self.sweep and (self.rounds or self.penalty_cost):
            raise InvalidSettingError("--sweep goes with neither --rounds nor --penalty-cost")
        if self.penalty_cost and self.rate is None and first_load < 2:
            raise InvalidSettingError("--penalty-cost needs --rate, or --users 2 or more")
        if self.penalty_cost and self.workload_name in ("roleplay", "mix"):
            raise InvalidSettingError(f"--penalty-cost needs plain users, and {self.workload_name} has penalties")

    def _check_paths(self) -> None:
        if self.html is not None and not _is_writable(Path(self.html)):
            raise InvalidSettingError(f"cannot write the report to {self.html!r}")
        if self.html and _holds_other_data(Path(self.html)):
            raise InvalidSettingError(f"--html would overwrite {self.html!r}, which is not an HTML page")
        if self.replay == "":
            raise InvalidSettingError("--replay needs a path")


def _is_writable(path: Path) -> bool:
    try:
        if path.exists():
            return not path.is_dir() and os.access(path, os.W_OK)
        return path.parent.is_dir() and os.access(path.parent, os.W_OK)
    except OSError:  # a name that is too long, or a folder that may not be entered
        return False


def _holds_other_data(path: Path) -> bool:
    """Whether a file is there that is neither empty nor an HTML page. This keeps --html off the run's inputs."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_HTML_START)).lower() not in (b"", _HTML_START)
    except OSError:
        return False
