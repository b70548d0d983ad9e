"""A request that the router has admitted, with all that is needed to resume it on another worker."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.daemon.routing.failover import FailoverRecord
from treadle.daemon.routing.prefix_tracker import WorkerMask
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest


class SlotLease(NamedTuple):
    """The slot that a running request holds."""

    worker_id: int
    slot: int


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """An admitted request and its state. Anybody may read it, and only the router changes it."""

    request: EngineRequest
    sink: Callable[[GenerationEvent], None]  # gets the request's events, and must not call the router
    submitted_at: float
    block_hashes: list[int]  # of its prompt

    # What has been reported so far, by any worker.
    tokens: list[int] = field(default_factory=list)
    sampler_state: float | None = None  # what the sampler carries on from the last of the tokens
    reported_prompt_tokens: int = 0
    first_token_at: float | None = None

    lease: SlotLease | None = None  # None while it is queued. The last one stays after the finish
    queued_seconds: float | None = None  # until its first lease
    is_cancelled: bool = False
    is_unserved: bool = False  # it ended for want of a worker, through no fault of its own
    charged_tokens: int = 0  # to its tenant's account in the queue
    backlog_tokens: int = 0  # of its prompt, that its worker has yet to compute

    # Set while it passes up free slots, to wait for a full worker that has its prefix cached.
    preferred_workers: WorkerMask = 0
    waits_until: float | None = None

    worker_kind: str = ""  # of the worker that began its answer
    failover: FailoverRecord = field(default_factory=FailoverRecord)

    @property
    def queued_at(self) -> float:
        """When it last joined the queue."""
        return self.failover.moved_at if self.failover.moves else self.submitted_at

    def record(self, event: GenerationEvent, clock: Callable[[], float]) -> GenerationEvent:
        """Take in a worker's event, and return it as the sink is to have it."""
        if event.tokens:
            if not self.tokens:
                self.first_token_at = clock()
            self.tokens += event.tokens
            self.sampler_state = event.sampler_state
            if not self.failover.is_proven:
                self.failover.record_tokens()
        if event.progress:
            self.reported_prompt_tokens = event.progress.tokens
        if event.finish and self.failover.moves:
            return replace(event, finish=self._timed_over_all_workers(event.finish, clock()))
        return event

    def remainder(self) -> EngineRequest:
        """The request to send to a worker. After a move, it says what has been reported already."""
        if not self.failover.moves:
            return self.request
        return replace(
            self.request,
            resume_tokens=tuple(self.tokens),
            resume_sampler_state=self.sampler_state,
            resume_prompt_tokens=self.reported_prompt_tokens,
        )

    def _timed_over_all_workers(self, finish: Finish, now: float) -> Finish:
        """Correct the times of a moved request, of which its last worker has timed only its own part."""
        first_leased_at = self.submitted_at + (self.queued_seconds or 0)
        first_token_at = now if self.first_token_at is None else self.first_token_at
        return replace(
            finish,
            prompt_seconds=first_token_at - first_leased_at,
            generation_seconds=max(now - first_token_at, finish.generation_seconds),
        )
