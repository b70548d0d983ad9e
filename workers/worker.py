"""One model on one device, behind two calls that carry msgpack frames."""

import gc
import logging
import os
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread

from treadle.kernels.choose import open_backend
from treadle.workers.config import WorkerConfig
from treadle.workers.engine import Engine
from treadle.workers.errors import TreadleError
from treadle.workers.intake import Intake, Job
from treadle.workers.loading import load_engine
from treadle.workers.outbox import Outbox
from treadle.workers.protocol import Status

_log = logging.getLogger(__name__)


class _Closed(Exception):
    """Unwinds the worker's thread."""


class Worker:
    """Loads and runs on a thread of its own, so neither call ever waits for a step."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._status = Status(pid=os.getpid())
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._outbox = Outbox(self._status)
        self._is_closed = False
        self._thread = Thread(target=self._run, name="treadle-engine", daemon=True)
        self._thread.start()

    def send(self, frame: bytes) -> None:
        """Hand over packed `Commands`, which take effect before the next step."""
        self._inbox.put(lambda intake: intake.obey(frame))

    def receive(self, timeout: float) -> bytes:
        """Wait until a packed `Report` is due, or for `timeout` seconds. One caller at a time."""
        return self._outbox.take(timeout).pack()

    def close(self) -> None:
        """Stop after the step in hand, which is not waited for."""
        self._is_closed = True
        self._inbox.put(None)

    def _run(self) -> None:
        try:
            with closing(open_backend(self._config.kernels, self._config.threads)) as backend:
                self._status = replace(self._status, device=backend.device, kernels=backend.kernels)
                engine = load_engine(self._config, backend, self._report_progress)
                intake = Intake(engine, self._inbox)
                gc.freeze()  # A full collection would walk the whole vocabulary, and every stream would feel it.
                self._outbox.put(self._status_of(engine))
                self._serve(engine, intake)
        except _Closed:
            error = "the worker was closed"
        except (TreadleError, MemoryError, OSError) as failure:
            error = str(failure) or "out of memory"
        except Exception as failure:
            _log.exception("The worker failed")
            error = f"{type(failure).__name__}: {failure}"
        self._outbox.put(replace(self._status, state="failed", error=error))

    def _report_progress(self, progress: float) -> None:
        if self._is_closed:
            raise _Closed
        self._outbox.put(replace(self._status, progress=progress))

    def _serve(self, engine: Engine, intake: Intake) -> None:
        while True:
            while not self._inbox.empty() or not engine.generations:
                if (job := self._inbox.get()) is None:
                    raise _Closed
                events = job(intake)
                self._outbox.put(self._status_of(engine), events)
                self._outbox.hurry()
            events = engine.step()
            self._outbox.put(self._status_of(engine), events)

    def _status_of(self, engine: Engine) -> Status:
        pool = engine.scheduler.pool
        return Status(
            state="ready",
            pid=self._status.pid,
            device=self._status.device,
            kernels=self._status.kernels,
            progress=1.0,
            used_pages=pool.total - pool.available,
            cached_pages=pool.cached,
            total_pages=pool.total,
            computed_tokens=engine.computed_tokens,
            generated_tokens=engine.generated_tokens,
            preemptions=engine.scheduler.preemptions,
        )
