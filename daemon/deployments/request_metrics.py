"""The numbers behind /metrics, as plain sums. prometheus_client's own types would take a lock for every event."""

from bisect import bisect_left
from typing import get_args
from weakref import WeakKeyDictionary

from treadle.daemon.deployments.supervisor import WorkerSupervisor
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.workers.protocol.events import Finish, FinishReason

WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
# The fields of `WorkerStatus` that count up from a worker's start.
WORKER_COUNTERS = (
    "computed_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "steps",
    "slot_steps",
    "preemptions",
    "checkpoint_miss_tokens",
    "encoded_image_tokens",
    "busy_seconds",
    "sampling_seconds",
)
# Likewise those of `StoreStatus`, with their help.
STORE_COUNTERS = {
    "restored_tokens": "Prompt tokens whose KV pages were read from RAM or disk",
    "read_bytes": "Bytes of KV pages that were read from RAM or disk",
    "written_bytes": "Bytes of KV pages that were written to RAM or disk",
    "failed_reads": "Saved KV pages that were damaged or unreadable",
    "failed_writes": "KV pages that the disk did not take",
    "dropped_pages": "KV pages that were evicted before their turn to be saved",
}
ROUTER_COUNTERS = ("prompt_tokens", "cached_tokens", "failovers", "preemptions")


class LatencyHistogram:
    """Counts of durations, in buckets with these upper bounds and one for all that are longer."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.total_seconds = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """Record `count` equal durations that add up to `seconds`."""
        self.counts[bisect_left(self.bounds, seconds / count)] += count
        self.total_seconds += seconds


class RequestMetrics:
    """Sums over one model's requests and workers. They outlast its unloading and its replacement."""

    def __init__(self) -> None:
        self.queue_time = LatencyHistogram(WAIT_BUCKETS)
        self.time_to_first_token = LatencyHistogram(WAIT_BUCKETS)
        self.inter_token_latency = LatencyHistogram(TOKEN_BUCKETS)
        self.generated_tokens = 0
        self.loads = {"loaded": 0, "failed": 0}

        # These count only the requests that have finished.
        self.outcomes = dict.fromkeys((*get_args(FinishReason), "unserved"), 0)
        self.answer_tokens = 0
        self.decode_tokens = 0  # all but each answer's first token, which comes with the prefill
        self.longest_sequence_tokens = 0
        self.page_wait_seconds = 0.0
        self.prompt_seconds = 0.0
        self.generation_seconds = 0.0

        # These count every worker that there has ever been.
        self.worker_totals = dict.fromkeys((*WORKER_COUNTERS, *STORE_COUNTERS, "restarts"), 0.0)
        self.router_totals = dict.fromkeys(ROUTER_COUNTERS, 0.0)
        self._collected = WeakKeyDictionary[WorkerSupervisor | WorkerPool, dict[str, float]]()

    def count_finished(self, routed: RoutedRequest, finish: Finish, now: float) -> None:
        decode_tokens = max(0, len(routed.tokens) - 1)
        self.outcomes["unserved" if routed.is_unserved else finish.reason] += 1
        self.queue_time.add(now - routed.submitted_at if routed.queued_seconds is None else routed.queued_seconds)
        self.answer_tokens += len(routed.tokens)
        self.decode_tokens += decode_tokens
        self.page_wait_seconds += routed.page_wait_seconds
        self.prompt_seconds += finish.prompt_seconds
        self.generation_seconds += finish.generation_seconds
        if routed.lease:
            sequence_tokens = len(routed.request.prompt) + decode_tokens
            self.longest_sequence_tokens = max(self.longest_sequence_tokens, sequence_tokens)

    def collect(self, pool: WorkerPool) -> None:
        """Add to the totals what the router and each worker have counted since the last time.

        Call it often, since a worker's counts die with it, which may be long before the next scrape.
        """
        counts = {name: getattr(pool.router, name) for name in ROUTER_COUNTERS}
        _add_increases(self.router_totals, counts, self._collected.setdefault(pool, {}))
        for worker in pool.workers:
            collected = self._collected.setdefault(worker, {})
            if worker.restarts != collected.get("restarts", 0):  # A new process counts from zero.
                collected.update(dict.fromkeys((*WORKER_COUNTERS, *STORE_COUNTERS), 0.0))
            counts = {name: getattr(worker.status, name) for name in WORKER_COUNTERS} | {"restarts": worker.restarts}
            if store := worker.status.store:
                counts |= {name: getattr(store, name) for name in STORE_COUNTERS}
            _add_increases(self.worker_totals, counts, collected)


def _add_increases(totals: dict[str, float], counts: dict[str, float], collected: dict[str, float]) -> None:
    """Add to `totals` what `counts` have gained over `collected`, and bring that up to date."""
    for name, count in counts.items():
        increase = count - collected.get(name, 0.0)
        if increase > 0:
            totals[name] += increase
            collected[name] = count
