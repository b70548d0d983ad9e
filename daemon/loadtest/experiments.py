"""Puts runs together into an experiment: a measurement, a comparison of servers, a sweep or the cost of penalties."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from treadle import __version__
from treadle.daemon.loadtest.bottleneck import find_bottleneck
from treadle.daemon.loadtest.figures import is_unreachable, run_figures
from treadle.daemon.loadtest.reporting.summaries import summarise_penalty_cost, summarise_rounds
from treadle.daemon.loadtest.run import LoadRun, max_connections
from treadle.daemon.loadtest.settings import Json, Load, Objective, Workload
from treadle.daemon.loadtest.sweep import CapacitySweep
from treadle.daemon.loadtest.target import TargetServer
from treadle.daemon.loadtest.warnings import run_warnings
from treadle.daemon.loadtest.workloads import PENALTY_FIELDS, RequestGenerator, prepare_target

JSON_VERSION = 1
SUMMED_FIGURES = ("requests", "completed", "errors", "prompt_tokens", "output_tokens")
# To find the cost of penalties, plain requests are timed beside neighbours of each of these two kinds.
NEIGHBOUR_FIELDS: dict[str, Json] = {"plain": {}, "penalised": PENALTY_FIELDS}
SECRET_FIELD_PATTERN = r"(?i).*(api.?key|secret|password|authorization|(access|auth|api).?token).*|key|token"


async def measure(
    url: str, load: Load, workload: Workload, objective: Objective | None = None, api_key: str | None = None
) -> Json:
    """Makes one run against one server, and returns it as an item of the report's `runs`."""
    experiment = Experiment([TargetServer(url, api_key)], load, workload, objective)
    await experiment.execute()
    return experiment.runs[0]


class _PlannedRun(NamedTuple):
    """Which run of an experiment to make."""

    server_index: int
    load: Load
    round_index: int
    neighbours: str | None = None  # a key of NEIGHBOUR_FIELDS, if the cost of penalties is being measured

    @property
    def run_id(self) -> int:
        """Seeds the prompts' words. The servers of a round share it, and a server never has the same one twice."""
        return 2 * self.round_index + (1 if self.neighbours == "penalised" else 0)


