"""Who waits, who holds which slot, and where a lost worker's requests go. No I/O.

Every admitted request is either queued or holds one lease, until its sink has had exactly one ending.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import islice
from typing import Literal

from treadle.daemon.routing.fair_queue import FairQueue
from treadle.daemon.routing.prefix_tracker import Prefixes, prefix_keys
from treadle.daemon.routing.routed_request import FATAL_STRIKES, MAX_FRUITLESS_MOVES, RoutedRequest
from treadle.daemon.routing.worker_choice import WorkerLoad, choose, compare_speeds
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest

LOOKAHEAD = 64  # how many requests that wait for another worker may be passed, to fill a free slot

# Who may have caused a worker's end: whoever drained it, none of its requests, those that were new to it, or any.
Blame = Literal["drain", "none", "new", "any"]


class QueueFullError(TreadleError):
    """Every slot is busy and the queue is at its bound."""


class UnavailableError(TreadleError):
    """No worker can serve now, and none is expected soon."""


class Router:
    def __init__(
        self,
        max_queue: int,
        outage_seconds: float,
        queue_seconds: float = float("inf"),
        clock: Callable[[], float] = time.monotonic,
        suspect_seconds: float = 0.0,
    ) -> None:
        """A suspect waits `suspect_seconds` after a death, so as not to be blamed for another of the same moment."""
        self._max_queue, self._outage_seconds, self._queue_seconds = max_queue, outage_seconds, queue_seconds
        self._clock, self._suspect_seconds = clock, suspect_seconds
        self._hosts: dict[int, WorkerLoad] = {}
        self._open: dict[int, WorkerLoad] = {}
        self._open_bits = 0
        self._kinds: Counter[str] = Counter()  # of the hosts that accept requests
        self._fastest = 0.0
        self._tickets: dict[int, RoutedRequest] = {}
        self._queue, self._prefixes = FairQueue(), Prefixes()
        self._due: set[int] = set()  # workers with commands waiting
        self._outage_start: float | None = None
        self._refusal = ""  # why nothing is admitted
        self.failovers = 0  # requests moved off a worker
        self.prompt_tokens = self.cached_tokens = 0  # of the requests that a worker has ended

    @property
    def ready(self) -> bool:
        return self._kinds.total() > 0

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def shortfall(self) -> int:
        """How many more slots are wanted. Where nobody may wait, that is one whenever none is free."""
        return len(self._queue) or int(not self._max_queue and not self._open)

    @property
    def running(self) -> int:
        return len(self._tickets) - len(self._queue)

    @property
    def has_commands(self) -> bool:
        return bool(self._due)

    def slots(self, worker_id: int) -> list[RoutedRequest | None]:
        """Who holds each of a worker's slots; empty unless the worker has joined."""
        host = self._hosts.get(worker_id)
        return list(host.slots) if host else []

    def busy_slots(self, worker_id: int) -> int:
        host = self._hosts.get(worker_id)
        return len(host.leases) if host else 0

    def has_twin(self, worker_id: int) -> bool:
        """Whether another worker that gives the same bits accepts requests."""
        host = self._hosts[worker_id]
        return self._kinds[host.kind] > host.is_accepting

    def submit(self, request: EngineRequest, sink: Callable[[GenerationEvent], None]) -> RoutedRequest:
        if self._refusal:
            raise UnavailableError(self._refusal)
        if self._queue.new >= self._max_queue and not self._open:
            if not (surplus := self._queue.surplus(request.tenant)):
                raise QueueFullError(f"every slot is busy and the queue of {self._max_queue} is full")
            self._give_up(surplus, "the queue is full, and this tenant holds more than its share of it")
        ticket = self._tickets[request.id] = RoutedRequest(request, sink, self._clock(), prefix_keys(request))
        self._queue.add(ticket)
        self._dispatch()
        return ticket

    def cancel(self, request_id: int) -> None:
        """A running request keeps its lease until the worker confirms, so that a worker is never oversubscribed."""
        ticket = self._tickets.get(request_id)
        if ticket is None or ticket.cancelled:
            return
        ticket.cancelled = True
        if ticket.lease is None:
            self._end(ticket, Finish("cancelled"))
        else:
            self._hosts[ticket.lease[0]].cancel.append(request_id)
            self._due.add(ticket.lease[0])

    def join(self, worker_id: int, slots: int, pool_tokens: int, kind: str = "") -> None:
        self._hosts[worker_id] = WorkerLoad(
            worker_id, kind, [None] * slots, is_accepting=False, free_slots=[*range(slots)]
        )
        self._hosts[worker_id].leased_at = self._clock()
        self._prefixes.join(worker_id, pool_tokens)
        self._outage_start, self._refusal = None, ""
        self.accept(worker_id, True)

    def accept(self, worker_id: int, is_accepting: bool) -> None:
        """Whether the worker is to get new requests."""
        if host := self._hosts.get(worker_id):
            self._kinds[host.kind] += is_accepting - host.is_accepting
            host.is_accepting = is_accepting
            self._review(host)
            self._dispatch()

    def deliver(self, worker_id: int, events: Iterable[GenerationEvent], speed: float = 0.0) -> None:
        """`speed` is the worker's own measure of its prompt tokens a second."""
        if not (host := self._hosts.get(worker_id)):
            return
        host.speed, is_changed = speed, False
        for event in events:
            if ticket := host.leases.get(event.request_id):
                is_changed |= self._take(host, ticket, event)
            elif event.finish and event.request_id in host.ghosts:
                host.ghosts.remove(event.request_id)
                # An unsent cancellation would hit the request if it came straight back.
                host.cancel = [each for each in host.cancel if each != event.request_id]
                is_changed = True
        if is_changed:
            self._review(host)
            self._dispatch()

    def evacuate(self, worker_id: int, cause: str, blame: Blame = "none") -> None:
        """Send the worker's requests to the front of the queue, past its bound, to resume where they were."""
        if not (host := self._hosts.get(worker_id)):
            return
        self.accept(worker_id, False)
        tickets = list(host.leases.values())
        # A newcomer is as likely a culprit as the suspect, which then gets one more try.
        is_in_doubt = any(not (each.moves or each.is_proven) for each in tickets)
        for ticket in tickets:
            self._release(host, ticket)
            host.ghosts.add(ticket.request.id)
            host.cancel.append(ticket.request.id)
            self._due.add(worker_id)
            if blame == "any" or (blame == "new" and not ticket.is_proven):
                ticket.strikes, ticket.held_until = ticket.strikes + 1, self._clock() + self._suspect_seconds
            ticket.lease, ticket.events, ticket.waits_until = None, 0, None
            ticket.moves, ticket.moved_at = ticket.moves + 1, self._clock()
            ticket.fruitless_moves += blame != "drain"
            if ticket.cancelled:
                self._end(ticket, Finish("cancelled"))
            elif ticket.strikes >= FATAL_STRIKES + is_in_doubt or ticket.fruitless_moves > MAX_FRUITLESS_MOVES:
                self._end(ticket, Finish("error", f"{ticket.moves} workers died while serving this request: {cause}"))
            else:
                self.failovers += 1
                self._queue.add(ticket)
        self._dispatch()

    def lose(self, worker_id: int, cause: str, blame: Blame = "new") -> None:
        if worker_id in self._hosts:
            self.evacuate(worker_id, cause, blame)
            del self._hosts[worker_id]
            self._prefixes.leave(worker_id)
            self._due.discard(worker_id)

    def tick(self, is_worker_coming: bool = False) -> None:
        """Called several times a second, for whatever has waited long enough."""
        now = self._clock()
        self._fastest = compare_speeds(self._hosts.values(), now)
        for ticket in self._queue.older_than(now - self._queue_seconds):
            self._give_up(ticket, f"no slot came free in {self._queue_seconds:g} seconds")
        self._dispatch()
        if self._hosts or self._refusal:
            return
        if self._outage_start is None:
            self._outage_start = now
        elif now - self._outage_start >= self._outage_seconds and not is_worker_coming:
            self.abandon(f"no worker has been ready for {self._outage_seconds:g} seconds")

    def abandon(self, cause: str) -> None:
        """Forget every worker, end every request with this error, and admit no more until a worker joins."""
        self._refusal, self._open_bits, self._prefixes = cause, 0, Prefixes()
        for table in (self._hosts, self._open, self._kinds, self._due):
            table.clear()
        for ticket in list(self._tickets.values()):
            self._give_up(ticket, cause)

    def take_commands(self) -> dict[int, CommandFrame]:
        """What each worker must be told since the last call."""
        commands = {}
        while self._due:
            host = self._hosts[self._due.pop()]
            commands[host.id] = CommandFrame(tuple(host.submit), tuple(host.cancel))
            host.submit, host.cancel = [], []
        return commands

    def _take(self, host: WorkerLoad, ticket: RoutedRequest, event: GenerationEvent) -> bool:
        """Returns whether the worker can now take a request that it could not before."""
        event = ticket.take(event, self._clock)
        if event.tokens and ticket.backlog_tokens:
            host.backlog_tokens, ticket.backlog_tokens = host.backlog_tokens - ticket.backlog_tokens, 0
        if is_cleared := host.suspect is ticket and not ticket.strikes:
            host.suspect = None
        self._queue.charge(ticket, event.finish.cached_tokens if event.finish else None)
        if event.finish:
            self._release(host, ticket)
            self._prefixes.remember(host.id, prefix_keys(ticket.request, ticket.tokens, ticket.keys))
            self.prompt_tokens += len(ticket.request.prompt)
            self.cached_tokens += event.finish.cached_tokens
            del self._tickets[event.request_id]
        ticket.sink(event)
        return is_cleared or event.finish is not None

    def _review(self, host: WorkerLoad) -> None:
        if host.is_open:
            self._open[host.id], self._open_bits = host, self._open_bits | 1 << host.id
        elif self._open.pop(host.id, None):
            self._open_bits &= ~(1 << host.id)

    def _dispatch(self) -> None:
        while self._open and (match := self._next_match()):
            self._lease(*match)

    def _next_match(self) -> tuple[RoutedRequest, WorkerLoad, int] | None:
        now, is_roomy = self._clock(), self._queue.new <= min(self._max_queue, LOOKAHEAD)
        for ticket in islice(self._queue, len(self._queue) - self._queue.new + LOOKAHEAD):
            if ticket.waits_until and now < ticket.waits_until and not ticket.homes & self._open_bits:
                continue
            candidates: Iterable[WorkerLoad] = self._open.values()
            if ticket.moves:
                if now < ticket.held_until:
                    continue
                kind = ticket.kind if ticket.tokens and self._kinds[ticket.kind] else None
                candidates = [h for h in candidates if kind in (None, h.kind) and not (ticket.strikes and h.suspect)]
            if candidates:
                costs = self._prefixes.costs(ticket.keys, len(ticket.request.prompt))
                if choice := choose(ticket, costs, candidates, self._hosts, self._fastest, now):
                    return ticket, *choice
        # No slot stays empty while the queue is long.
        if is_roomy or not (first := next((each for each in self._queue if not each.moves), None)):
            return None
        return first, min(self._open.values(), key=lambda host: len(host.leases)), len(first.request.prompt)

    def _lease(self, ticket: RoutedRequest, host: WorkerLoad, backlog_tokens: int) -> None:
        self._queue.choose(ticket)
        slot = heappop(host.free_slots)
        host.slots[slot] = host.leases[ticket.request.id] = ticket
        host.submit.append(ticket.remainder())
        host.backlog_tokens += backlog_tokens
        host.leased_at, host.is_on_trial = self._clock(), False
        host.suspect = ticket if ticket.strikes else host.suspect
        ticket.lease, ticket.backlog_tokens = (host.id, slot), backlog_tokens
        ticket.kind = ticket.kind if ticket.tokens else host.kind
        if ticket.queued_seconds is None:
            ticket.queued_seconds = self._clock() - ticket.submitted_at
        self._prefixes.remember(host.id, ticket.keys)
        self._prefixes.use(ticket.keys)
        self._due.add(host.id)
        self._review(host)

    def _release(self, host: WorkerLoad, ticket: RoutedRequest) -> None:
        assert ticket.lease
        del host.leases[ticket.request.id]
        host.slots[ticket.lease[1]] = None
        heappush(host.free_slots, ticket.lease[1])
        host.backlog_tokens -= ticket.backlog_tokens
        host.suspect = None if host.suspect is ticket else host.suspect
        self._prefixes.release(ticket.keys)

    def _give_up(self, ticket: RoutedRequest, cause: str) -> None:
        ticket.unserved = True
        self._end(ticket, Finish("error", cause))

    def _end(self, ticket: RoutedRequest, ending: Finish) -> None:
        del self._tickets[ticket.request.id]
        self._queue.discard(ticket)
        ticket.sink(GenerationEvent(ticket.request.id, finish=ending))
