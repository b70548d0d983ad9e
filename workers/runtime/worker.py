"""One model on one device, behind two calls that carry msgpack frames."""

import gc
import logging
import os
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread

from treadle.kernels.choose import GpuError
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.status import DevicePlacement, WorkerStatus
from treadle.workers.runtime.command_queue import CommandQueue, Job
from treadle.workers.runtime.report_buffer import ReportBuffer
from treadle.workers.runtime.startup import Started, started
from treadle.workers.runtime.watchdog import StepWatchdog

_log = logging.getLogger(__name__)


class _Closed(BaseException):
    """Unwinds the worker's thread, past everything that handles failures."""


class Worker:
    """Loads and runs on a thread of its own, so neither call ever waits for a step."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._status = WorkerStatus(pid=os.getpid())
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._outbox = ReportBuffer(self._status)
        self._is_closed = False
        self._pulse: StepWatchdog | None = None
        self._thread = Thread(target=self._run, name="treadle-engine", daemon=True)
        self._thread.start()

    def send(self, frame: bytes) -> None:
        """Hand over packed `CommandFrame`, which take effect before the next step."""
        self._inbox.put(lambda intake: intake.obey(frame))

    def receive(self, timeout: float) -> bytes:
        """Wait until a packed `ReportFrame` is due, or for at most `timeout` seconds. One caller at a time."""
        report = self._outbox.take(timeout)
        if self._pulse and report.status.state == "ready" and (hang := self._pulse.hang()):
            report = replace(report, status=replace(report.status, state="failed", error=hang))
        return report.pack()

    def close(self) -> None:
        """Stop after the step in hand, which is not waited for."""
        self._is_closed = True
        self._inbox.put(None)

    def _run(self) -> None:
        try:
            with started(self._config, self._report_progress) as start:
                engine, self._status = start.engine, _ready(start)
                intake, self._pulse = CommandQueue(engine, self._inbox), StepWatchdog(engine.model)
                gc.freeze()  # A full collection would walk the whole vocabulary, and every stream would feel it.
                self._serve(engine, intake, self._pulse)
        except _Closed:
            error = "the worker was closed"
        except (TreadleError, GpuError, MemoryError, OSError) as failure:
            error = str(failure) or "out of memory"
        except BaseException as failure:  # A panic in a Rust library is no Exception, and must not pass in silence.
            _log.exception("The worker failed")
            error = f"{type(failure).__name__}: {failure}"
        self._outbox.put(replace(self._status, state="failed", error=error))

    def _report_progress(self, progress: float) -> None:
        if self._is_closed:
            raise _Closed
        self._outbox.put(replace(self._status, progress=progress))

    def _serve(self, engine: Engine, intake: CommandQueue, pulse: StepWatchdog) -> None:
        self._outbox.put(self._status_of(engine, pulse))
        while True:
            while not self._inbox.empty() or not engine.generations:
                self._outbox.set_busy(bool(engine.generations) or intake.is_compiling)
                if (job := self._inbox.get()) is None:
                    raise _Closed
                self._outbox.set_busy(True)
                events = job(intake)
                self._outbox.put(self._status_of(engine, pulse), events)
                self._outbox.hurry()
            with pulse.step():
                events = engine.step()
            self._outbox.put_step(lambda: self._status_of(engine, pulse), events)

    def _status_of(self, engine: Engine, pulse: StepWatchdog) -> WorkerStatus:
        pool = engine.scheduler.pool
        return replace(
            self._status,
            used_pages=pool.total - pool.available,
            cached_pages=pool.cached,
            computed_tokens=engine.computed_tokens,
            generated_tokens=engine.generated_tokens,
            drafted_tokens=engine.drafted_tokens,
            accepted_tokens=engine.accepted_tokens,
            steps=engine.steps,
            slot_steps=engine.slot_steps,
            preemptions=engine.scheduler.preemptions,
            busy_seconds=pulse.busy_seconds,
            sampling_seconds=engine.sampling_seconds,
            speed=pulse.speed,
        )


def _ready(start: Started) -> WorkerStatus:
    model, sizes = start.engine.model, start.plan.sizes
    placement = []
    for run, segment in zip(start.plan.runs, model.segments, strict=True):
        name = segment.backend.kernels if run.gpu is None else start.gpu_names[run.gpu]
        placement.append(DevicePlacement(segment.backend.device, name, len(run.layers), run.footprint.total_bytes))
    return WorkerStatus(
        state="ready",
        pid=os.getpid(),
        device=model.backend.device,
        kernels="+".join(dict.fromkeys(segment.backend.kernels for segment in model.segments)),
        progress=1.0,
        total_pages=sizes.pages,
        slots=sizes.slots,
        request_tokens=sizes.request_tokens,
        pool_bytes=sum(run.footprint.pool_bytes for run in start.plan.runs),
        placement=tuple(placement),
        warning=start.warning,
    )