@dataclass
class Experiment:
    """All the runs of one `treadle bench`. If `execute` is cancelled, `report` has what was measured until then."""

    targets: Sequence[TargetServer]
    load: Load
    workload: Workload
    objective: Objective | None = None
    rounds: int = 1
    sweep_limit: float | None = None  # sweeps, up to so many users or requests a second; needs an objective
    penalty_cost: bool = False
    on_tick: Callable[[str, LoadRun], None] = lambda label, run: None
    on_run_end: Callable[[str, Json], None] = lambda label, figures: None
    runs: list[Json] = field(default_factory=list, init=False)  # as the report has them
    _sweeps: list[CapacitySweep] = field(default_factory=list, init=False)  # one for each server
    _started_at: datetime = field(default_factory=lambda: datetime.now(UTC), init=False)
    _is_finished: bool = field(default=False, init=False)

    async def execute(self) -> None:
        """Probes each server, and then makes all the runs, one at a time."""
        async with AsyncExitStack() as stack:
            for target in self.targets:
                await stack.enter_async_context(target.connected())
                await prepare_target(target, self.workload, self.load.timeout_seconds)
            if self.sweep_limit:
                await self._run_sweeps(self.sweep_limit)
            else:
                await self._run_rounds()
        self._is_finished = True

    def report(self) -> Json:
        """The whole report, as `--json` prints it."""
        servers = [self._server_report(index) for index in range(len(self.targets))]
        return {
            "version": JSON_VERSION,
            "treadle": __version__,
            "started": self._started_at.isoformat(timespec="seconds"),
            "mode": self._mode(),
            "interrupted": not self._is_finished,
            "met": _overall_verdict([server["met"] for server in servers]),
            **{name: sum(run[name] for run in self.runs) for name in SUMMED_FIGURES},
            "workload": _describe_workload(self.workload, self.load),
            "objective": _describe_objective(self.objective) if self.objective else None,
            "servers": servers,
            "runs": self.runs,
            "warnings": self._warnings(),
        }

    async def _run_rounds(self) -> None:
        neighbour_kinds = list(NEIGHBOUR_FIELDS) if self.penalty_cost else [None]
        for round_index in range(self.rounds):
            plans = [
                _PlannedRun(server_index, self.load, round_index, neighbours)
                for server_index in range(len(self.targets))
                for neighbours in neighbour_kinds
            ]
            if round_index % 2 == 1:
                plans.reverse()  # so that a machine whose speed drifts favours nobody
            for plan in plans:
                await self._run(plan)

    async def _run_sweeps(self, max_level: float) -> None:
        """Takes one step of each server's sweep in every round, until all of them are over."""
        if not self.load.is_open:
            max_level = min(max_level, max_connections())
        self._sweeps = [CapacitySweep(self.load, max_level) for _ in self.targets]
        round_index = 0
        while any(sweep.next_load() for sweep in self._sweeps):
            for server_index, sweep in enumerate(self._sweeps):
                load = sweep.next_load()
                if load is None:
                    continue
                figures = await self._run(_PlannedRun(server_index, load, round_index))
                if is_unreachable(figures):
                    sweep.abandon()
                else:
                    sweep.record(load, figures["goodput"]["met"])
            round_index += 1

    async def _run(self, plan: _PlannedRun) -> Json:
        """Makes one run, and returns its figures. They are added to `runs` even if it is cancelled."""
        target = self.targets[plan.server_index]
        neighbour_fields = NEIGHBOUR_FIELDS[plan.neighbours] if plan.neighbours else None
        requests = RequestGenerator(self.workload, target, plan.run_id, neighbour_fields)
        run = LoadRun(target, plan.load, requests, self.workload.seed)
        label = self._label(plan)
        totals_before = await target.time_totals()
        try:
            await run.execute(lambda run: self.on_tick(label, run))
        except asyncio.CancelledError:
            self._record(run, plan, is_interrupted=True)
            raise
        figures = self._record(run, plan, is_interrupted=False)
        if totals_before and (totals_after := await target.time_totals()):
            figures["bottleneck"] = find_bottleneck(totals_before, totals_after)
        self.on_run_end(label, figures)
        return figures

    def _record(self, run: LoadRun, plan: _PlannedRun, is_interrupted: bool) -> Json:
        figures = {
            "label": self._label(plan),
            "server": plan.server_index,
            "round": plan.round_index + 1,
            "neighbours": plan.neighbours,
            "interrupted": is_interrupted,
            "bottleneck": None,
            **run_figures(run, self.objective),
        }
        figures["warnings"] = list(run_warnings(run, figures))
        self.runs.append(figures)
        return figures

    def _label(self, plan: _PlannedRun) -> str:
        parts = [self._server_label(plan.server_index), str(plan.load)]
        if self.rounds > 1:
            parts.append(f"round {plan.round_index + 1}")
        if plan.neighbours:
            parts.append(f"{plan.neighbours} neighbours")
        return ", ".join(parts)

    def _server_label(self, server_index: int) -> str:
        """A server's URL, with its number if the URL is not unique: one gateway may stand for several models."""
        urls = [target.url for target in self.targets]
        url = urls[server_index]
        return url if urls.count(url) == 1 else f"{url} (server {server_index + 1})"

    def _mode(self) -> str:
        if self.sweep_limit:
            return "sweep"
        return "penalty_cost" if self.penalty_cost else "rounds"

    def _warnings(self) -> list[str]:
        warnings = []
        for index, target in enumerate(self.targets):
            warnings += [f"{self._server_label(index)}: {text}" for text in target.warnings]
        for run in self.runs:
            warnings += [f"{run['label']}: {text}" for text in run["warnings"]]
        return warnings

    def _server_report(self, server_index: int) -> Json:
        """An item of the report's `servers`. Of `summary`, `capacity` and `penalty_cost`, the mode fills in one."""
        report = self.targets[server_index].describe() | dict.fromkeys(("met", "summary", "capacity", "penalty_cost"))
        if self.sweep_limit:
            sweep = self._sweeps[server_index] if self._sweeps else CapacitySweep(self.load, self.sweep_limit)
            unit = "requests/s" if self.load.rate else "users"
            report["met"] = _sweep_verdict(sweep)
            report["capacity"] = {"unit": unit, "met": sweep.highest_met, "missed": sweep.lowest_missed}
            return report
        if self.objective and self._is_finished:  # the requests that an interruption cuts off are the slowest
            goodputs = [run["goodput"] for run in self._finished_runs(server_index)]
            good = sum(goodput["requests"] for goodput in goodputs)
            judged = sum(goodput["judged"] for goodput in goodputs)
            report["met"] = self.objective.is_met(good, judged)
        if self.penalty_cost:
            report["penalty_cost"] = summarise_penalty_cost(self._finished_runs(server_index))
        else:
            report["summary"] = summarise_rounds(self._finished_runs(server_index), self._finished_runs(0))
        return report

    def _finished_runs(self, server_index: int) -> list[Json]:
        return [run for run in self.runs if run["server"] == server_index and not run["interrupted"]]


def _sweep_verdict(sweep: CapacitySweep) -> bool | None:
    """Whether any load met the objective, or None if the search was cut short before one did."""
    if sweep.highest_met is not None:
        return True
    was_cut_short = sweep.is_abandoned or sweep.next_load() is not None
    return None if was_cut_short else False


def _overall_verdict(verdicts: list[bool | None]) -> bool | None:
    """False if any server missed the objective, or else None if any has no verdict."""
    if False in verdicts:
        return False
    return None if None in verdicts else True


def _describe_workload(workload: Workload, load: Load) -> Json:
    return {
        "name": workload.name,
        "seed": workload.seed,
        "prompt_tokens": workload.prompt_tokens,
        "output_tokens": workload.output_tokens,
        "prefix_tokens": workload.prefix_tokens,
        "turns": workload.turns,
        "extra_body": _redact_secrets(workload.extra_body),
        "burst": load.burst,
        "think_seconds": load.think_seconds,
    }


def _describe_objective(objective: Objective) -> Json:
    limits_ms = {name: round(1000 * seconds, 9) for name, seconds in objective.limits.items()}
    return {"limits_ms": limits_ms, "share": round(objective.share, 12)}


def _redact_secrets(value: Any) -> Any:
    """Hides the fields whose names suggest a secret, since gateways such as LiteLLM take keys in the body."""
    if not isinstance(value, dict):
        return value
    return {
        name: "[key]" if re.fullmatch(SECRET_FIELD_PATTERN, name) else _redact_secrets(inner)
        for name, inner in value.items()
    }
