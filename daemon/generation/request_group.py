"""The engine requests of one call, from their admission to their answers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Self

import msgspec

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.generation.caller import Caller
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.errors import InputError, TreadleError
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

# How soon a group that has begun tries again, when the queue is full or its tenant's tokens are used up.
RETRY_SECONDS = 0.05
NO_SLOT = -1

# A request's index in its group, and one of its events.
IndexedEvent = tuple[int, GenerationEvent]
# Is offered a request's index and a plain event: one with no logprobs, progress or finish. Returns if it took it.
EventShortcut = Callable[[int, GenerationEvent], bool]


class GenerationError(TreadleError):
    """A worker could not finish a valid request."""


@dataclass(frozen=True, slots=True)
class Answer:
    """One request of a group, once it has finished."""

    index: int  # in its group
    request: EngineRequest
    event: GenerationEvent  # all of its events, joined
    finish: Finish
    slot_id: int  # as /slots numbers them, or `NO_SLOT` if it never had one


@dataclass(slots=True)
class _Received:
    """What one request has reported. The router keeps its tokens, so of a plain event only the text stays here."""

    index: int  # in its group
    texts: list[str] = field(default_factory=list)
    detailed_events: list[GenerationEvent] = field(default_factory=list)  # those that are not plain
    last_token_at: float = 0.0

    def joined(self, routed: RoutedRequest) -> GenerationEvent:
        """All its events as one, once it has finished."""
        return msgspec.structs.replace(
            GenerationEvent.joined(self.detailed_events),
            tokens=tuple(routed.tokens),
            text="".join(self.texts),
            sampler_state=routed.sampler_state,
        )


class RequestGroup:
    """Submits one call's requests to the router, and gathers their events.

    Entering the `with` block submits the first `max_running` of them. Each later one joins the back of the queue when
    an earlier one finishes, so that other callers get their turn. Leaving the block cancels what has not finished, and
    a client's disconnect leaves it too, since that cancels the handler.

    Every request passes here, so this is where it gets its tenant, keeps to that tenant's limits, and is counted.
    Receiving an event never waits for the client: the context's size bounds how many can pile up.
    """

    def __init__(
        self,
        deployment: Deployment,
        caller: Caller,
        requests: list[EngineRequest],
        *,
        max_running: int,
        is_streamed: bool,
        shutdown: asyncio.Event,
    ) -> None:
        self.answers: list[Answer] = []  # so far, in the order in which they finished
        self._deployment = deployment
        self._metrics = deployment.metrics
        self._caller = caller
        self._account = caller.tenant.account
        self._requests = requests
        self._max_running = max_running
        self._is_streamed = is_streamed
        self._shutdown = shutdown

        # These go by the request's index.
        self._submitted: list[RoutedRequest] = []
        self._received = [_Received(index) for index in range(len(requests))]
        self._unread: dict[int, list[GenerationEvent]] = {}  # no list is empty

        self._finished_count = 0
        self._reserved_count = 0  # how many of its tenant's concurrent requests the group holds
        self._wakeup = asyncio.Event()
        self._shortcut: EventShortcut | None = None  # only while `next_events` waits
        self._retry_timer: asyncio.TimerHandle | None = None
        self._is_stopped = False

    def __enter__(self) -> Self:
        self._reserved_count = self._account.reserve_requests(min(self._max_running, len(self._requests)))
        try:
            self._submit_more()
        except TreadleError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel_all()
        self._release_reservations(keep=0)

    @property
    def is_done(self) -> bool:
        return len(self.answers) == len(self._requests)

    async def next_events(self, shortcut: EventShortcut | None = None) -> list[IndexedEvent]:
        """Wait for events, and return each request's unread events joined into one. `wake` may give an empty list.

        Until it declines one, `shortcut` gets plain events instead, and the caller's task sleeps on. A group that is
        not streamed gives only each request's last event.
        """
        if len(self._submitted) < len(self._requests):
            self._submit_or_retry_later()
        self._shortcut = shortcut
        try:
            await self._wakeup.wait()
        finally:
            self._shortcut = None
        self._wakeup.clear()
        unread, self._unread = self._unread, {}
        return [(index, GenerationEvent.joined(events)) for index, events in unread.items()]

    def collect_answers(self, events: list[IndexedEvent]) -> list[Answer]:
        """The answers that these events complete. Raises a request's failure, if one has failed."""
        answers = [self._answer(index, event.finish) for index, event in events if event.finish]
        self.answers += answers
        return answers

    async def all_answers(self) -> list[Answer]:
        """Wait for every answer, and return them in the order of the requests."""
        while not self.is_done:
            self.collect_answers(await self.next_events())
        return sorted(self.answers, key=lambda answer: answer.index)

    def text_so_far(self, index: int) -> str:
        return "".join(self._received[index].texts)

    def stop(self) -> None:
        """End the requests early, as an empty stop string would. What they have so far is their answer."""
        self._is_stopped = True
        self.wake()
        self._cancel_all()

    def wake(self) -> None:
        """Make `next_events` return, with no events if need be."""
        self._wakeup.set()

    def _submit_more(self) -> bool:
        """Submit the requests that have a reservation. Returns False if the tenant's tokens ran out first."""
        is_ending = self._is_stopped or self._shutdown.is_set()  # An ending group skips the rate limit's wait.
        for request in self._requests[len(self._submitted) : self._finished_count + self._reserved_count]:
            if self._account.wait_seconds() and not is_ending:
                return False
            request = replace(
                request,
                tenant=self._account.name,
                cache_owner=self._caller.tenant.cache_owner,
                cache_salt=self._caller.forwarding_digest + request.cache_salt,
                is_streamed=self._is_streamed,
            )
            routed = self._deployment.pool.submit(request, partial(self._receive, self._received[len(self._submitted)]))
            routed.call_id = self._caller.request_id
            self._submitted.append(routed)
            self._caller.requests.append(routed)
            if self._is_stopped:
                self._deployment.pool.cancel(request.id)
        return True

    def _submit_or_retry_later(self) -> None:
        """Submit more requests, and set a timer to try again if no finish is due to wake the group.

        A full queue or a rate limit refuses a group only in `__enter__`. Here the group has begun, so it waits.
        """
        try:
            will_be_woken = self._submit_more()
        except QueueFullError:
            will_be_woken = self._finished_count < len(self._submitted)
        if not will_be_woken:
            if self._retry_timer:
                self._retry_timer.cancel()
            self._retry_timer = asyncio.get_running_loop().call_later(RETRY_SECONDS, self.wake)

    def _cancel_all(self) -> None:
        for routed in reversed(self._submitted):
            self._deployment.pool.cancel(routed.request.id)

    def _release_reservations(self, keep: int) -> None:
        released = max(0, self._reserved_count - keep)
        self._account.release_requests(released)
        self._reserved_count -= released

    def _receive(self, received: _Received, event: GenerationEvent) -> None:
        """Take an event from the router."""
        index = received.index
        received.texts.append(event.text)
        if token_count := len(event.tokens):
            now = monotonic()
            if received.last_token_at:
                pause_seconds = now - received.last_token_at
                self._metrics.inter_token_latency.add(pause_seconds, token_count)
                if pause_seconds > self._caller.longest_pause_seconds:
                    self._caller.longest_pause_seconds = pause_seconds
            else:
                self._count_first_token(self._submitted[index], now)
            received.last_token_at = now
            self._metrics.generated_tokens += token_count
        if event.finish or event.logprobs or event.progress:
            received.detailed_events.append(event)
        elif self._shortcut and not self._unread and self._shortcut(index, event):
            return
        if event.finish:
            self._count_finish(self._submitted[index], event.finish)
        if self._is_streamed or event.finish:
            self._unread.setdefault(index, []).append(event)
            self._wakeup.set()

    def _count_first_token(self, routed: RoutedRequest, now: float) -> None:
        self._metrics.time_to_first_token.add(now - routed.submitted_at)
        if self._caller.first_token_at is None:
            self._caller.first_token_at = now

    def _count_finish(self, routed: RoutedRequest, finish: Finish) -> None:
        routed.sink = lambda _: None  # In a cycle with it, this group would keep an unloaded model's vocabulary alive.
        self._finished_count += 1
        self._release_reservations(keep=len(self._requests) - self._finished_count)
        self._metrics.count_finished(routed, finish, monotonic())
        self._caller.finishes[routed.request.id] = finish

    def _answer(self, index: int, finish: Finish) -> Answer:
        routed = self._submitted[index]
        if finish.reason == "impossible":
            raise InputError(finish.detail)
        if finish.reason == "cancelled" and self._is_stopped:
            finish = replace(finish, reason="stop", detail="")
        if finish.reason in ("error", "cancelled"):
            error_type = UnavailableError if routed.is_unserved else GenerationError
            raise error_type(finish.detail or "the request was cancelled")
        slot_id = self._deployment.slot_id(*routed.lease) if routed.lease else NO_SLOT
        return Answer(index, routed.request, self._received[index].joined(routed), finish, slot_id)
