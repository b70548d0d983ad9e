"""Which worker a request goes to: the prefix and the adapters that each has, weighed against its load and its speed.

The router calls `choose_worker` for each waiting request in turn, whenever some worker has a free slot.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from treadle.daemon.routing.prefix_tracker import PrefillCost
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.worker_load import WorkerLoad

# Costs are in prompt tokens at the fastest worker's speed.
BUSY_SLOT_TOKENS = 12  # the cost of each request that a worker is running
ANSWER_TOKENS = 64  # the cost of the answer, through which speed counts even for a cached prompt
ADAPTER_LOAD_TOKENS = 96  # the cost of each adapter that a worker would have to load, and perhaps evict another for

SAME_SPEED_RATIO = 1.5  # Speeds within this ratio differ by their traffic, more likely than by their hardware.
DEFAULT_TOKENS_PER_SECOND = 500.0  # the prefill speed that is assumed until any is measured
PROBE_SECONDS = 60.0  # without a request, after which a slow worker of the fastest one's kind is given one
MAX_CACHE_WAIT_SECONDS = 5.0  # for a slot beside a request's cached prefix, while another worker has one free


class WorkerChoice(NamedTuple):
    """A worker for a request, and the prompt tokens that it is expected to compute."""

    worker: WorkerLoad
    prefill_tokens: int


def choose_worker(
    routed: RoutedRequest,
    prefill_costs: list[PrefillCost],
    candidates: Iterable[WorkerLoad],
    all_workers: Iterable[WorkerLoad],
    top_speed: float,
    now: float,
) -> WorkerChoice | None:
    """The candidate on which the request costs least. The candidates have free slots, and there is at least one.

    Returns None if a full worker that has the request's prefix cached is worth waiting for, and notes in the request
    for how long. A request waits like that only once, and never when it resumes.
    """
    adapter_digests = [adapter.packed.digest for adapter in routed.request.adapters]

    def cost(worker: WorkerLoad) -> float:
        tokens = _prefill_tokens(worker, prefill_costs)
        # A worker shares its steps among prompts, so a backlog delays one by no more than its own length.
        tokens += min(tokens, worker.backlog_tokens) + BUSY_SLOT_TOKENS * len(worker.running) + ANSWER_TOKENS
        tokens += ADAPTER_LOAD_TOKENS * sum(not worker.has_adapter(digest) for digest in adapter_digests)
        speed = worker.tokens_per_second
        is_slow = speed > 0 and speed * SAME_SPEED_RATIO < top_speed and not worker.is_due_for_probe
        return tokens * top_speed / speed if is_slow else tokens

    best = min(candidates, key=lambda worker: (cost(worker), worker.id))

    best_cached = prefill_costs[0].workers
    may_wait = not routed.is_resumed and routed.waits_until is None
    if may_wait and not best_cached & (1 << best.id):
        full_costs = [
            cost(worker)
            for worker in all_workers
            if best_cached & (1 << worker.id) and worker.is_accepting and not worker.free_slots
        ]
        saved_tokens = cost(best) - min(full_costs) if full_costs else 0
        if saved_tokens > 0:
            # Computing a prompt again delays every stream beside it.
            saved_seconds = saved_tokens * (1 + len(best.running)) / (top_speed or DEFAULT_TOKENS_PER_SECOND)
            routed.preferred_workers = best_cached
            routed.waits_until = now + min(saved_seconds, MAX_CACHE_WAIT_SECONDS)
            return None
    return WorkerChoice(best, round(_prefill_tokens(best, prefill_costs)))


def choose_least_busy(routed: RoutedRequest, candidates: Iterable[WorkerLoad]) -> WorkerChoice:
    """The candidate with the fewest requests, whatever is cached. A long queue uses it, to leave no slot empty."""
    return WorkerChoice(min(candidates, key=lambda worker: len(worker.running)), len(routed.request.prompt))


def candidates_after_move(
    routed: RoutedRequest, available: Iterable[WorkerLoad], is_own_kind_accepting: bool, now: float
) -> list[WorkerLoad]:
    """Those of the available workers on which a moved or preempted request may resume now.

    An answer that has begun keeps to its kind of worker while there is one, since only that gives the same bits.
    """
    if now < routed.failover.held_until:
        return []
    if routed.tokens and is_own_kind_accepting:
        available = (worker for worker in available if worker.kind == routed.worker_kind)
    return [worker for worker in available if routed.failover.may_run_on_worker(worker.suspect is not None)]


def compare_speeds(workers: Collection[WorkerLoad], now: float) -> float:
    """Return the top speed, and mark the workers that are due for a "probe": a request that measures their speed.

    Only work measures a speed, so a worker that was slow for a moment must be tried again.
    """
    if not workers:
        return 0.0
    fastest = max(workers, key=lambda worker: worker.tokens_per_second)
    for worker in workers:
        worker.is_due_for_probe = worker.kind == fastest.kind and now - worker.last_leased_at >= PROBE_SECONDS
    return fastest.tokens_per_second


def _prefill_tokens(worker: WorkerLoad, prefill_costs: list[PrefillCost]) -> float:
    worker_bit = 1 << worker.id
    for prefill_cost in prefill_costs:
        if prefill_cost.workers & worker_bit:
            return prefill_cost.tokens
    raise AssertionError("the last set holds every worker")
