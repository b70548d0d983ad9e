"""A request that the router has admitted, with all that is needed to resume it on another worker."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec

from treadle.daemon.accounting.account import Account
from treadle.daemon.accounting.bill import Bill
from treadle.daemon.routing.failover import FailoverRecord
from treadle.daemon.routing.prefix_tracker import WorkerMask
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest


class SlotLease(NamedTuple):
    """The slot that a running request holds."""

    worker_id: int
    slot: int


@dataclass(slots=True)
class Stay:
    """One of a request's stays on a worker, with the wait before it. The log and the traces are made from these."""

    worker_id: int
    follows: Literal["arrival", "move", "preemption"]
    queued_at: float
    leased_at: float
    page_wait_seconds: float = 0.0  # with a slot, but no room in the KV cache


@dataclass(slots=True)
class RunTimes:
    """The times of a request's present run, which began when it last got a slot and pages."""

    started_at: float = 0.0
    caught_up_at: float | None = None  # when the request first got further than in any earlier run
    first_token_at: float | None = None

    @property
    def recovery_seconds(self) -> float:
        """How long this run spent computing again what earlier runs had computed."""
        return 0.0 if self.caught_up_at is None else self.caught_up_at - self.started_at


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """An admitted request and its state. Anybody may read it, and only the router changes it."""

    request: EngineRequest
    sink: Callable[[GenerationEvent], None]  # gets the request's events, and must not call the router
    submitted_at: float
    block_hashes: list[int]  # of its prompt
    bill: Bill
    call_id: str = ""  # of the call that it is part of, as the log shows it

    # What has been reported so far, by any worker.
    tokens: list[int] = field(default_factory=list)
    sampler_state: float | None = None  # what the sampler carries on from the last of the tokens
    reported_prompt_tokens: int = 0
    first_token_at: float | None = None

    lease: SlotLease | None = None  # None while the request is queued. The last lease stays after the finish
    queued_seconds: float | None = None  # until its first lease
    is_cancelled: bool = False
    is_unserved: bool = False  # it ended for want of a worker, through no fault of its own
    backlog_tokens: int = 0  # of its prompt, that its worker has yet to compute

    # Set while the request passes up free slots, to wait for a full worker that has its prefix cached.
    preferred_workers: WorkerMask = 0
    waits_until: float | None = None

    worker_kind: str = ""  # of the worker that began its answer
    failover: FailoverRecord = field(default_factory=FailoverRecord)

    stays: list[Stay] = field(default_factory=list)
    run: RunTimes = field(default_factory=RunTimes)
    preemptions: int = 0
    preempted_at: float = 0.0  # the last time
    cached_tokens: int | None = None  # see `settle_cached_tokens`

    @property
    def account(self) -> Account:
        return self.bill.account

    @property
    def is_resumed(self) -> bool:
        """Whether it has been taken off a worker, by a move or a preemption."""
        return self.failover.moves > 0 or self.preemptions > 0

    @property
    def has_begun(self) -> bool:
        """Whether a worker has reported any work on it."""
        return bool(self.tokens) or self.bill.prefilled_tokens > 0

    @property
    def page_wait_seconds(self) -> float:
        return sum(stay.page_wait_seconds for stay in self.stays)

    @property
    def queued_at(self) -> float:
        """When it last joined the queue."""
        return max(self.submitted_at, self.failover.moved_at, self.preempted_at)

    def begin_stay(self, worker_id: int, now: float) -> None:
        stay = Stay(worker_id, "arrival", self.queued_at, now)
        if self.stays:
            stay.follows = "move" if self.failover.moved_at > self.preempted_at else "preemption"
        self.stays.append(stay)
        self.run = RunTimes(started_at=now)

    def record(self, event: GenerationEvent, clock: Callable[[], float]) -> GenerationEvent:
        """Record a worker's event and charge for its tokens. Return the event as the sink is to receive it."""
        if event.tokens:
            if self.run.first_token_at is None:
                self._record_first_token_of_run(clock())
            self.tokens += event.tokens
            self.sampler_state = event.sampler_state
            self.bill.add_generated(len(event.tokens))
            if not self.failover.is_proven:
                self.failover.record_tokens()
        if event.progress:
            self.reported_prompt_tokens = event.progress.tokens
        if event.finish:
            self.bill.add_worker_usage(event.finish)
            if event.finish.is_preempted:
                return self._record_preemption(event, event.finish, clock())
            if self.is_resumed:
                return msgspec.structs.replace(event, finish=self._over_all_runs(event.finish, clock()))
        return event

    def record_prefill(self, prefilled_tokens: int, now: float) -> None:
        """Record how many of the prompt's tokens the worker has prefilled."""
        tokens_before = self.bill.prefilled_tokens
        self.bill.note_prefilled(prefilled_tokens)
        is_further = not self.tokens and self.bill.prefilled_tokens > tokens_before
        if is_further and self.run.caught_up_at is None:
            self.run.caught_up_at = now

    def settle_cached_tokens(self, cached_tokens: int) -> None:
        """Record what the request had found in the cache when it was taken off a worker.

        Only the first worker that began it counts. What a later one finds may be the request's own pages.
        """
        if self.cached_tokens is None and self.has_begun:
            self.cached_tokens = min(cached_tokens, len(self.request.prompt))

    def remainder(self) -> EngineRequest:
        """The request to send to a worker. If it is resumed, it says what has been reported already."""
        if not self.is_resumed:
            return self.request
        return replace(
            self.request,
            resume_tokens=tuple(self.tokens),
            resume_sampler_state=self.sampler_state,
            resume_prompt_tokens=self.reported_prompt_tokens,
            resume_seconds=0 if self.first_token_at is None else max(0, self.queued_at - self.first_token_at),
        )

    def _record_first_token_of_run(self, now: float) -> None:
        self.run.first_token_at = now
        if self.run.caught_up_at is None:
            self.run.caught_up_at = now
        if self.first_token_at is None:
            self.first_token_at = now

    def _record_preemption(self, event: GenerationEvent, finish: Finish, now: float) -> GenerationEvent:
        """Return the event without its finish, since the request goes on."""
        self.preemptions += 1
        self.preempted_at = now
        self.settle_cached_tokens(finish.cached_tokens)
        return msgspec.structs.replace(event, finish=None)

    def _over_all_runs(self, finish: Finish, now: float) -> Finish:
        """Correct the figures of a resumed request, since the last worker knows only about the last run."""
        first_leased_at = self.submitted_at + (self.queued_seconds or 0)
        first_token_at = now if self.first_token_at is None else self.first_token_at
        return replace(
            finish,
            cached_tokens=finish.cached_tokens if self.cached_tokens is None else self.cached_tokens,
            prompt_seconds=first_token_at - first_leased_at,
            generation_seconds=max(now - first_token_at, finish.generation_seconds),
        )
