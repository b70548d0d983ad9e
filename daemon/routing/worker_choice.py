"""Which worker a request goes to: the prefix and the adapters that each has, weighed against its load and its speed.

The router calls `choose_worker` for each waiting request in turn, whenever some worker has a free slot.
"""

from collections.abc import Iterator
from itertools import islice
from math import inf
from typing import NamedTuple

from treadle.daemon.routing.prefix_tracker import PrefillCost, WorkerMask
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.worker_index import WorkerIndex, mask_of
from treadle.daemon.routing.worker_load import WorkerLoad

# Costs are in prompt tokens at the fastest worker's speed.
BUSY_SLOT_TOKENS = 12  # the cost of each request that a worker is running
ANSWER_TOKENS = 64  # the cost of the answer, through which speed counts even for a cached prompt
ADAPTER_LOAD_TOKENS = 96  # the cost of each adapter that a worker would have to load, and perhaps evict another for

DEFAULT_TOKENS_PER_SECOND = 500.0  # the prefill speed that is assumed until any is measured
MAX_CACHE_WAIT_SECONDS = 5.0  # for a slot beside a request's cached prefix, while another worker has one free
MAX_WEIGHED_WORKERS = 8  # of each group of similar workers: the least busy ones


class WorkerChoice(NamedTuple):
    """A worker for a request, and the prompt tokens that it is expected to compute."""

    worker: WorkerLoad
    prefill_tokens: int


def choose_worker(
    routed: RoutedRequest, prefill_costs: list[PrefillCost], candidates: WorkerMask, index: WorkerIndex, now: float
) -> WorkerChoice | None:
    """The candidate on which the request costs least. The candidates have free slots, and there is at least one.

    Returns None if a full worker that has the request's prefix cached is worth waiting for, and notes in the request
    for how long. A request waits like that only once, and never when it resumes.
    """
    cost, choice = _cheapest(routed, prefill_costs, candidates, index)

    best_cached = prefill_costs[0].workers
    may_wait = not routed.is_resumed and routed.waits_until is None
    if may_wait and best_cached & index.full and not best_cached & (1 << choice.worker.id):
        full_cost, _ = _cheapest(routed, prefill_costs, best_cached & index.full, index)
        if full_cost < cost:
            # Computing a prompt again delays every stream beside it.
            delayed_tokens = (cost - full_cost) * (1 + len(choice.worker.running))
            saved_seconds = delayed_tokens / (index.top_speed or DEFAULT_TOKENS_PER_SECOND)
            routed.preferred_workers = best_cached
            routed.waits_until = now + min(saved_seconds, MAX_CACHE_WAIT_SECONDS)
            return None
    return choice


def choose_least_busy(routed: RoutedRequest, index: WorkerIndex) -> WorkerChoice:
    """The available worker with the fewest requests, whatever is cached. A long queue uses it, to fill every slot."""
    return WorkerChoice(next(index.least_busy_first(index.available)), len(routed.request.prompt))


def candidates_after_move(
    routed: RoutedRequest, index: WorkerIndex, is_own_kind_accepting: bool, now: float
) -> WorkerMask:
    """Those of the available workers on which a moved or preempted request may resume now.

    An answer that has begun keeps to its kind of worker while there is one, since only that gives the same bits.
    """
    if now < routed.failover.held_until:
        return 0
    available = index.least_busy_first(index.available)
    if routed.tokens and is_own_kind_accepting:
        available = (worker for worker in available if worker.kind == routed.worker_kind)
    return mask_of(worker for worker in available if routed.failover.may_run_on_worker(worker.suspect is not None))


def _cheapest(
    routed: RoutedRequest, prefill_costs: list[PrefillCost], candidates: WorkerMask, index: WorkerIndex
) -> tuple[float, WorkerChoice]:
    """The lowest cost among the candidates, and the worker that has it. The lowest id wins a tie.

    A group's workers are weighed from the least busy on, until load alone makes them dearer than the best so far.
    """
    adapter_digests = [adapter.packed.digest for adapter in routed.request.adapters]
    best, best_rank = None, (inf, 0)
    for prefill_tokens, group in _similar_workers(prefill_costs, candidates, adapter_digests, index):
        if prefill_tokens + ANSWER_TOKENS > best_rank[0]:
            break
        for worker in islice(index.least_busy_first(group), MAX_WEIGHED_WORKERS):
            tokens = prefill_tokens + BUSY_SLOT_TOKENS * len(worker.running) + ANSWER_TOKENS
            if (tokens, worker.id) > best_rank:
                break
            # A worker shares its steps among prompts, so a backlog delays one by no more than its own length.
            tokens += min(prefill_tokens, worker.backlog_tokens)
            tokens += ADAPTER_LOAD_TOKENS * sum(not worker.has_adapter(digest) for digest in adapter_digests)
            rank = (tokens * index.slowdown(worker), worker.id)
            if rank < best_rank:
                best, best_rank = WorkerChoice(worker, round(prefill_tokens)), rank
    assert best, "there is a candidate"
    return best_rank[0], best


def _similar_workers(
    prefill_costs: list[PrefillCost], candidates: WorkerMask, adapter_digests: list[str], index: WorkerIndex
) -> Iterator[tuple[float, WorkerMask]]:
    """The candidates in groups, each with its prefill's tokens, which never fall from one group to the next.

    A group's workers have cached as much of the prompt. They are also alike in whether they hold the adapters, are slow
    and have a backlog.
    """
    holders, slow, backlogged = index.holders_of(adapter_digests), index.slow, index.backlogged
    conditions = ~slow & ~backlogged, ~slow & backlogged, slow
    for workers, prefill_tokens in prefill_costs:
        for by_adapters in (workers & candidates & holders, workers & candidates & ~holders):
            if by_adapters:
                yield from ((prefill_tokens, by_adapters & alike) for alike in conditions if by_adapters & alike)
        candidates &= ~workers
