"""`EngineThread`, on which an `LLM` runs its `OfflineDaemon`.

The daemon has an event loop of its own. So the caller may have one running, as a notebook does, or block for as long as
it likes, without a worker being taken for lost.
"""

import asyncio
import atexit
import gc
import json
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from typing import Any, NoReturn, TypeVar

from treadle.daemon.fields.json_body import Json
from treadle.daemon.offline.offline_daemon import OfflineDaemon, StreamSink, running_offline
from treadle.daemon.offline.progress import showing_progress
from treadle.daemon.python_api.calls import RouteCalls, encode_body
from treadle.daemon.python_api.keywords import ModelSource, read_keywords
from treadle.daemon.terminal.progress import ProgressDisplay
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

T = TypeVar("T")


class ClosedError(TreadleError):
    """The model has been closed, or has stopped."""


class _SilentDisplay(ProgressDisplay):
    """Shows no progress, and leaves notices to the log."""

    def progress(self, label: str, done: int, total: int) -> None:
        pass

    def say(self, *lines: str) -> None:
        for line in lines:
            log.log(logging.WARNING if line.startswith("WARNING") else logging.INFO, "%s", line)


class EngineThread:
    """Loads a model on a thread, and takes calls from any other. Cancelling a call's future ends its requests."""

    def __init__(self, model: ModelSource | None, keywords: Mapping[str, Any], shows_progress: bool) -> None:
        """Check the settings and begin to load. `loaded` tells how that ends."""
        self._settings, self._catalogue = read_keywords(model, keywords)
        self.loaded: Future[None] = Future()
        self.loaded.set_running_or_notify_cancel()
        self._shows_progress = shows_progress
        self._process_id = os.getpid()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._stop_requested = asyncio.Event()
        self._daemon: OfflineDaemon | None = None
        self._room = asyncio.Semaphore(0)  # for calls at the daemon, once it has loaded
        self._jobs: set[asyncio.Task[Any]] = set()
        self._end_cause = ""  # once it is set, no job is taken
        self._lock = threading.RLock()  # so that no job is handed to a loop that has stopped
        self._thread = threading.Thread(target=self._run, name="treadle", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a treadle.LLM cannot be pickled: make one in the process that is to use it")

    def submit(self, calls: RouteCalls[Any]) -> Future[list[Json]]:
        """Make all the calls, and give their replies in order. The first failure cancels the others."""
        return self._start(lambda: self._call_all(calls))

    def stream(self, path: str, body: Json, sink: StreamSink) -> Future[Json]:
        """Make one streamed call. The sink is called on this thread."""
        return self._start(lambda: self._call(path, body, sink))

    def request_stop(self) -> None:
        """Begin to close, without waiting. The garbage collector may call this on any thread."""
        self._end_cause = self._end_cause or "the model is closed"
        if os.getpid() == self._process_id:
            with suppress(RuntimeError):  # The loop has closed already.
                self._loop.call_soon_threadsafe(self._stop_requested.set)

    def close(self) -> None:
        """End the calls under way with an error, and wait until the model is unloaded."""
        self.request_stop()
        self._thread.join()

    def _start(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if os.getpid() != self._process_id:
            raise TreadleError("a treadle.LLM cannot be used after a fork: make one in the process that is to use it")
        with self._lock:
            if self._end_cause:
                raise ClosedError(self._end_cause)
            return asyncio.run_coroutine_threadsafe(self._as_job(work), self._loop)

    async def _as_job(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run the work where `_end_jobs` can find it."""
        task = asyncio.current_task()
        assert task
        self._jobs.add(task)
        try:
            if not self._end_cause:
                return await work()
        except asyncio.CancelledError:
            if not self._end_cause:
                raise
        finally:
            self._jobs.remove(task)
        raise ClosedError(self._end_cause)

    async def _call_all(self, calls: RouteCalls[Any]) -> list[Json]:
        assert self._daemon
        total = len(calls.bodies)
        replies: list[Json] = [{}] * total
        remaining = enumerate(calls.bodies)

        async def call_remaining(count_done: Callable[[], None]) -> None:
            for index, body in remaining:
                try:
                    replies[index] = await self._call(calls.path, body)
                except TreadleError as error:
                    if total > 1:
                        error.add_note(f"It was raised by the request at index {index}, of {total}.")
                    raise
                count_done()

        has_bar = self._shows_progress and total > 1
        with showing_progress(calls.label, total) if has_bar else nullcontext(lambda: None) as count_done:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(min(total, self._daemon.useful_calls)):
                        tasks.create_task(call_remaining(count_done))
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
        return replies

    async def _call(self, path: str, body: Json, sink: StreamSink | None = None) -> Json:
        assert self._daemon
        async with self._room:
            reply = await self._daemon.call(path, encode_body(body), sink=sink)
        return dict(json.loads(reply or "{}"))

    def _run(self) -> None:
        try:
            with self._runner:
                self._runner.run(self._serve_until_stopped())
            failure: Exception = ClosedError(self._end_cause)
        except Exception as error:
            failure = error
        atexit.unregister(self.close)
        # The model's parts refer to each other, and its worker froze them. Their memory may be needed at once.
        gc.unfreeze()
        gc.collect()
        if not self.loaded.done():
            self.loaded.set_exception(failure)

    async def _serve_until_stopped(self) -> None:
        serving = asyncio.create_task(self._serve())
        serving.add_done_callback(lambda _: self._stop_requested.set())
        await self._stop_requested.wait()
        failure = serving.exception() if serving.done() else None
        with self._lock:
            self._end_cause = self._end_cause or f"the model has stopped: {failure}"
        await self._end_jobs()
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving

    async def _end_jobs(self) -> None:
        await asyncio.sleep(0)  # A job that was handed over a moment ago gets its task.
        await asyncio.sleep(0)  # That task begins, and sees the cause.
        for job in self._jobs:
            job.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)

    async def _serve(self) -> NoReturn:
        with closing(ProgressDisplay() if self._shows_progress else _SilentDisplay()) as display:
            try:
                async with running_offline(self._settings, self._catalogue, display) as self._daemon:
                    display.begin_serving()
                    self._room = asyncio.Semaphore(self._daemon.useful_calls)
                    self.loaded.set_result(None)
                    await asyncio.Future()
            finally:
                self._daemon = None
        raise AssertionError("it serves until it is cancelled")
