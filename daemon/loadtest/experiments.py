"""Runs, put together into a measurement, a comparison, a sweep or the cost of penalties; and their report."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from treadle import __version__
from treadle.daemon.loadtest.figures import TIMES, is_unreachable, run_figures, spread
from treadle.daemon.loadtest.run import Run, most_connections
from treadle.daemon.loadtest.settings import Json, Load, Objective, Workload
from treadle.daemon.loadtest.sweep import Sweep
from treadle.daemon.loadtest.target import Target
from treadle.daemon.loadtest.warnings import doubts
from treadle.daemon.loadtest.workloads import PENALTIES, Jobs, prepare

JSON_VERSION = 1
TOTALS = ("requests", "completed", "errors", "prompt_tokens", "output_tokens")
ARMS: dict[str | None, Json | None] = {None: None, "plain": {}, "penalised": PENALTIES}
RATES = ("output_tokens_per_second", "requests_per_second")
PERCENTILES = {f"{name}_{at}": (name, at) for name in TIMES for at in ("p50", "p95", "p99")}
SECRET_NAMES = r"(?i).*(api.?key|secret|password|authorization|(access|auth|api).?token).*|key|token"


async def measure(
    url: str, load: Load, workload: Workload, objective: Objective | None = None, api_key: str | None = None
) -> Json:
    """One run, as an item of the report's `runs`."""
    experiment = Experiment([Target(url, api_key)], load, workload, objective)
    await experiment.go()
    return experiment.runs[0]


