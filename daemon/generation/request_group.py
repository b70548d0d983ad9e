"""One call's requests on their way through the fleet: admission, events, and the one path that lets them go."""

import asyncio
from dataclasses import dataclass, replace
from time import monotonic
from typing import Self

from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.http.errors import GenerationError
from treadle.daemon.http.request_context import RequestContext
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.errors import InputError, TreadleError
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

RETRY_SECONDS = 0.05  # for a call that has begun, and whose next request finds the queue full or its tokens used up


@dataclass(frozen=True, slots=True)
class Answer:
    """One of a call's requests, once it has ended."""

    request: EngineRequest
    event: GenerationEvent  # every piece joined
    finish: Finish
    slot: int  # as /slots numbers them; -1 if it never had one
    index: int  # the request's place among the call's


class RequestGroup:
    """Keeps `at_once` requests admitted. Each later one joins the back of the queue, so other callers get their turn.

    Every request passes here, so this is where each gets its tenant, keeps to that one's limits, and is counted.
    Putting an event never waits for the client; the context bounds their number. Leaving the block cancels what has
    not ended. A disconnect leaves it too, since that cancels the handler.
    """

    def __init__(
        self, fleet: WorkerPool, call: RequestContext, requests: list[EngineRequest], streamed: bool, at_once: int
    ) -> None:
        self._fleet, self._requests, self._streamed, self._at_once = fleet, requests, streamed, at_once
        self._call, self._tenant, self._meter = call, call.tenant, call.site.meter
        self._indices = {each.id: index for index, each in enumerate(requests)}
        self._tickets: list[RoutedRequest] = []  # by index, as are the next three
        self._events: list[list[GenerationEvent]] = [[] for _ in requests]
        self._heard_at = [0.0] * len(requests)  # when its latest tokens came
        self._untaken: dict[int, int] = {}  # where the new events begin
        self._ended = self._places = 0
        self._news = asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None
        self._is_stopped = False
        self.answers: list[Answer] = []  # so far, in the order of their endings

    def __enter__(self) -> Self:
        self._places = self._tenant.reserve_requests(min(self._at_once, len(self._requests)))
        try:
            self._admit()
        except TreadleError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        self._keep_places(0)

    def stop(self) -> None:
        """End the requests early, as an empty stop string would, with what they have so far as their answers."""
        self._is_stopped = True
        self.wake()
        self._cancel()

    def wake(self) -> None:
        """Make `take` return, if need be with nothing."""
        self._news.set()

    def text(self, index: int) -> str:
        return "".join(each.text for each in self._events[index])

    async def take(self) -> list[tuple[int, GenerationEvent]]:
        """All that is new, as an index and one event for each request. It may be nothing."""
        if len(self._tickets) < len(self._requests) and not self._admit_more():
            if self._retry:
                self._retry.cancel()
            self._retry = asyncio.get_running_loop().call_later(RETRY_SECONDS, self.wake)
        await self._news.wait()
        self._news.clear()
        untaken, self._untaken = self._untaken, {}
        return [(index, GenerationEvent.joined(self._events[index][start:])) for index, start in untaken.items()]

    def ended(self, news: list[tuple[int, GenerationEvent]]) -> list[Answer]:
        """The answers that these events complete. Raises the failure, if there was one."""
        ended = [self._answer(index, event.finish) for index, event in news if event.finish]
        self.answers += ended
        return ended

    @property
    def is_done(self) -> bool:
        return len(self.answers) == len(self._requests)

    async def all_answers(self) -> list[Answer]:
        """In the order of the requests."""
        while not self.is_done:
            self.ended(await self.take())
        return sorted(self.answers, key=lambda answer: answer.index)

    def _admit(self) -> bool:
        """Whether the tenant's tokens sufficed for all that have a place."""
        tenant = self._tenant
        for request in self._requests[len(self._tickets) : self._ended + self._places]:
            if tenant.wait_seconds() and not (self._is_stopped or self._call.site.is_closed):
                return False
            salt = self._call.forwarding_digest + request.cache_salt
            ticket = self._fleet.submit(replace(request, tenant=tenant.name, cache_salt=salt), self._put)
            self._tickets.append(ticket)
            self._call.tickets.append(ticket)
            tenant.admit(ticket)
            if self._is_stopped:
                self._fleet.cancel(request.id)
        return True

    def _admit_more(self) -> bool:
        """Whether an event will tell when to try again. A full queue or a limit refuses only a call not yet begun."""
        try:
            return self._admit()
        except QueueFullError:
            return self._ended < len(self._tickets)

    def _cancel(self) -> None:
        for ticket in reversed(self._tickets):
            self._fleet.cancel(ticket.request.id)

    def _keep_places(self, most: int) -> None:
        self._tenant.reserved_requests -= max(0, self._places - most)
        self._places = min(self._places, most)

    def _put(self, event: GenerationEvent) -> None:
        index = self._indices[event.request_id]
        self._untaken.setdefault(index, len(self._events[index]))
        self._events[index].append(event)
        if count := len(event.tokens):
            now, meter = monotonic(), self._meter
            if before := self._heard_at[index]:
                meter.inter_token.add(now - before, count)
            else:
                self._count_first(self._tickets[index], now)
            self._heard_at[index] = now
            meter.generated_tokens += count
            self._tenant.generated_tokens += count
        if event.finish:
            self._count_ending(self._tickets[index], event.finish)
        if self._streamed or event.finish:
            self._news.set()

    def _count_first(self, ticket: RoutedRequest, now: float) -> None:
        self._meter.first_token.add(now - ticket.submitted_at)
        self._call.first_token_at = self._call.first_token_at or now

    def _count_ending(self, ticket: RoutedRequest, ending: Finish) -> None:
        self._ended += 1
        self._keep_places(len(self._requests) - self._ended)
        self._tenant.settle(ticket)
        self._meter.ended(ticket, ending, monotonic())
        self._call.cached_tokens += ending.cached_tokens

    def _answer(self, index: int, ending: Finish) -> Answer:
        ticket = self._tickets[index]
        if ending.reason == "impossible":
            raise InputError(ending.detail)
        if ending.reason == "cancelled" and self._is_stopped:
            ending = replace(ending, reason="stop", detail="")
        if ending.reason in ("error", "cancelled"):
            kind = UnavailableError if ticket.unserved else GenerationError
            raise kind(ending.detail or "the request was cancelled")
        slot = ticket.lease[0] * self._fleet.config.slots + ticket.lease[1] if ticket.lease else -1
        return Answer(ticket.request, GenerationEvent.joined(self._events[index]), ending, slot, index)
