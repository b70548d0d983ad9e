"""/metrics, in Prometheus's text form. docs/operations.md lists the names."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from treadle import __version__
from treadle.daemon.deployments.request_metrics import STORE_COUNTERS, LatencyHistogram, RequestMetrics
from treadle.daemon.http.model_choice import models_in_query
from treadle.daemon.http.request_context import CONTEXT, ServerState, registry_of, run_job
from treadle.daemon.http.routes import Route
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.registry.registry import ModelRegistry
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


class _ModelFigures:
    """One model's sums, and the present state of all its pools. While it is being replaced, it has two."""

    def __init__(self, model: RegisteredModel) -> None:
        pools = [instance.pool for instance in model.instances if instance.pool]
        for pool in pools:
            model.metrics.collect(pool)
        self.metrics = model.metrics
        self.status = model.status
        self.workers = [worker for pool in pools for worker in pool.workers]
        self.queued_requests = model.waiting_calls + sum(pool.router.queued_requests for pool in pools)
        self.running_requests = sum(pool.router.running_requests for pool in pools)


class MetricsEndpoint:
    """The handler of /metrics, with what it remembers between scrapes."""

    def __init__(self) -> None:
        self._speeds = WeakKeyDictionary[RequestMetrics, tuple[_SpeedSinceScrape, _SpeedSinceScrape]]()
        self._started_at = int(time.time())  # Collectors date the counters from it.

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Every model's metrics, or with `?model=`, one model's. A daemon with a catalogue labels them by model."""
        registry = registry_of(request)
        models = models_in_query(request)
        families: dict[str, Metric] = {}
        for model in models:
            figures = _ModelFigures(model)
            own_families = [
                *_request_metrics(figures),
                *_worker_metrics(figures),
                *_store_metrics(figures),
                *self._llama_server_metrics(figures),
            ]
            if registry.settings.has_catalogue:
                own_families = [
                    _naming_model(family, model.name) for family in (*own_families, *_load_metrics(figures))
                ]
            for family in own_families:
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        snapshot = _Snapshot([*families.values(), *_daemon_metrics(request[CONTEXT].server, registry)])
        size_bytes = SERIES_BYTES * sum(len(family.samples) for family in snapshot.families)
        body = await run_job(request, size_bytes, lambda: generate_latest(snapshot))
        headers = {"Content-Type": CONTENT_TYPE, "Process-Start-Time-Unix": str(self._started_at)}
        return web.Response(body=body, headers=headers)

    def _llama_server_metrics(self, figures: _ModelFigures) -> Iterator[Metric]:
        """The `llamacpp:` metrics, so that dashboards made for llama-server keep working."""
        metrics = figures.metrics
        cached_tokens = metrics.router_totals["cached_tokens"]
        computed_tokens = metrics.router_totals["prompt_tokens"] - cached_tokens
        prompts, answers = self._speeds.setdefault(metrics, (_SpeedSinceScrape(), _SpeedSinceScrape()))
        prompt_speed = prompts.update(computed_tokens, metrics.prompt_seconds)
        answer_speed = answers.update(metrics.decode_tokens, metrics.generation_seconds)
        steps = metrics.worker_totals["steps"]
        mean_slots = metrics.worker_totals["slot_steps"] / max(1, steps)
        for name, help, value in (
            ("prompt_tokens_total", "Prompt tokens that were not in the cache", computed_tokens),
            ("prompt_tokens_cached_total", "Prompt tokens that were in the cache", cached_tokens),
            ("prompt_seconds_total", "Requests' time on their prompts", metrics.prompt_seconds),
            ("prompt_tokens_seconds", "A prompt's tokens a second, since the last scrape", prompt_speed),
            ("tokens_predicted_total", "Tokens of ended answers", metrics.answer_tokens),
            ("tokens_predicted_seconds_total", "Requests' time on their answers", metrics.generation_seconds),
            ("predicted_tokens_seconds", "An answer's tokens a second, since the last scrape", answer_speed),
            ("requests_processing", "Requests that hold a slot", figures.running_requests),
            ("requests_deferred", "Requests that wait for a slot", figures.queued_requests),
            ("n_tokens_max", "The most tokens that one request has had in the cache", metrics.longest_sequence_tokens),
            ("n_decode_total", "Engine steps", steps),
            ("n_busy_slots_per_decode", "The mean number of running slots in a step", mean_slots),
        ):
            yield _plain(f"llamacpp:{name}", help, value)


def _request_metrics(figures: _ModelFigures) -> Iterator[Metric]:
    metrics = figures.metrics
    totals = metrics.router_totals
    yield _histogram("treadle_queue_seconds", "Waits for a slot", metrics.queue_time)
    yield _histogram(
        "treadle_first_token_seconds", "From joining the queue to the first token", metrics.time_to_first_token
    )
    yield _histogram("treadle_inter_token_seconds", "From each token to the next", metrics.inter_token_latency)
    yield _plain("treadle_page_wait_seconds_total", "Requests' waits for KV pages", metrics.page_wait_seconds)
    outcomes = {(name,): count for name, count in metrics.outcomes.items()}
    yield _labelled("treadle_requests_total", "Requests that have ended", ["outcome"], outcomes)
    yield _plain("treadle_queued_requests", "Requests that wait for a slot", figures.queued_requests)
    yield _plain("treadle_running_requests", "Requests that hold a slot", figures.running_requests)
    yield _plain("treadle_prompt_tokens_total", "Prompt tokens of ended requests", totals["prompt_tokens"])
    yield _plain("treadle_cached_tokens_total", "Prompt tokens that came from the cache", totals["cached_tokens"])
    yield _plain("treadle_generated_tokens_total", "Tokens of answers", metrics.generated_tokens)
    yield _plain("treadle_failovers_total", "Requests moved off a worker", totals["failovers"])


def _worker_metrics(figures: _ModelFigures) -> Iterator[Metric]:
    totals, workers = figures.metrics.worker_totals, figures.workers
    states = Counter(worker.state for worker in workers)
    pages = {}
    for worker in workers:
        status = worker.status
        pages[worker.id, "used"] = status.used_pages
        pages[worker.id, "cached"] = status.cached_pages
        pages[worker.id, "free"] = status.total_pages - status.used_pages - status.cached_pages
    preemptions = totals["preemptions"] + figures.metrics.router_totals["preemptions"]
    ready_slots = sum(worker.status.slots for worker in workers if worker.state == "ready")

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
    yield _plain(
        "treadle_encoded_image_tokens_total",
        "Tokens of images that a vision tower has encoded",
        totals["encoded_image_tokens"],
    )
    yield _plain("treadle_busy_seconds_total", "Workers' time in steps", totals["busy_seconds"])
    yield _plain("treadle_sampling_seconds_total", "Workers' time in sampling", totals["sampling_seconds"])
    yield _plain("treadle_worker_restarts_total", "Workers started in place of others", totals["restarts"])


def _store_metrics(figures: _ModelFigures) -> Iterator[Metric]:
    for name, help in STORE_COUNTERS.items():
        yield _plain(f"treadle_kv_store_{name}_total", help, figures.metrics.worker_totals[name])
    stores = [worker.status.store for worker in figures.workers if worker.status.store]
    sizes = {
        ("ram",): sum(store.ram_bytes for store in stores),
        ("disk",): max((store.disk_bytes for store in stores), default=0),  # Each counts the whole folder.
    }
    yield _labelled("treadle_kv_store_bytes", "What the saved KV pages take", ["tier"], sizes)


def _load_metrics(figures: _ModelFigures) -> Iterator[Metric]:
    yield _plain("treadle_model_loaded", "1 while the model is loaded", 1 if figures.status == "loaded" else 0)
    loads = {(outcome,): count for outcome, count in figures.metrics.loads.items()}
    yield _labelled("treadle_model_loads_total", "Loads of the model that have ended", ["outcome"], loads)


def _daemon_metrics(server: ServerState, registry: ModelRegistry) -> Iterator[Metric]:
    yield _labelled(
        "treadle_http_responses_total", "HTTP calls that have ended", ["route", "status"], server.response_counts
    )
    used = {
        (tenant.name, kind): count
        for tenant in server.keyring.tenants
        for kind, count in (("prompt", tenant.account.prompt_tokens), ("generated", tenant.account.generated_tokens))
        if count
    }
    yield _labelled("treadle_tenant_tokens_total", "Tokens, as a key's limit counts them", ["tenant", "kind"], used)
    is_ready = registry.is_ready and not server.is_draining
    yield _plain("treadle_ready", "1 while /readyz is 200", 1 if is_ready else 0)
    yield _plain("treadle_key_file_stale", "1 while the key file cannot be used", 1 if server.keyring.is_stale else 0)
    yield _plain("treadle_log_dropped_lines_total", "Lines that stderr did not take", dropped_lines())
    yield _labelled("treadle_build_info", "Always 1", ["version"], {(__version__,): 1})


def _naming_model(family: Metric, name: str) -> Metric:
    family.samples = [sample._replace(labels={"model": name} | sample.labels) for sample in family.samples]
    return family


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
    return [Route("GET", "/metrics", MetricsEndpoint().handle, access="admin", logging="polled", model_use="registry")]
