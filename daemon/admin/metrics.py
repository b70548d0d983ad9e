"""/metrics, in Prometheus's text form. docs/operations.md lists the names."""

import time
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
from treadle.daemon.deployments.request_metrics import LatencyHistogram
from treadle.daemon.http.request_context import CONTEXT, ServerState, deployment_of, run_job
from treadle.daemon.http.routes import Route
from treadle.daemon.system.logs import dropped_lines
from treadle.kernels.batch import PAGE_TOKENS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
WORKER_STATES = ("loading", "ready", "silent", "draining", "drained", "failed")
SERIES_BYTES = 80  # about how much of the reply one time series takes


@dataclass(frozen=True, slots=True)
class _Snapshot:
    """A prometheus_client collector of metrics that were read on the event loop, to be formatted off it."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return [*self.families, *PROCESS_COLLECTOR.collect()]


class _SpeedSinceScrape:
    """Tokens a second, between one scrape and the next."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0

    def update(self, total_tokens: float, total_seconds: float) -> float:
        tokens = total_tokens - self._tokens
        seconds = total_seconds - self._seconds
        self._tokens = total_tokens
        self._seconds = total_seconds
        return tokens / seconds if seconds > 0 else 0.0


class MetricsEndpoint:
    """The handler of /metrics, with what it remembers between scrapes."""

    def __init__(self) -> None:
        self._prompt_speed = _SpeedSinceScrape()
        self._answer_speed = _SpeedSinceScrape()
        self._started_at = int(time.time())  # Collectors date the counters from it.

    async def handle(self, request: web.Request) -> web.StreamResponse:
        server = request[CONTEXT].server
        deployment = deployment_of(request)
        deployment.metrics.collect(deployment.pool)
        families = [
            *_request_metrics(server, deployment),
            *_worker_metrics(server, deployment),
            *self._llama_server_metrics(deployment),
        ]
        size_bytes = SERIES_BYTES * sum(len(family.samples) for family in families)
        body = await run_job(request, size_bytes, lambda: generate_latest(_Snapshot(families)))
        headers = {"Content-Type": CONTENT_TYPE, "Process-Start-Time-Unix": str(self._started_at)}
        return web.Response(body=body, headers=headers)

    def _llama_server_metrics(self, deployment: Deployment) -> Iterator[Metric]:
        """The `llamacpp:` metrics, so that dashboards made for llama-server keep working."""
        metrics, router = deployment.metrics, deployment.pool.router
        computed_tokens = router.prompt_tokens - router.cached_tokens
        prompt_speed = self._prompt_speed.update(computed_tokens, metrics.prompt_seconds)
        answer_speed = self._answer_speed.update(metrics.decode_tokens, metrics.generation_seconds)
        steps = metrics.worker_totals["steps"]
        mean_slots = metrics.worker_totals["slot_steps"] / max(1, steps)
        for name, help, value in (
            ("prompt_tokens_total", "Prompt tokens that were not in the cache", computed_tokens),
            ("prompt_tokens_cached_total", "Prompt tokens that were in the cache", router.cached_tokens),
            ("prompt_seconds_total", "Requests' time on their prompts", metrics.prompt_seconds),
            ("prompt_tokens_seconds", "A prompt's tokens a second, since the last scrape", prompt_speed),
            ("tokens_predicted_total", "Tokens of ended answers", metrics.answer_tokens),
            ("tokens_predicted_seconds_total", "Requests' time on their answers", metrics.generation_seconds),
            ("predicted_tokens_seconds", "An answer's tokens a second, since the last scrape", answer_speed),
            ("requests_processing", "Requests that hold a slot", router.running_requests),
            ("requests_deferred", "Requests that wait for a slot", router.queued_requests),
            ("n_tokens_max", "The most tokens that one request has had in the cache", metrics.longest_sequence_tokens),
            ("n_decode_total", "Engine steps", steps),
            ("n_busy_slots_per_decode", "The mean number of running slots in a step", mean_slots),
        ):
            yield _plain(f"llamacpp:{name}", help, value)