@dataclass
class Experiment:
    """If `go` is cancelled, `report` tells of what was measured until then."""

    targets: Sequence[Target]
    load: Load
    workload: Workload
    objective: Objective | None = None
    rounds: int = 1
    sweep_limit: float | None = None  # sweeps, up to so many users or requests a second; needs an objective
    penalty_cost: bool = False
    on_tick: Callable[[str, Run], None] = lambda label, run: None
    on_run: Callable[[str, Json], None] = lambda label, figures: None
    runs: list[Json] = field(default_factory=list, init=False)
    _sweeps: list[Sweep] = field(default_factory=list, init=False)
    _started: datetime = field(default_factory=lambda: datetime.now(UTC), init=False)
    _is_whole: bool = field(default=False, init=False)

    async def go(self) -> None:
        async with AsyncExitStack() as stack:
            for target in self.targets:
                await stack.enter_async_context(target.connected())
                await prepare(target, self.workload, self.load.timeout_seconds)
            await (self._sweep(self.sweep_limit) if self.sweep_limit else self._alternate())
        self._is_whole = True

    async def _alternate(self) -> None:
        arms = ("plain", "penalised") if self.penalty_cost else (None,)
        turns = [(server, arm) for server in range(len(self.targets)) for arm in arms]
        for number in range(self.rounds):
            # Every second round goes backwards, so that a machine that drifts favours nobody.
            for server, arm in turns[:: -1 if number % 2 else 1]:
                await self._run(server, self.load, number, arm)

    async def _sweep(self, limit: float) -> None:
        limit = limit if self.load.is_open else min(limit, most_connections())
        self._sweeps = [Sweep(self.load, limit) for _ in self.targets]
        number = 0
        while steps := [(server, load) for server, each in enumerate(self._sweeps) if (load := each.next_load())]:
            for server, load in steps:
                if is_unreachable(run := await self._run(server, load, number)):
                    self._sweeps[server].abandon()
                else:
                    self._sweeps[server].record(load, run["goodput"]["met"])
            number += 1

    async def _run(self, server: int, load: Load, number: int, arm: str | None = None) -> Json:
        target = self.targets[server]
        jobs = Jobs(self.workload, target, 2 * number + (arm == "penalised"), ARMS[arm])
        run = Run(target, load, jobs, self.workload.seed)
        parts = [self._name(server), str(load), self.rounds > 1 and f"round {number + 1}", arm and f"{arm} neighbours"]
        label = ", ".join(part for part in parts if part)
        try:
            await run.go(lambda run: self.on_tick(label, run))
        except asyncio.CancelledError:
            self._keep(run, server, number, arm, label, is_whole=False)
            raise
        self.on_run(label, self._keep(run, server, number, arm, label, is_whole=True))
        return self.runs[-1]

    def _name(self, server: int) -> str:
        urls = [target.url for target in self.targets]  # one gateway may stand for several models
        return urls[server] + f" (server {server + 1})" * (urls.count(urls[server]) > 1)

    def _keep(self, run: Run, server: int, number: int, arm: str | None, label: str, is_whole: bool) -> Json:
        figures = {"label": label, "server": server, "round": number + 1, "neighbours": arm}
        figures |= {"interrupted": not is_whole} | run_figures(run, self.objective)
        self.runs.append(figures | {"warnings": list(doubts(run, figures))})
        return self.runs[-1]

    def report(self) -> Json:
        workload, objective = self.workload, self.objective
        servers = [self._server(index) for index in range(len(self.targets))]
        verdicts = [server["met"] for server in servers]
        limits_ms = {name: round(1000 * each, 9) for name, each in objective.limits.items()} if objective else {}
        mode = "sweep" if self.sweep_limit else "penalty_cost" if self.penalty_cost else "rounds"
        return {
            "version": JSON_VERSION,
            "treadle": __version__,
            "started": self._started.isoformat(timespec="seconds"),
            "mode": mode,
            "interrupted": not self._is_whole,
            "met": False if False in verdicts else None if None in verdicts else True,
            **{name: sum(run[name] for run in self.runs) for name in TOTALS},
            "workload": {
                name: getattr(workload, name)
                for name in ("name", "seed", "prompt_tokens", "output_tokens", "prefix_tokens", "turns")
            }
            | {"extra_body": _without_secrets(workload.extra_body), "burst": self.load.burst},
            "objective": objective and {"limits_ms": limits_ms, "share": round(objective.share, 12)},
            "servers": servers,
            "runs": self.runs,
            "warnings": [f"{self._name(n)}: {text}" for n, each in enumerate(self.targets) for text in each.warnings]
            + [f"{run['label']}: {text}" for run in self.runs for text in run["warnings"]],
        }

    def _server(self, index: int) -> Json:
        runs = [run for run in self.runs if run["server"] == index]
        whole = [run for run in runs if not run["interrupted"]]
        found = self.targets[index].describe() | dict.fromkeys(("met", "summary", "capacity", "penalty_cost"))
        if self.sweep_limit:
            sweep = self._sweeps[index] if self._sweeps else Sweep(self.load, self.sweep_limit)
            unit = "requests/s" if self.load.rate else "users"
            capacity = {"unit": unit, "met": sweep.met, "missed": sweep.missed}
            is_cut = sweep.next_load() is not None or sweep.is_abandoned
            return found | {"met": sweep.met is not None or (None if is_cut else False), "capacity": capacity}
        if self.objective and self._is_whole:  # the requests that an interruption cuts off are the slowest
            good, judged = (sum(run["goodput"][name] for run in runs) for name in ("requests", "judged"))
            found["met"] = self.objective.is_met(good, judged)
        if not self.penalty_cost:
            firsts = [run for run in self.runs if run["server"] == 0 and not run["interrupted"]]
            ratios = _ratios([_headline(run) for run in whole], [_headline(run) for run in firsts])
            return found | {"summary": _spreads(list(map(_headline, whole))) | {"ratio_to_first": ratios}}
        before, after = (
            [_headline(run["groups"].get("plain", run)) for run in whole if run["neighbours"] == arm]
            for arm in ("plain", "penalised")
        )
        cost = {"beside_plain": _spreads(before), "beside_penalised": _spreads(after), "ratio": _ratios(after, before)}
        return found | {"penalty_cost": cost}


def _without_secrets(value: Any) -> Any:
    """Gateways such as LiteLLM take keys in the body."""
    if not isinstance(value, dict):
        return value
    return {name: "[key]" if re.fullmatch(SECRET_NAMES, name) else _without_secrets(v) for name, v in value.items()}


def _headline(figures: Json) -> dict[str, float | None]:
    times = {key: figures[name] and figures[name][at] for key, (name, at) in PERCENTILES.items()}
    return {name: figures[name] for name in RATES} | times


def _spreads(rounds: list[dict[str, float | None]]) -> Json:
    return {name: spread([each[name] for each in rounds]) for name in (*RATES, *PERCENTILES)}


def _ratios(rounds: list[dict[str, float | None]], others: list[dict[str, float | None]]) -> Json:
    """Within each round, since its runs are the nearest in time."""

    def ratio(value: float | None, other: float | None) -> float | None:
        return value / other if value is not None and other else None

    pairs = zip(rounds, others, strict=False)
    return _spreads([{name: ratio(each[name], other[name]) for name in each} for each, other in pairs])
