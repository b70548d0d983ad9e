"""A run's samples, as the figures of the report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.typing import ArrayLike

from treadle.daemon.loadtest.driver import Sample
from treadle.daemon.loadtest.run import Run
from treadle.daemon.loadtest.settings import Json, Objective

TIME_SLICES = 20
TIMES = ("first_token_ms", "per_token_ms", "gap_ms", "total_ms")


def run_figures(run: Run, objective: Objective | None) -> Json:
    samples, seconds, load = run.samples, run.seconds, run.load
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return {
        "load": str(load),
        "users": None if load.is_open else load.users,
        "rate": load.rate,
        "seconds": seconds,
        "most_in_flight": run.most_in_flight,
        **_figures(samples, seconds),
        "goodput": objective and _goodput(samples, seconds, objective),
        "errors_by_cause": _causes(samples),
        "groups": {name: _figures(groups[name], seconds) for name in sorted(groups)},
        "timeline": _timeline(samples, run.started),
        "harness": {"cpu_share": _ratio(run.cpu_seconds, seconds), "lag_ms": distribution(run.lags)},
    }


def distribution(seconds: ArrayLike) -> Json | None:
    """In milliseconds. Percentiles are interpolated between the two nearest values."""
    values = np.asarray(seconds)
    if not values.size:
        return None
    found = (*np.percentile(values, (50, 95, 99)), values.mean(dtype=np.float64), values.max())
    names = "p50", "p95", "p99", "mean", "max"
    return {name: round(float(value) * 1000, 3) for name, value in zip(names, found, strict=True)}


def spread(values: Sequence[float | None]) -> Json | None:
    known = [value for value in values if value is not None]
    return {"median": median(known), "min": min(known), "max": max(known)} if known else None


def completed(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.outcome == "completed"]


def is_unreachable(run: Json) -> bool:
    return bool(run["requests"] == run["errors_by_cause"].get("connect", {}).get("count"))


def _figures(samples: list[Sample], seconds: float) -> Json:
    outcomes, done = Counter(sample.outcome for sample in samples), completed(samples)
    counted = [sample for sample in done if sample.output_tokens is not None]
    output_tokens = sum(sample.output_tokens or 0 for sample in counted)
    prompt_tokens = sum(sample.prompt_tokens or 0 for sample in counted)
    timed = [sample for sample in done if sample.is_timed]
    times = [sample.times() for sample in timed]
    first, token, total = (
        distribution([value for each in times if (value := each[name]) is not None])
        for name in ("first", "token", "total")
    )
    gaps = distribution(np.frombuffer(b"".join(sample.gaps for sample in timed), np.float32))
    is_unknown = bool(done) and not counted
    return {
        "requests": len(samples),
        "completed": len(done),
        "errors": outcomes["error"],
        "left": outcomes["left"],
        "cancelled": outcomes["cancelled"],
        "without_usage": len(done) - len(counted),
        "wrong_length": sum(sample.has_wrong_length for sample in counted),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(sample.cached_tokens or 0 for sample in counted),
        "output_tokens": output_tokens,
        "requests_per_second": _ratio(len(done), seconds),
        "prompt_tokens_per_second": None if is_unknown else _ratio(prompt_tokens, seconds),
        "output_tokens_per_second": None if is_unknown else _ratio(output_tokens, seconds),
        **dict(zip(TIMES, (first, token, gaps, total), strict=True)),
    }


def _goodput(samples: list[Sample], seconds: float, objective: Objective) -> Json:
    judged = [each for each in samples if each.outcome == "error" or (each.outcome == "completed" and each.is_timed)]
    misses = [_misses(sample, objective) for sample in judged]
    good = [sample for sample, missed in zip(judged, misses, strict=True) if not missed]
    counts = [sample.output_tokens for sample in good if sample.output_tokens is not None]
    return {
        "requests": len(good),
        "judged": len(judged),
        "share": _ratio(len(good), len(judged)),
        "met": objective.is_met(len(good), len(judged)),
        "requests_per_second": _ratio(len(good), seconds),
        "output_tokens_per_second": None if good and not counts else _ratio(sum(counts), seconds),
        "missed_by": dict(Counter(name for missed in misses for name in missed)),
    }


def _misses(sample: Sample, objective: Objective) -> list[str]:
    if sample.outcome == "error":
        return ["error"]
    times = sample.times()
    missed = [name for name, limit in objective.limits.items() if (times[name] or 0) > limit]
    # A request that was cut down was quick only because it was not the one that was meant.
    missed += ["wrong_length"] * sample.has_wrong_length + ["short_prompt"] * (sample.prompt_excess < 0)
    return missed + ["no_usage"] * ("token" in objective.limits and sample.output_tokens is None)


def _causes(samples: list[Sample]) -> Json:
    causes: Json = {}
    for sample in samples:
        if sample.outcome == "error":
            example = sample.message if sample.line is None else f"line {sample.line}: {sample.message}"
            cause = causes.setdefault(sample.cause, {"count": 0, "example": example, "lines": set()})
            cause["count"] += 1
            cause["lines"] |= {sample.line} - {None}
    return {name: cause | {"lines": sorted(cause["lines"])} for name, cause in causes.items()}


def _timeline(samples: list[Sample], started: float) -> list[Json]:
    """By when requests were due. Times that keep rising mean a queue that keeps growing."""
    width = (max((sample.due for sample in samples), default=started) - started) / TIME_SLICES or 1
    slices = defaultdict(list)
    for sample in samples:
        slices[min(int((sample.due - started) / width), TIME_SLICES - 1)].append(sample)
    kept = "requests", "errors", "first_token_ms", "per_token_ms"
    found = {index: _figures(slices[index], 0) for index in sorted(slices)}
    return [{"seconds": index * width} | {name: each[name] for name in kept} for index, each in found.items()]


def _ratio(amount: float, whole: float) -> float | None:
    return amount / whole if whole > 0 else None
