"""Carries commands from any thread to the engine, which takes them between its steps."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from threading import Event
from typing import Literal, NamedTuple

from treadle.workers.adapters.admission import AdapterAdmission
from treadle.workers.adapters.loader import AdapterLoader, ReadAdapter, read_local_adapter
from treadle.workers.constraints.grammars import GrammarMatcher, GrammarMatcherFactory
from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import CommandFrame, PageClaim
from treadle.workers.protocol.requests import EngineRequest

EngineJob = Callable[[], list[GenerationEvent]]  # run on the engine's thread
# Bytes are a packed `CommandFrame`, and "wake" only ends that thread's sleep.
JobQueue = SimpleQueue[bytes | EngineJob | Literal["wake", "stop"]]


def as_preempted(last_events: list[GenerationEvent]) -> list[GenerationEvent]:
    """Mark a cancelled request as one that is to resume. Its held-back text is left out, since it is made again."""
    return [
        GenerationEvent(
            event.request_id, finish=replace(event.finish, reason="cancelled", detail="", is_preempted=True)
        )
        for event in last_events
        if event.finish
    ]


class _Compilation(NamedTuple):
    grammar: Future[GrammarMatcher]
    cancelled: Event  # stops a compilation that has already begun


class CommandHandler:
    """Submits, cancels and preempts requests, on the engine's thread.

    A request with a grammar waits outside the engine while another thread compiles the grammar, so that no step waits.
    The request then comes back through `jobs`. Before that, one with adapters waits likewise until they are loaded.
    """

    def __init__(self, engine: Engine, jobs: JobQueue, read_adapter: ReadAdapter = read_local_adapter) -> None:
        self._engine = engine
        self._jobs = jobs
        self._grammars = GrammarMatcherFactory(engine.vocabulary)
        self._compiling: dict[int, _Compilation] = {}  # by request id
        lora = engine.model.lora
        self._adapter_loader = AdapterLoader(engine.model.write_adapter, read_adapter, self._run_between_steps)
        self.adapters = AdapterAdmission(lora.size_bytes if lora else 0, self._load_adapter, engine.model.sizes.slots)

    @property
    def has_waiting_requests(self) -> bool:
        """Whether any request is still outside the engine, for its adapters or its grammar."""
        return bool(self._compiling or self.adapters.waiting)

    def handle(self, commands: CommandFrame) -> list[GenerationEvent]:
        """Carry out the commands, and return the events of the requests that end at once."""
        events = []
        for request in commands.submit:
            events += self._await_adapters(request) if request.adapters else self._start(request)
        for request_id in commands.cancel:
            events += self._cancel(request_id)
        for request_id in commands.preempt:
            events += self._preempt(request_id)
        for claim in commands.page_claims:
            events += self._claim_pages(claim)
        return events + self.start_admitted()

    def start_admitted(self) -> list[GenerationEvent]:
        """Start the requests whose adapters are ready. Call it whenever a request may have ended, and so made room."""
        events = []
        while self.adapters.waiting:
            admitted = self.adapters.advance(self._engine.requests.keys() | self._compiling.keys())
            if not admitted:
                break
            for request, error in admitted:
                events += (
                    [GenerationEvent(request.id, finish=Finish("error", error))] if error else self._start(request)
                )
        return events

    def _await_adapters(self, request: EngineRequest) -> list[GenerationEvent]:
        try:
            self.adapters.add(request)
        except ValueError as error:
            return [GenerationEvent(request.id, finish=Finish("error", str(error)))]
        return []

    def _load_adapter(self, adapter: PackedAdapter, offset_bytes: int) -> Future[None]:
        load = self._adapter_loader.load(adapter, offset_bytes)
        load.add_done_callback(lambda _: self._jobs.put(self.start_admitted))
        return load

    def _run_between_steps(self, work: Callable[[], None]) -> None:
        def job() -> list[GenerationEvent]:
            work()
            return []

        self._jobs.put(job)

    def _start(self, request: EngineRequest) -> list[GenerationEvent]:
        if not request.grammar:
            return self._submit(request)
        self._start_compiling(request)
        return []

    def _preempt(self, request_id: int) -> list[GenerationEvent]:
        return as_preempted(self._cancel(request_id))

    def _claim_pages(self, claim: PageClaim) -> list[GenerationEvent]:
        requests, scheduler = self._engine.requests, self._engine.scheduler
        claimant = requests.get(claim.request_id)
        if claimant is None or claimant.slot not in scheduler.waiting:
            return []
        candidates = [requests[request_id].slot for request_id in claim.victims if request_id in requests]
        events = []
        for victim in scheduler.cache.victims_for(claimant.slot, candidates):
            events += self._preempt(victim.request_id)
        scheduler.admit_first(claimant.slot)
        return events

    def _cancel(self, request_id: int) -> list[GenerationEvent]:
        events = []
        if self.adapters.waiting.pop(request_id, None):
            events.append(GenerationEvent(request_id, finish=Finish("cancelled")))
        if compilation := self._compiling.pop(request_id, None):
            compilation.grammar.cancel()
            compilation.cancelled.set()
            events.append(GenerationEvent(request_id, finish=Finish("cancelled")))
        return events + self._engine.cancel(request_id)

    def _start_compiling(self, request: EngineRequest) -> None:
        cancelled = Event()
        work = partial(
            self._grammars.compile,
            request.grammar,
            request.resume_tokens,
            request.grammar_prefix,
            cancelled,
            request.grammar_triggers,
            (request.tenant, request.cache_salt) if request.cache_prompt else None,
        )
        grammar = self._engine.grammar_threads.submit(request.tenant, "compile", work)
        self._compiling[request.id] = _Compilation(grammar, cancelled)
        job = partial(self._submit_compiled, request, grammar)
        grammar.add_done_callback(lambda _: self._jobs.put(job))

    def _submit_compiled(self, request: EngineRequest, grammar: Future[GrammarMatcher]) -> list[GenerationEvent]:
        """Submit a request whose grammar is ready.

        Meanwhile the request may have been cancelled, and even submitted again with more of its answer. This
        compilation is then stale, and is dropped.
        """
        compilation = self._compiling.get(request.id)
        if compilation is None or compilation.grammar is not grammar:
            return []
        del self._compiling[request.id]
        return self._submit(request, grammar) + self.start_admitted()

    def _submit(self, request: EngineRequest, grammar: Future[GrammarMatcher] | None = None) -> list[GenerationEvent]:
        """Give a request to the engine. If it or its grammar is refused, return the event that ends it."""
        failure = grammar.exception() if grammar else None
        if failure and not isinstance(failure, InputError):  # even a panic in llguidance, which is no `Exception`
            return [GenerationEvent(request.id, finish=Finish("error", f"its grammar failed: {failure}"))]
        try:
            self._engine.submit(request, grammar.result() if grammar else None, self.adapters.uses_of(request))
        except InputError as error:
            return [GenerationEvent(request.id, finish=Finish("impossible", str(error)))]
        except (ValueError, MemoryError) as error:
            return [GenerationEvent(request.id, finish=Finish("error", str(error)))]
        return []