def _request_metrics(server: ServerState, deployment: Deployment) -> Iterator[Metric]:
    metrics, router = deployment.metrics, deployment.pool.router
    yield _histogram("treadle_queue_seconds", "Waits for a slot", metrics.queue_time)
    yield _histogram(
        "treadle_first_token_seconds", "From joining the queue to the first token", metrics.time_to_first_token
    )
    yield _histogram("treadle_inter_token_seconds", "From each token to the next", metrics.inter_token_latency)
    outcomes = {(name,): count for name, count in metrics.outcomes.items()}
    yield _labelled("treadle_requests_total", "Requests that have ended", ["outcome"], outcomes)
    yield _labelled(
        "treadle_http_responses_total", "HTTP calls that have ended", ["route", "status"], server.response_counts
    )
    yield _plain("treadle_queued_requests", "Requests that wait for a slot", router.queued_requests)
    yield _plain("treadle_running_requests", "Requests that hold a slot", router.running_requests)
    yield _plain("treadle_prompt_tokens_total", "Prompt tokens of ended requests", router.prompt_tokens)
    yield _plain("treadle_cached_tokens_total", "Prompt tokens that came from the cache", router.cached_tokens)
    yield _plain("treadle_generated_tokens_total", "Tokens of answers", metrics.generated_tokens)
    yield _plain("treadle_failovers_total", "Requests moved off a worker", router.failovers)
    used = {
        (tenant.name, kind): count
        for tenant in server.keyring.tenants
        for kind, count in (("prompt", tenant.account.prompt_tokens), ("generated", tenant.account.generated_tokens))
        if count
    }
    yield _labelled("treadle_tenant_tokens_total", "Tokens, as a key's limit counts them", ["tenant", "kind"], used)


def _worker_metrics(server: ServerState, deployment: Deployment) -> Iterator[Metric]:
    totals, workers = deployment.metrics.worker_totals, deployment.pool.workers
    states = Counter(worker.state for worker in workers)
    pages = {}
    for worker in workers:
        status = worker.status
        pages[worker.id, "used"] = status.used_pages
        pages[worker.id, "cached"] = status.cached_pages
        pages[worker.id, "free"] = status.total_pages - status.used_pages - status.cached_pages
    preemptions = totals["preemptions"] + deployment.pool.router.preemptions
    ready_slots = sum(worker.status.slots for worker in workers if worker.state == "ready")
    is_ready = deployment.pool.router.is_ready and not server.is_draining

    yield _labelled("treadle_workers", "Workers", ["state"], {(name,): states[name] for name in WORKER_STATES})
    yield _labelled(
        "treadle_kv_pages", f"Pages of the KV pools, of {PAGE_TOKENS} tokens each", ["worker", "state"], pages
    )
    yield _plain("treadle_slots", "Slots of the ready workers", ready_slots)
    yield _plain("treadle_computed_tokens_total", "Tokens passed through the model", totals["computed_tokens"])
    yield _plain("treadle_drafted_tokens_total", "Draft tokens of speculation", totals["drafted_tokens"])
    yield _plain("treadle_accepted_tokens_total", "Draft tokens that were accepted", totals["accepted_tokens"])
    yield _plain("treadle_preemptions_total", "Requests set aside for want of slots or pages", preemptions)
    yield _plain(
        "treadle_checkpoint_miss_tokens_total",
        "Cached tokens that were computed again for want of a recurrent state or a window",
        totals["checkpoint_miss_tokens"],
    )
    yield _plain("treadle_busy_seconds_total", "Workers' time in steps", totals["busy_seconds"])
    yield _plain("treadle_sampling_seconds_total", "Workers' time in sampling", totals["sampling_seconds"])
    yield _plain("treadle_worker_restarts_total", "Workers started in place of others", totals["restarts"])
    yield _plain("treadle_ready", "1 while /readyz is 200", 1 if is_ready else 0)
    yield _plain("treadle_key_file_stale", "1 while the key file cannot be used", 1 if server.keyring.is_stale else 0)
    yield _plain("treadle_log_dropped_lines_total", "Lines that stderr did not take", dropped_lines())
    yield _labelled("treadle_build_info", "Always 1", ["version"], {(__version__,): 1})


def _plain(name: str, help: str, value: float) -> Metric:
    return _labelled(name, help, [], {(): value})


def _labelled(name: str, help: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    """A counter if its name ends in _total, or else a gauge. `values` goes by tuples of the labels' values."""
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(name, help, labels=labels)
    for label_values, value in values.items():
        family.add_metric([*map(str, label_values)], value)
    return family


def _histogram(name: str, help: str, histogram: LatencyHistogram) -> Metric:
    buckets = zip((*map(str, histogram.bounds), "+Inf"), accumulate(histogram.counts), strict=True)
    return HistogramMetricFamily(name, help, [*buckets], histogram.total_seconds)


def routes() -> list[Route]:
    """The route, for one server."""
    return [Route("GET", "/metrics", MetricsEndpoint().handle, access="admin", logging="polled")]
