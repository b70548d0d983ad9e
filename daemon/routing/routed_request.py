"""An admitted request, and how far it is to blame when its worker dies."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

# A request that kills a worker does so again where it resumes, which is within a frame of its last reported token.
# So one that has sent this many frames of tokens from a worker is not why the one before died.
PROVEN_EVENTS = 3
FATAL_STRIKES = 2
MAX_FRUITLESS_MOVES = 8


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """Only the router changes it."""

    request: EngineRequest
    sink: Callable[[GenerationEvent], None]  # must not call the router
    submitted_at: float
    keys: list[int]  # of its prompt's prefixes
    tokens: list[int] = field(default_factory=list)  # reported so far, by any worker
    state: float | None = None  # what the sampler carries on from the last of them
    prompt_tokens: int = 0  # how far into the prompt its progress was reported
    lease: tuple[int, int] | None = None  # (worker, slot); the last one stays after the ending
    queued_seconds: float | None = None  # until its first lease
    first_token_at: float | None = None
    cancelled: bool = False
    unserved: bool = False  # it ended for want of a worker, through no fault of its own

    charged_tokens: int = 0  # to its tenant
    backlog_tokens: int = 0  # of its prompt, that its worker has yet to compute
    homes: int = 0  # a bit for each full worker that it would rather wait for,
    waits_until: float | None = None  # and for how long

    kind: str = ""  # of the worker that began its answer
    events: int = 0  # with tokens, from its present worker
    moves: int = 0  # from one worker to another
    moved_at: float = 0.0  # the last time
    fruitless_moves: int = 0  # since it was last proven
    strikes: int = 0  # deaths that it may have caused. With any it is a suspect, and a worker runs one at a time
    held_until: float = 0.0  # after the last of them

    @property
    def is_proven(self) -> bool:
        return self.events >= PROVEN_EVENTS

    def take(self, event: GenerationEvent, clock: Callable[[], float]) -> GenerationEvent:
        """Returns the event as the sink is to have it: a worker has timed only its own part of a moved request."""
        if event.tokens:
            self.first_token_at = self.first_token_at if self.tokens else clock()
            self.tokens += event.tokens
            self.state = event.sampler_state
            self.events += 1
            if self.events == PROVEN_EVENTS:
                self.strikes = self.fruitless_moves = 0
        if event.progress:
            self.prompt_tokens = event.progress.tokens
        if not (event.finish and self.moves):
            return event
        now, began = clock(), self.submitted_at + (self.queued_seconds or 0)
        first = now if self.first_token_at is None else self.first_token_at
        generation_seconds = max(now - first, event.finish.generation_seconds)
        ending = replace(event.finish, prompt_seconds=first - began, generation_seconds=generation_seconds)
        return replace(event, finish=ending)

    def remainder(self) -> EngineRequest:
        if not self.moves:
            return self.request
        resume = tuple(self.tokens)
        return replace(
            self.request, resume_tokens=resume, resume_sampler_state=self.state, resume_prompt_tokens=self.prompt_tokens
        )
