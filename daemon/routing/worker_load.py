"""A worker as the router knows it: its slots, its load, and the commands that it has yet to be sent."""

from heapq import heappop, heappush
from typing import NamedTuple

from treadle.daemon.routing.routed_request import RoutedRequest, RunTimes, SlotLease
from treadle.workers.protocol.frames import CommandFrame, PageClaim
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import Holdings


class PageWait(NamedTuple):
    """The wait for KV pages of a request that already has a slot."""

    since: float
    missing_pages: int


class WorkerLoad:
    """The router's record of one ready worker: its slots, backlog, speed and unsent commands."""

    def __init__(self, worker_id: int, kind: str, slots: int, total_pages: int, now: float) -> None:
        self.id = worker_id
        self.kind = kind  # Workers of one kind give the same tokens and logprobs, bit for bit.
        self.is_accepting = False  # whether it is to get new requests

        self.slots: list[RoutedRequest | None] = [None] * slots
        self.free_slots = list(range(slots))  # a heap
        self.running: dict[int, RoutedRequest] = {}  # the holders of its slots, by request id
        self.suspect: RoutedRequest | None = None  # the running request, if any, that may have killed a worker
        self.backlog_tokens = 0  # the running requests' prompt tokens that it has yet to compute
        self.unconfirmed_cancels: set[int] = set()  # requests that were moved away, which it may still be running
        self.unconfirmed_preemptions: set[int] = set()  # requests that it was told to preempt, and still holds

        self.total_pages = total_pages
        self.page_waits: dict[int, PageWait] = {}  # by request id
        self._holdings_at = now  # of its last report
        self.cached_tokens: dict[int, int] = {}  # as in its last `Holdings`, since a lost worker reports no `Finish`
        self.adapters: tuple[str, ...] = ()  # the digests of those that it last reported holding

        self.tokens_per_second = 0.0  # its prefill speed; 0 until it is measured
        self.last_leased_at = now
        self.is_due_for_probe = False  # if so, routing ignores its low speed, so that a request measures it again

        self._unsent_submits: list[EngineRequest] = []
        self._unsent_cancels: list[int] = []
        self._unsent_preemptions: list[int] = []
        self._unsent_claims: list[PageClaim] = []

    @property
    def is_available(self) -> bool:
        """Whether it can take a request now."""
        return self.is_accepting and bool(self.free_slots) and not self.unconfirmed_cancels

    def has_adapter(self, digest: str) -> bool:
        """Whether it holds this adapter, or is about to load it for a request."""
        in_use = (adapter.packed.digest for routed in self.running.values() for adapter in routed.request.adapters)
        return digest in self.adapters or digest in in_use

    def lease(self, routed: RoutedRequest, backlog_tokens: int, now: float) -> None:
        """Give a request the lowest free slot, and have it sent."""
        slot = heappop(self.free_slots)
        self.slots[slot] = routed
        self.running[routed.request.id] = routed
        routed.lease = SlotLease(self.id, slot)
        routed.bill.take_slot()
        routed.begin_stay(self.id, now)
        routed.backlog_tokens = backlog_tokens
        self.backlog_tokens += backlog_tokens
        if routed.failover.is_suspect:
            self.suspect = routed
        self.last_leased_at = now
        self.is_due_for_probe = False
        self._unsent_submits.append(routed.remainder())

    def release(self, routed: RoutedRequest) -> None:
        """Free a request's slot."""
        assert routed.lease
        routed.bill.release_slot()
        del self.running[routed.request.id]
        self.page_waits.pop(routed.request.id, None)
        self.unconfirmed_preemptions.discard(routed.request.id)
        self.slots[routed.lease.slot] = None
        heappush(self.free_slots, routed.lease.slot)
        self.backlog_tokens -= routed.backlog_tokens
        if self.suspect is routed:
            self.suspect = None

    def record_holdings(self, holdings: Holdings, now: float) -> None:
        """Record which of the worker's requests wait for pages, and how far the others' prefills have come."""
        earlier_waits = self.page_waits
        for request_id in earlier_waits:
            self.running[request_id].stays[-1].page_wait_seconds += now - self._holdings_at
        self._holdings_at = now
        self.cached_tokens = holdings.cached_tokens
        self.page_waits = {}
        for request_id, missing_pages in holdings.missing_pages.items():
            if routed := self.running.get(request_id):
                since = earlier_waits[request_id].since if request_id in earlier_waits else now
                self.page_waits[request_id] = PageWait(since, missing_pages)
                routed.run = RunTimes(started_at=now)
        for request_id, prefilled_tokens in holdings.prefilled_tokens.items():
            if routed := self.running.get(request_id):
                routed.record_prefill(prefilled_tokens, now)

    def preempt(self, request_id: int) -> None:
        self.unconfirmed_preemptions.add(request_id)
        self._unsent_preemptions.append(request_id)

    def claim_pages(self, claim: PageClaim, now: float) -> None:
        """Have a claim sent. The request's wait starts again, so the claim is not repeated before it is answered."""
        self.page_waits[claim.request_id] = self.page_waits[claim.request_id]._replace(since=now)
        self._unsent_claims.append(claim)

    def cancel(self, request_id: int) -> None:
        self._unsent_cancels.append(request_id)

    def confirm_cancel(self, request_id: int) -> None:
        """Record that the worker has finished a request that was moved away from it."""
        self.unconfirmed_cancels.remove(request_id)
        # An unsent cancellation would hit the request if it came straight back.
        self._unsent_cancels = [other_id for other_id in self._unsent_cancels if other_id != request_id]

    def take_commands(self) -> CommandFrame:
        preemptions = [request_id for request_id in self._unsent_preemptions if request_id in self.running]
        commands = CommandFrame(
            tuple(self._unsent_submits), tuple(self._unsent_cancels), tuple(preemptions), tuple(self._unsent_claims)
        )
        self._unsent_submits.clear()
        self._unsent_cancels.clear()
        self._unsent_preemptions.clear()
        self._unsent_claims.clear()
        return commands
