"""A worker as the router knows it: its slots, its load, and the commands that it has yet to be sent."""

from heapq import heappop, heappush

from treadle.daemon.routing.routed_request import RoutedRequest, SlotLease
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest


class WorkerLoad:
    """The router's record of one ready worker: its slots, backlog, speed and unsent commands."""

    def __init__(self, worker_id: int, kind: str, slots: int, now: float) -> None:
        self.id = worker_id
        self.kind = kind  # Workers of one kind give the same tokens and logprobs, bit for bit.
        self.is_accepting = False  # whether it is to get new requests

        self.slots: list[RoutedRequest | None] = [None] * slots
        self.free_slots = list(range(slots))  # a heap
        self.running: dict[int, RoutedRequest] = {}  # the holders of its slots, by request id
        self.suspect: RoutedRequest | None = None  # the running request, if any, that may have killed a worker
        self.backlog_tokens = 0  # the running requests' prompt tokens that it has yet to compute
        self.unconfirmed_cancels: set[int] = set()  # requests that were moved away, which it may still be running

        self.tokens_per_second = 0.0  # its prefill speed; 0 until it is measured
        self.last_leased_at = now
        self.is_due_for_probe = False  # if so, routing ignores its low speed, so that a request measures it again

        self._unsent_submits: list[EngineRequest] = []
        self._unsent_cancels: list[int] = []

    @property
    def is_available(self) -> bool:
        """Whether it can take a request now."""
        return self.is_accepting and bool(self.free_slots) and not self.unconfirmed_cancels

    def lease(self, routed: RoutedRequest, backlog_tokens: int, now: float) -> None:
        """Give a request the lowest free slot, and have it sent."""
        slot = heappop(self.free_slots)
        self.slots[slot] = routed
        self.running[routed.request.id] = routed
        routed.lease = SlotLease(self.id, slot)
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
        del self.running[routed.request.id]
        self.slots[routed.lease.slot] = None
        heappush(self.free_slots, routed.lease.slot)
        self.backlog_tokens -= routed.backlog_tokens
        if self.suspect is routed:
            self.suspect = None

    def cancel(self, request_id: int) -> None:
        self._unsent_cancels.append(request_id)

    def confirm_cancel(self, request_id: int) -> None:
        """Record that the worker has finished a request that was moved away from it."""
        self.unconfirmed_cancels.remove(request_id)
        # An unsent cancellation would hit the request if it came straight back.
        self._unsent_cancels = [other_id for other_id in self._unsent_cancels if other_id != request_id]

    def take_commands(self) -> CommandFrame:
        commands = CommandFrame(tuple(self._unsent_submits), tuple(self._unsent_cancels))
        self._unsent_submits.clear()
        self._unsent_cancels.clear()
        return commands
