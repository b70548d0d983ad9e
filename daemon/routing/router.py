"""The router: who waits, who holds which slot, and where a lost worker's requests go.

Every admitted request is either queued or holds one lease, until its sink has had exactly one finish. The order of the
queue is in fair_queue.py, the choice of a worker in worker_choice.py, and the policies for preemption and for lost
workers in preemption.py and failover.py. What each tenant holds and has used goes into the ledger.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice

from treadle.daemon.accounting.account import Account
from treadle.daemon.accounting.bill import Bill
from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.routing.failover import Blame
from treadle.daemon.routing.fair_queue import FairQueue
from treadle.daemon.routing.preemption import choose_page_claims, choose_slot_victims, is_owed_slot, slot_share
from treadle.daemon.routing.prefix_tracker import PrefixTracker, block_hashes
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.worker_choice import (
    WorkerChoice,
    candidates_after_move,
    choose_least_busy,
    choose_worker,
)
from treadle.daemon.routing.worker_index import WorkerIndex
from treadle.daemon.routing.worker_load import WorkerLoad
from treadle.kernels.batch import pages_for
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import Holdings

LOOKAHEAD_REQUESTS = 64  # how many requests that wait for another worker may be skipped, to fill a free slot


class QueueFullError(TreadleError):
    """Every slot is busy and the queue is at its bound."""


class UnavailableError(TreadleError):
    """No worker can serve now, and none is expected soon."""


class Router:
    """Queues requests, leases them the workers' slots, and passes the workers' events to their sinks.

    It sends nothing itself: after any call, `take_commands` has what the workers must be told.
    `HealthTimeouts` explains the three arguments that are in seconds.
    """

    def __init__(
        self,
        max_queue: int,
        outage_seconds: float,
        queue_seconds: float = float("inf"),
        clock: Callable[[], float] = time.monotonic,
        suspect_hold_seconds: float = 0.0,
        ledger: Ledger | None = None,
    ) -> None:
        self._ledger = ledger or Ledger(clock)
        self._max_queue = max_queue
        self._outage_seconds = outage_seconds
        self._queue_seconds = queue_seconds
        self._clock = clock
        self._suspect_hold_seconds = suspect_hold_seconds

        self._requests: dict[int, RoutedRequest] = {}  # queued or running, by id
        self._tenants: Counter[Account] = Counter()  # how many of `_requests` each tenant has; none is zero
        self._slots_by_tenant: Counter[Account] = Counter()  # which the requests' bills keep
        self._queue = FairQueue()
        self._prefixes = PrefixTracker()

        self._index = WorkerIndex()
        self._workers = self._index.by_id
        self._accepting_by_kind: Counter[str] = Counter()
        self._accepting_slots = 0  # of the workers that accept requests
        self._workers_with_commands: set[int] = set()

        self._outage_since: float | None = None
        self._refusal = ""  # why nothing is admitted, if that is so

        # Counters, for the metrics.
        self.failovers = 0  # requests moved off a worker
        self.preemptions = 0  # requests sent back to the queue, to make room for another tenant
        self.prompt_tokens = 0  # of the requests that a worker has finished
        self.cached_tokens = 0  # of those prompt tokens

    # What others may ask.

    @property
    def is_ready(self) -> bool:
        """Whether any worker accepts requests."""
        return self._accepting_by_kind.total() > 0

    @property
    def queued_requests(self) -> int:
        return len(self._queue)

    @property
    def running_requests(self) -> int:
        return len(self._requests) - len(self._queue)

    @property
    def missing_slots(self) -> int:
        """How many more slots are wanted. With a `max_queue` of 0, that is 1 whenever no slot is free."""
        if self._queue:
            return len(self._queue)
        return 1 if self._max_queue == 0 and not self._index.available else 0

    @property
    def has_commands(self) -> bool:
        return bool(self._workers_with_commands)

    def slots(self, worker_id: int) -> list[RoutedRequest | None]:
        """Who holds each of a worker's slots. It is empty unless the worker has been added."""
        worker = self._workers.get(worker_id)
        return list(worker.slots) if worker else []

    def busy_slots(self, worker_id: int) -> int:
        worker = self._workers.get(worker_id)
        return len(worker.running) if worker else 0

    def place_in_queue(self, requests: Collection[RoutedRequest]) -> int | None:
        """The place, from 1, of the foremost of these requests as the queue stands now. None if none is queued."""
        wanted = set(requests)
        is_owed = partial(is_owed_slot, share_slots=self._share_slots, now=self._clock())
        places = (place for place, routed in enumerate(self._queue.in_order(is_owed), 1) if routed in wanted)
        return next(places, None)

    def has_peer_of_same_kind(self, worker_id: int) -> bool:
        """Whether another worker that gives the same bits accepts requests."""
        worker = self._workers.get(worker_id)
        if worker is None:
            return False
        itself = 1 if worker.is_accepting else 0
        return self._accepting_by_kind[worker.kind] > itself

    # Requests.

    def submit(self, request: EngineRequest, sink: Callable[[GenerationEvent], None]) -> RoutedRequest:
        """Admit a request, whose events then go to `sink`, or raise `QueueFullError` or `UnavailableError`."""
        if self._refusal:
            raise UnavailableError(self._refusal)
        account = self._ledger.account_of(request.tenant)
        if self._queue.new_requests >= self._max_queue and not self._index.available:
            displaced = self._queue.displaced_by(account)
            if displaced is None:
                raise QueueFullError(f"every slot is busy and the queue of {self._max_queue} is full")
            self._finish_unserved(displaced, "the queue is full, and this tenant holds more than its share of it")
        bill = Bill(account, request, self._slots_by_tenant)
        routed = RoutedRequest(request, sink, self._clock(), block_hashes(request), bill)
        self._requests[request.id] = routed
        self._tenants[account] += 1
        self._queue.add_new(routed)
        self._dispatch()
        return routed

    def cancel(self, request_id: int) -> None:
        """End a request early. A running request keeps its slot until its worker confirms, so no slot is used twice."""
        routed = self._requests.get(request_id)
        if routed is None or routed.is_cancelled:
            return
        routed.is_cancelled = True
        if routed.lease is None:
            self._finish(routed, Finish("cancelled"))
        else:
            self._send_cancel(self._workers[routed.lease.worker_id], request_id)

    def fail_all_requests(self, cause: str) -> None:
        """Forget every worker, end every request with this error, and admit no more until a worker is added."""
        self._refusal = cause
        self._prefixes = PrefixTracker()
        for worker in list(self._workers.values()):
            self._ledger.record_pages(worker.id, {})
            for routed in list(worker.running.values()):
                worker.release(routed)
            self._index.remove(worker)
        self._accepting_by_kind.clear()
        self._accepting_slots = 0
        self._workers_with_commands.clear()
        for routed in list(self._requests.values()):
            self._finish_unserved(routed, cause)

    def tick(self, is_worker_loading: bool = False) -> None:
        """Act on whatever has waited long enough. Call it several times a second."""
        now = self._clock()
        self._index.compare_speeds(now)
        for routed in self._queue.queued_by(now - self._queue_seconds):
            self._finish_unserved(routed, f"no slot came free in {self._queue_seconds:g} seconds")
        self._dispatch()
        self._preempt_for_slots(now)
        for worker in self._workers.values():
            self._end_long_page_waits(worker, now)
            for claim in choose_page_claims(worker, now):
                worker.claim_pages(claim, now)
                self._workers_with_commands.add(worker.id)

        if self._workers or self._refusal:
            return
        if self._outage_since is None:
            self._outage_since = now
        elif now - self._outage_since >= self._outage_seconds and not is_worker_loading:
            self.fail_all_requests(f"no worker has been ready for {self._outage_seconds:g} seconds")

    # Workers.

    def add_worker(self, worker_id: int, slots: int, pool_tokens: int, kind: str = "") -> None:
        """Add a worker that is ready. Workers of one `kind` give the same bits."""
        self._index.add(WorkerLoad(worker_id, kind, slots, pages_for(pool_tokens), self._clock()))
        self._prefixes.add_worker(worker_id, pool_tokens)
        self._outage_since = None
        self._refusal = ""
        self.set_accepting(worker_id, True)

    def set_accepting(self, worker_id: int, is_accepting: bool) -> None:
        """Say whether a worker is to get new requests. Its running requests go on either way."""
        worker = self._workers.get(worker_id)
        if worker is None:
            return
        if is_accepting != worker.is_accepting:
            self._accepting_by_kind[worker.kind] += 1 if is_accepting else -1
            self._accepting_slots += len(worker.slots) if is_accepting else -len(worker.slots)
            worker.is_accepting = is_accepting
        self._index.update(worker)
        self._dispatch()

    def take_commands(self) -> dict[int, CommandFrame]:
        """What each worker must be told since the last call, by its id."""
        commands = {}
        while self._workers_with_commands:
            worker_id = self._workers_with_commands.pop()
            commands[worker_id] = self._workers[worker_id].take_commands()
        return commands

    def deliver(self, worker_id: int, events: Iterable[GenerationEvent], speed: float = 0.0) -> None:
        """Pass a worker's events to their sinks. `speed` is its own measure of its prompt tokens a second."""
        worker = self._workers.get(worker_id)
        if worker is None:
            return
        worker.tokens_per_second = speed
        has_more_room = False
        for event in events:
            if routed := worker.running.get(event.request_id):
                has_more_room |= self._deliver_event(worker, routed, event)
            elif event.finish and event.request_id in worker.unconfirmed_cancels:
                worker.confirm_cancel(event.request_id)
                has_more_room = True
        self._index.update(worker)
        if has_more_room:
            self._dispatch()

    def record_adapters(self, worker_id: int, digests: tuple[str, ...]) -> None:
        """Note which adapters a worker holds."""
        if worker := self._workers.get(worker_id):
            self._index.record_adapters(worker, digests)

    def record_holdings(self, worker_id: int, holdings: Holdings) -> None:
        """Record a worker's report of its pages. Call this before `deliver` is given the same frame's events."""
        if worker := self._workers.get(worker_id):
            self._ledger.record_pages(worker_id, holdings.tenant_pages)
            worker.record_holdings(holdings, self._clock())

    def evacuate(self, worker_id: int, cause: str, blame: Blame = "none", passed_over: Collection[int] = ()) -> None:
        """Send a worker's requests to the front of the queue, past its bound, to resume where they were.

        The worker stops accepting requests, and is told to cancel these, in case it is still alive.
        `passed_over` has the ids of those that were still waiting there for their first step.
        """
        worker = self._workers.get(worker_id)
        if worker is None:
            return
        self.set_accepting(worker_id, False)
        moving = [routed for routed in worker.running.values() if routed.failover.may_move(blame)]
        had_newcomer = any(routed.failover.is_newcomer for routed in moving)
        for routed in moving:
            routed.settle_cached_tokens(worker.cached_tokens.get(routed.request.id, 0))
            self._withdraw(worker, routed)
            routed.waits_until = None
            was_passed_over = routed.request.id in passed_over
            routed.failover.record_move(blame, self._clock(), self._suspect_hold_seconds, was_passed_over)
            if routed.is_cancelled:
                self._finish(routed, Finish("cancelled"))
            elif routed.failover.must_fail(blame, had_newcomer):
                detail = f"{routed.failover.moves} workers died while serving this request: {cause}"
                self._finish(routed, Finish("error", detail))
            else:
                self.failovers += 1
                self._queue.add_moved(routed)
        self._dispatch()

    def remove_worker(
        self, worker_id: int, cause: str, blame: Blame = "unproven", passed_over: Collection[int] = ()
    ) -> None:
        """Evacuate a worker that has ended, and forget it."""
        if worker_id not in self._workers:
            return
        self.evacuate(worker_id, cause, blame, passed_over)
        self._index.remove(self._workers[worker_id])
        self._prefixes.remove_worker(worker_id)
        self._ledger.record_pages(worker_id, {})
        self._workers_with_commands.discard(worker_id)

    # Matching requests with slots.

    def _dispatch(self) -> None:
        """Lease free slots to waiting requests, for as long as any can be."""
        while self._index.available and self._queue:
            match = self._next_match()
            if match is None:
                return
            self._lease(*match)

    def _next_match(self) -> tuple[RoutedRequest, WorkerChoice] | None:
        """The first request in the queue that takes one of the free slots, and the worker that it chose."""
        now = self._clock()
        is_owed = partial(is_owed_slot, share_slots=self._share_slots, now=now)
        for routed in islice(self._queue.in_order(is_owed), self._queue.resuming_requests + LOOKAHEAD_REQUESTS):
            is_waiting_for_cache = routed.waits_until is not None and now < routed.waits_until
            if is_waiting_for_cache and not routed.preferred_workers & self._index.available:
                continue
            if choice := self._choose_worker(routed, now):
                return routed, choice

        # No slot stays empty while the queue is long.
        if self._queue.new_requests <= min(self._max_queue, LOOKAHEAD_REQUESTS):
            return None
        first_new = next(routed for routed in self._queue.in_order(is_owed) if not routed.is_resumed)
        return first_new, choose_least_busy(first_new, self._index)

    def _choose_worker(self, routed: RoutedRequest, now: float) -> WorkerChoice | None:
        candidates = self._index.available
        if routed.is_resumed:
            is_own_kind_accepting = self._accepting_by_kind[routed.worker_kind] > 0
            candidates = candidates_after_move(routed, self._index, is_own_kind_accepting, now)
        if not candidates:
            return None
        prefill_costs = self._prefixes.prefill_costs(routed.block_hashes, len(routed.request.prompt))
        return choose_worker(routed, prefill_costs, candidates, self._index, now)

    def _lease(self, routed: RoutedRequest, choice: WorkerChoice) -> None:
        now = self._clock()
        worker = choice.worker
        self._queue.take(routed)
        worker.lease(routed, choice.prefill_tokens, now)
        if not routed.tokens:
            routed.worker_kind = worker.kind
        if routed.queued_seconds is None:
            routed.queued_seconds = now - routed.submitted_at
        self._prefixes.remember(worker.id, routed.block_hashes)
        self._prefixes.acquire(routed.block_hashes)
        self._workers_with_commands.add(worker.id)
        self._index.update(worker)

    def _release(self, worker: WorkerLoad, routed: RoutedRequest) -> None:
        worker.release(routed)
        self._prefixes.release(routed.block_hashes)

    def _withdraw(self, worker: WorkerLoad, routed: RoutedRequest) -> None:
        """Take a request off its worker without waiting for the worker, whose further events for it are ignored."""
        self._release(worker, routed)
        worker.unconfirmed_cancels.add(routed.request.id)
        self._send_cancel(worker, routed.request.id)
        routed.lease = None
        self._index.update(worker)

    # Fair shares.

    @property
    def _share_slots(self) -> int:
        return slot_share(self._accepting_slots, len(self._tenants))

    def _preempt_for_slots(self, now: float) -> None:
        """Have slots freed for the tenants that are owed them, unless some are free or about to be."""
        if not self._queue or self._index.available:
            return
        workers = [worker for worker in self._workers.values() if worker.is_accepting]
        if any(worker.unconfirmed_preemptions for worker in workers):
            return
        for claimant, victim in choose_slot_victims(self._queue.lines(), workers, self._share_slots, now):
            assert victim.lease
            claimant.waits_until = now  # It takes the slot that comes free, wherever its prefix is cached.
            self._workers[victim.lease.worker_id].preempt(victim.request.id)
            self._workers_with_commands.add(victim.lease.worker_id)

    def _end_long_page_waits(self, worker: WorkerLoad, now: float) -> None:
        """End the requests that have a slot, but have been waiting to begin for as long as the queue allows."""
        for request_id in list(worker.page_waits):
            routed = worker.running[request_id]
            is_overdue = now - routed.queued_at >= self._queue_seconds
            if is_overdue and not routed.has_begun and not routed.is_cancelled:
                self._withdraw(worker, routed)
                self._finish_unserved(routed, f"no room came free in the KV cache in {self._queue_seconds:g} seconds")

    # Events and finishes.

    def _deliver_event(self, worker: WorkerLoad, routed: RoutedRequest, event: GenerationEvent) -> bool:
        """Pass on one event. Returns whether the worker can now take a request that it could not before."""
        is_leaving = event.finish is not None
        event = routed.record(event, self._clock)
        if event.tokens and routed.backlog_tokens:  # Its prefill is over.
            worker.backlog_tokens -= routed.backlog_tokens
            routed.backlog_tokens = 0
        is_suspect_cleared = worker.suspect is routed and not routed.failover.is_suspect
        if is_suspect_cleared:
            worker.suspect = None
        if is_leaving:
            self._release(worker, routed)
            self._prefixes.remember(worker.id, block_hashes(routed.request, routed.tokens, routed.block_hashes))
        if event.finish:
            self.prompt_tokens += len(routed.request.prompt)
            self.cached_tokens += event.finish.cached_tokens
            self._forget(routed, event.finish)
        elif is_leaving:
            self._requeue_preempted(routed, event)
            return True
        routed.sink(event)
        return is_suspect_cleared or is_leaving

    def _requeue_preempted(self, routed: RoutedRequest, last_event: GenerationEvent) -> None:
        if last_event.tokens or last_event.progress:
            routed.sink(last_event)
        routed.lease = None
        routed.waits_until = None
        if routed.is_cancelled:
            self._finish(routed, Finish("cancelled"))
        else:
            self.preemptions += 1
            self._queue.add_preempted(routed)

    def _send_cancel(self, worker: WorkerLoad, request_id: int) -> None:
        worker.cancel(request_id)
        self._workers_with_commands.add(worker.id)

    def _finish_unserved(self, routed: RoutedRequest, cause: str) -> None:
        routed.is_unserved = True
        self._finish(routed, Finish("error", cause))

    def _finish(self, routed: RoutedRequest, finish: Finish) -> None:
        """End a request for which no worker will report a finish."""
        self._forget(routed, finish)
        self._queue.discard(routed)
        routed.sink(GenerationEvent(routed.request.id, finish=finish))

    def _forget(self, routed: RoutedRequest, finish: Finish) -> None:
        """Remove a request that has ended, and make its charge final."""
        del self._requests[routed.request.id]
        routed.bill.close(routed.cached_tokens or finish.cached_tokens)
        self._tenants[routed.account] -= 1
        if not self._tenants[routed.account]:
            del self._tenants[routed.account]
