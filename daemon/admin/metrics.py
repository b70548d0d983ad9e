"""/metrics, in Prometheus's text form. docs/operations.md lists the names."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from aiohttp import web
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from treadle import __version__
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.deployments.request_metrics import Histogram, RequestMetrics
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.http.request_context import CALL, ServerState
from treadle.daemon.system.logs import dropped_lines
from treadle.kernels.backend import PAGE_TOKENS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
WORKER_STATES = ("loading", "ready", "silent", "draining", "drained", "failed")
SERIES_BYTES = 80


@dataclass(frozen=True, slots=True)
class _Snapshot:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return [*self.families, *PROCESS_COLLECTOR.collect()]


async def metrics(service: Deployment, request: web.Request) -> web.StreamResponse:
    site, fleet = request[CALL].site, service.fleet
    site.meter.sample(fleet)
    families = [*_of_requests(site, fleet), *_of_fleet(site, fleet), *_of_llama_server(site.meter, fleet)]
    size_bytes = SERIES_BYTES * sum(len(each.samples) for each in families)
    body = await service.off_loop(size_bytes, lambda: generate_latest(_Snapshot(families)))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})


def _of_requests(site: ServerState, fleet: WorkerPool) -> Iterator[Metric]:
    meter, router = site.meter, fleet.router
    yield _histogram("treadle_queue_seconds", "Waits for a slot", meter.queue)
    yield _histogram("treadle_first_token_seconds", "From joining the queue to the first token", meter.first_token)
    yield _histogram("treadle_inter_token_seconds", "From each token to the next", meter.inter_token)
    outcomes = {(name,): count for name, count in meter.outcomes.items()}
    yield _labelled("treadle_requests_total", "Requests that have ended", "outcome", outcomes)
    yield _labelled("treadle_http_responses_total", "HTTP calls that have ended", "route status", meter.responses)
    yield _plain("treadle_queued_requests", "Requests that wait for a slot", router.queued)
    yield _plain("treadle_running_requests", "Requests that hold a slot", router.running)
    yield _plain("treadle_prompt_tokens_total", "Prompt tokens of ended requests", router.prompt_tokens)
    yield _plain("treadle_cached_tokens_total", "Those of them that came from the cache", router.cached_tokens)
    yield _plain("treadle_generated_tokens_total", "Tokens of answers", meter.generated_tokens)
    yield _plain("treadle_failovers_total", "Requests moved off a worker", router.failovers)
    used = {
        (tenant.name, kind): count
        for tenant in site.keyring.tenants
        for kind, count in (("prompt", tenant.prompt_tokens), ("generated", tenant.generated_tokens))
        if count
    }
    yield _labelled("treadle_tenant_tokens_total", "Tokens, as a key's limit counts them", "tenant kind", used)


def _of_fleet(site: ServerState, fleet: WorkerPool) -> Iterator[Metric]:
    totals, seats = site.meter.workers, fleet.workers
    states = Counter(seat.state for seat in seats)
    pages = {
        (seat.id, state): count
        for seat in seats
        for state, count in (
            ("used", seat.status.used_pages),
            ("cached", seat.status.cached_pages),
            ("free", seat.status.total_pages - seat.status.used_pages - seat.status.cached_pages),
        )
    }
    yield _labelled("treadle_workers", "Workers", "state", {(name,): states[name] for name in WORKER_STATES})
    yield _labelled("treadle_kv_pages", f"Pages of the KV pools, of {PAGE_TOKENS} tokens each", "worker state", pages)
    yield _plain(
        "treadle_slots", "Slots of the ready workers", sum(s.status.slots for s in seats if s.state == "ready")
    )
    yield _plain("treadle_computed_tokens_total", "Tokens passed through the model", totals["computed_tokens"])
    yield _plain("treadle_drafted_tokens_total", "Tokens that speculation guessed", totals["drafted_tokens"])
    yield _plain("treadle_accepted_tokens_total", "Those of them that were right", totals["accepted_tokens"])
    yield _plain("treadle_preemptions_total", "Slots set aside for want of pages", totals["preemptions"])
    yield _plain("treadle_busy_seconds_total", "Workers' time in steps", totals["busy_seconds"])
    yield _plain("treadle_sampling_seconds_total", "The part of it spent sampling", totals["sampling_seconds"])
    yield _plain("treadle_worker_restarts_total", "Workers started in place of others", totals["restarts"])
    yield _plain("treadle_ready", "1 while /readyz is 200", fleet.router.ready and not site.is_draining)
    yield _plain("treadle_key_file_stale", "1 while the key file cannot be used", site.keyring.is_stale)
    yield _plain("treadle_log_dropped_lines_total", "Lines that stderr did not take", dropped_lines())
    yield _labelled("treadle_build_info", "Always 1", "version", {(__version__,): 1})


def _of_llama_server(meter: RequestMetrics, fleet: WorkerPool) -> Iterator[Metric]:
    router = fleet.router
    computed = router.prompt_tokens - router.cached_tokens
    prompt_speed = _speed(meter, "prompt", computed, meter.prompt_seconds)
    answer_speed = _speed(meter, "answer", meter.later_tokens, meter.generation_seconds)
    for name, help, value in (
        ("prompt_tokens_total", "Prompt tokens that were not in the cache", computed),
        ("prompt_tokens_cached_total", "Prompt tokens that were", router.cached_tokens),
        ("prompt_seconds_total", "Requests' time on their prompts", meter.prompt_seconds),
        ("prompt_tokens_seconds", "A prompt's tokens a second, since the last scrape", prompt_speed),
        ("tokens_predicted_total", "Tokens of ended answers", meter.answered_tokens),
        ("tokens_predicted_seconds_total", "Requests' time on those", meter.generation_seconds),
        ("predicted_tokens_seconds", "An answer's tokens a second, since the last scrape", answer_speed),
        ("requests_processing", "Requests that hold a slot", router.running),
        ("requests_deferred", "Requests that wait for one", router.queued),
        ("n_tokens_max", "The most tokens that one request has had in the cache", meter.longest_tokens),
        ("n_decode_total", "Steps", steps := meter.workers["steps"]),
        (
            "n_busy_slots_per_decode",
            "The mean number of running slots in one",
            meter.workers["slot_steps"] / (steps or 1),
        ),
    ):
        yield _plain(f"llamacpp:{name}", help, value)


def _speed(meter: RequestMetrics, name: str, tokens: float, seconds: float) -> float:
    (old_tokens, old_seconds), meter.scraped[name] = meter.scraped.get(name, (0, 0)), (tokens, seconds)
    return (tokens - old_tokens) / (seconds - old_seconds) if seconds > old_seconds else 0.0


def _plain(name: str, help: str, value: float) -> Metric:
    return _labelled(name, help, "", {(): value})


def _labelled(name: str, help: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, help, labels=labels.split())
    for key, value in values.items():
        family.add_metric([*map(str, key)], value)
    return family


def _histogram(name: str, help: str, histogram: Histogram) -> Metric:
    buckets = zip((*map(str, histogram.bounds), "+Inf"), accumulate(histogram.counts), strict=True)
    return HistogramMetricFamily(name, help, [*buckets], histogram.seconds)


ROUTES = (("GET", "/metrics", metrics),)
