"""What a worker's thread needs of an engine, and how a decoder's engine and an encoder's each provide it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from treadle.workers.adapters.loader import ReadAdapter
from treadle.workers.engine.encoder_engine import EncoderEngine
from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.status import Holdings, WorkerStatus
from treadle.workers.runtime.command_handler import CommandHandler, JobQueue, as_preempted


class EngineDriver(Protocol):
    """One engine, with whatever carries commands to it."""

    @property
    def engine(self) -> Engine | EncoderEngine: ...

    @property
    def is_busy(self) -> bool:
        """Whether it has a request, even one that is not yet in the engine."""

    def handle(self, commands: CommandFrame) -> list[GenerationEvent]:
        """Carry out the commands, and return the events of the requests that end at once."""

    def step(self) -> list[GenerationEvent]:
        """Run one step of the engine, and return its events."""

    def call_when_unstalled(self, callback: Callable[[], None]) -> bool:
        """Return whether the last step had nothing to compute. If so, `callback` is called when that may change."""

    def with_counters(self, status: WorkerStatus) -> WorkerStatus:
        """Return `status` with all that the engine counts."""


def driver_for(engine: Engine | EncoderEngine, jobs: JobQueue, read_adapter: ReadAdapter) -> EngineDriver:
    return EncoderDriver(engine) if isinstance(engine, EncoderEngine) else DecoderDriver(engine, jobs, read_adapter)


class DecoderDriver:
    """The `EngineDriver` of a model that generates."""

    def __init__(self, engine: Engine, jobs: JobQueue, read_adapter: ReadAdapter) -> None:
        self.engine = engine
        self._handler = CommandHandler(engine, jobs, read_adapter)

    @property
    def is_busy(self) -> bool:
        return bool(self.engine.requests) or self._handler.has_waiting_requests

    def handle(self, commands: CommandFrame) -> list[GenerationEvent]:
        return self._handler.handle(commands)

    def step(self) -> list[GenerationEvent]:
        return self.engine.step() + self._handler.start_admitted()

    def call_when_unstalled(self, callback: Callable[[], None]) -> bool:
        if self.engine.is_stalled:
            self.engine.call_when_mask_is_ready(callback)
        return self.engine.is_stalled

    def with_counters(self, status: WorkerStatus) -> WorkerStatus:
        engine = self.engine
        pool = engine.scheduler.cache.pool
        unstarted_ids = [id for id, state in engine.requests.items() if not state.slot.has_started]
        return replace(
            status,
            used_pages=pool.total_pages - pool.available_pages,
            cached_pages=pool.cached_pages,
            holdings=engine.scheduler.holdings(),
            computed_tokens=engine.computed_tokens,
            generated_tokens=engine.generated_tokens,
            drafted_tokens=engine.drafted_tokens,
            accepted_tokens=engine.accepted_tokens,
            steps=engine.steps,
            slot_steps=engine.slot_steps,
            preemptions=engine.scheduler.preemptions,
            encoded_image_tokens=engine.image_encoder.encoded_tokens if engine.image_encoder else 0,
            checkpoint_miss_tokens=engine.scheduler.cache.checkpoint_miss_tokens,
            sampling_seconds=engine.sampling_seconds,
            unstarted_requests=(*unstarted_ids, *self._handler.adapters.waiting),
            adapters=self._handler.adapters.resident_digests,
        )


class EncoderDriver:
    """The `EngineDriver` of an encoder, which has no pages to claim and no grammars to wait for."""

    def __init__(self, engine: EncoderEngine) -> None:
        self.engine = engine

    @property
    def is_busy(self) -> bool:
        return bool(self.engine.requests)

    def handle(self, commands: CommandFrame) -> list[GenerationEvent]:
        events = []
        for request in commands.submit:
            try:
                self.engine.submit(request)
            except ValueError as error:
                events.append(GenerationEvent(request.id, finish=Finish("error", str(error))))
        for request_id in commands.cancel:
            events += self.engine.cancel(request_id)
        for request_id in commands.preempt:
            events += as_preempted(self.engine.cancel(request_id))
        return events

    def step(self) -> list[GenerationEvent]:
        return self.engine.step()

    def call_when_unstalled(self, callback: Callable[[], None]) -> bool:
        return False

    def with_counters(self, status: WorkerStatus) -> WorkerStatus:
        engine = self.engine
        requests = engine.requests.values()
        return replace(
            status,
            holdings=Holdings(prefilled_tokens={request.id: request.taken_tokens for request in requests}),
            computed_tokens=engine.computed_tokens,
            steps=engine.steps,
            slot_steps=engine.slot_steps,
            unstarted_requests=tuple(request.id for request in requests if not request.taken_tokens),
        )
