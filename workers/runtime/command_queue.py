"""Takes commands from any thread to the engine, between its steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from treadle.workers.constraints.grammars import Grammar, Grammars
from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest

Job = Callable[["CommandQueue"], list[GenerationEvent]]  # run on the engine's thread


class CommandQueue:
    """A request with a grammar waits outside the engine while that is compiled, so that no step waits for it."""

    def __init__(self, engine: Engine, jobs: SimpleQueue[Job | None]) -> None:
        self._engine, self._jobs = engine, jobs
        self._grammars = Grammars(engine.vocabulary)
        self._compiler = ThreadPoolExecutor(2, "treadle-grammar")
        self._compiling: dict[int, Future[Grammar]] = {}

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiling)

    def obey(self, frame: bytes) -> list[GenerationEvent]:
        commands, events = CommandFrame.unpack(frame), []
        for request in commands.submit:
            if request.grammar:
                self._compile(request)
            else:
                events += self._submit(request)
        for request_id in commands.cancel:
            if compiling := self._compiling.pop(request_id, None):
                compiling.cancel()
                events.append(GenerationEvent(request_id, finish=Finish("cancelled")))
            events += self._engine.cancel(request_id)
        return events

    def _compile(self, request: EngineRequest) -> None:
        compiling = self._compiler.submit(
            self._grammars.compile, request.grammar, request.resume_tokens, request.grammar_prefix
        )
        self._compiling[request.id] = compiling
        compiling.add_done_callback(
            lambda done: self._jobs.put(partial(CommandQueue._compiled, request=request, done=done))
        )

    def _compiled(self, request: EngineRequest, done: Future[Grammar]) -> list[GenerationEvent]:
        """It may have been cancelled meanwhile, and even have come back with more of its answer."""
        is_current = self._compiling.get(request.id) is done
        return self._submit(request, self._compiling.pop(request.id)) if is_current else []

    def _submit(self, request: EngineRequest, compiled: Future[Grammar] | None = None) -> list[GenerationEvent]:
        try:
            self._engine.submit(request, compiled.result() if compiled else None)
        except InputError as error:
            return [GenerationEvent(request.id, finish=Finish("impossible", str(error)))]
        except (ValueError, MemoryError) as error:
            return [GenerationEvent(request.id, finish=Finish("error", str(error)))]
        return []
