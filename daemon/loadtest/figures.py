"""Turns a run's results into the figures of the report: throughput, latency percentiles, goodput and errors."""

from collections import Counter, defaultdict

import numpy as np
from numpy.typing import ArrayLike

from treadle.daemon.loadtest.driver import BenchResult
from treadle.daemon.loadtest.run import LoadRun
from treadle.daemon.loadtest.settings import Json, Objective

TIMELINE_SLICES = 20
TIMELINE_FIGURES = ("requests", "errors", "first_token_ms", "per_token_ms")


def run_figures(run: LoadRun, objective: Objective | None) -> Json:
    """All of a run's figures, as docs/bench.md lists them."""
    groups = defaultdict(list)
    for result in run.results:
        groups[result.group].append(result)
    return {
        "load": str(run.load),
        "users": None if run.load.is_open else run.load.users,
        "rate": run.load.rate,
        "seconds": run.seconds,
        "most_in_flight": run.peak_in_flight,
        **_request_figures(run.results, run.seconds),
        "goodput": _goodput(run.results, run.seconds, objective) if objective else None,
        "errors_by_cause": _errors_by_cause(run.results),
        "groups": {name: _request_figures(groups[name], run.seconds) for name in sorted(groups)},
        "timeline": _timeline(run.results, run.started_at),
        "harness": {
            "cpu_share": _ratio(run.cpu_seconds, run.seconds),
            "lag_ms": _distribution_ms(run.loop_lag_seconds),
        },
    }


def is_unreachable(run: Json) -> bool:
    """Whether every request of a run in the report failed to connect."""
    connect_errors = run["errors_by_cause"].get("connect", {})
    return bool(run["requests"] == connect_errors.get("count"))


def _request_figures(results: list[BenchResult], seconds: float) -> Json:
    """The counts, rates and latencies of some of a run's requests. Tokens and latencies are of the completed ones."""
    outcomes = Counter(result.outcome for result in results)
    completed = [result for result in results if result.outcome == "completed"]
    with_usage = [result for result in completed if result.output_tokens is not None]
    prompt_tokens = sum(result.prompt_tokens or 0 for result in with_usage)
    output_tokens = sum(result.output_tokens or 0 for result in with_usage)
    are_tokens_unknown = bool(completed) and not with_usage
    return {
        "requests": len(results),
        "completed": len(completed),
        "errors": outcomes["error"],
        "left": outcomes["left"],
        "cancelled": outcomes["cancelled"],
        "without_usage": len(completed) - len(with_usage),
        "wrong_length": sum(1 for result in with_usage if result.has_wrong_length),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(result.cached_tokens or 0 for result in with_usage),
        "output_tokens": output_tokens,
        "requests_per_second": _ratio(len(completed), seconds),
        "prompt_tokens_per_second": None if are_tokens_unknown else _ratio(prompt_tokens, seconds),
        "output_tokens_per_second": None if are_tokens_unknown else _ratio(output_tokens, seconds),
        **_latency_figures([result for result in completed if result.is_timed]),
    }


def _latency_figures(results: list[BenchResult]) -> Json:
    """The distribution of each latency. For gaps, it covers every gap, and not only each request's longest."""
    latencies = [result.latencies() for result in results]

    def distribution_of(name: str) -> Json | None:
        values = (latency[name] for latency in latencies)
        return _distribution_ms([value for value in values if value is not None])

    gap_seconds = np.frombuffer(b"".join(result.gap_seconds for result in results), np.float32)
    return {
        "first_token_ms": distribution_of("first"),
        "per_token_ms": distribution_of("token"),
        "gap_ms": _distribution_ms(gap_seconds),
        "total_ms": distribution_of("total"),
    }


def _distribution_ms(seconds: ArrayLike) -> Json | None:
    """The percentiles, mean and maximum of `seconds` [values], in milliseconds. Percentiles are interpolated."""
    values = np.asarray(seconds)
    if not values.size:
        return None
    p50, p95, p99 = np.percentile(values, (50, 95, 99))
    statistics = {"p50": p50, "p95": p95, "p99": p99, "mean": values.mean(dtype=np.float64), "max": values.max()}
    return {name: round(float(value) * 1000, 3) for name, value in statistics.items()}


def _goodput(results: list[BenchResult], seconds: float, objective: Objective) -> Json:
    """The throughput of the requests that succeeded within the objective, and why the others did not."""
    judged = [result for result in results if _is_judged(result)]
    good = []
    missed_by: Counter[str] = Counter()
    for result in judged:
        if reasons := _reasons_for_missing(result, objective):
            missed_by.update(reasons)
        else:
            good.append(result)
    output_tokens = [result.output_tokens for result in good if result.output_tokens is not None]
    are_tokens_unknown = bool(good) and not output_tokens
    return {
        "requests": len(good),
        "judged": len(judged),
        "share": _ratio(len(good), len(judged)),
        "met": objective.is_met(len(good), len(judged)),
        "requests_per_second": _ratio(len(good), seconds),
        "output_tokens_per_second": None if are_tokens_unknown else _ratio(sum(output_tokens), seconds),
        "missed_by": dict(missed_by),
    }


def _is_judged(result: BenchResult) -> bool:
    """Whether a request counts toward the objective: it failed, or it completed at the server's own pace."""
    return result.outcome == "error" or (result.outcome == "completed" and result.is_timed)


def _reasons_for_missing(result: BenchResult, objective: Objective) -> list[str]:
    """Why a request missed the objective. There are none if it met it."""
    if result.outcome == "error":
        return ["error"]
    latencies = result.latencies()
    reasons = [name for name, limit in objective.limits.items() if (latencies[name] or 0) > limit]
    # A request with the wrong answer length or a short prompt may have been quick only for that reason.
    if result.has_wrong_length:
        reasons.append("wrong_length")
    if result.excess_prompt_tokens < 0:
        reasons.append("short_prompt")
    if "token" in objective.limits and result.output_tokens is None:
        reasons.append("no_usage")
    return reasons


def _errors_by_cause(results: list[BenchResult]) -> Json:
    """For each cause of errors: their count, the first one's message, and their lines of the replay file."""
    by_cause = defaultdict(list)
    for result in results:
        if result.outcome == "error":
            by_cause[result.error_cause].append(result)
    return {cause: _summarise_errors(failed) for cause, failed in by_cause.items()}


def _summarise_errors(failed: list[BenchResult]) -> Json:
    first = failed[0]
    where = "" if first.replay_line is None else f"line {first.replay_line}: "
    lines = {result.replay_line for result in failed if result.replay_line is not None}
    return {"count": len(failed), "example": where + first.error_message, "lines": sorted(lines)}


def _timeline(results: list[BenchResult], started_at: float) -> list[Json]:
    """Figures for slices of the run, by when requests were due. Latencies that keep rising mean a growing queue."""
    last_due_at = max((result.due_at for result in results), default=started_at)
    slice_seconds = (last_due_at - started_at) / TIMELINE_SLICES or 1
    slices = defaultdict(list)
    for result in results:
        index = int((result.due_at - started_at) / slice_seconds)
        slices[min(index, TIMELINE_SLICES - 1)].append(result)
    timeline = []
    for index in sorted(slices):
        figures = _request_figures(slices[index], seconds=0)
        timeline.append({"seconds": index * slice_seconds} | {name: figures[name] for name in TIMELINE_FIGURES})
    return timeline


def _ratio(amount: float, whole: float) -> float | None:
    return amount / whole if whole > 0 else None
