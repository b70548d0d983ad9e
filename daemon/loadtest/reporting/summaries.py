"""Summarises the rounds of an experiment: the spread of each headline figure, and its ratio to a baseline."""

from statistics import median

from treadle.daemon.loadtest.settings import Json

RATES = ("output_tokens_per_second", "requests_per_second")
LATENCIES = ("first_token_ms", "per_token_ms", "gap_ms", "total_ms")
PERCENTILES = ("p50", "p95", "p99")
HEADLINE_NAMES = (*RATES, *(f"{latency}_{percentile}" for latency in LATENCIES for percentile in PERCENTILES))

Headlines = dict[str, float | None]  # one round's figures, by HEADLINE_NAMES


def summarise_rounds(runs: list[Json], first_server_runs: list[Json]) -> Json:
    """A server's `summary`: the spreads over its runs, and how they compare with the first server's."""
    rounds = [_headlines(run) for run in runs]
    baselines = [_headlines(run) for run in first_server_runs]
    return _spreads(rounds) | {"ratio_to_first": _ratio_spreads(rounds, baselines)}


def summarise_penalty_cost(runs: list[Json]) -> Json:
    """A server's `penalty_cost`: how requests with no sampling penalties fared beside others with and without them."""

    def plain_requests_beside(neighbours: str) -> list[Headlines]:
        return [_headlines(run["groups"].get("plain", run)) for run in runs if run["neighbours"] == neighbours]

    beside_plain = plain_requests_beside("plain")
    beside_penalised = plain_requests_beside("penalised")
    return {
        "beside_plain": _spreads(beside_plain),
        "beside_penalised": _spreads(beside_penalised),
        "ratio": _ratio_spreads(beside_penalised, beside_plain),
    }


def _headlines(figures: Json) -> Headlines:
    headlines = {name: figures[name] for name in RATES}
    for latency in LATENCIES:
        distribution = figures[latency]
        for percentile in PERCENTILES:
            headlines[f"{latency}_{percentile}"] = distribution[percentile] if distribution else None
    return headlines


def _spreads(rounds: list[Headlines]) -> Json:
    return {name: _spread([headlines[name] for headlines in rounds]) for name in HEADLINE_NAMES}


def _spread(values: list[float | None]) -> Json | None:
    """The median, least and most of the values that are known."""
    known = [value for value in values if value is not None]
    return {"median": median(known), "min": min(known), "max": max(known)} if known else None


def _ratio_spreads(rounds: list[Headlines], baselines: list[Headlines]) -> Json:
    """The spreads of ratios to a baseline. Each ratio is taken within a round, whose runs are the nearest in time."""
    ratios = [
        {name: _ratio(headlines[name], baseline[name]) for name in HEADLINE_NAMES}
        for headlines, baseline in zip(rounds, baselines, strict=False)  # an interruption may leave one longer
    ]
    return _spreads(ratios)


def _ratio(value: float | None, baseline: float | None) -> float | None:
    return value / baseline if value is not None and baseline else None
