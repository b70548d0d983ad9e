"""A worker: one copy of the model on a thread of its own, behind two calls that carry msgpack frames."""

import gc
import os
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread
from traceback import format_exc
from typing import NoReturn

from treadle.kernels.choose import GpuError
from treadle.workers.adapters.loader import ReadAdapter, read_local_adapter
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.status import DevicePlacement, WorkerStatus
from treadle.workers.runtime.command_handler import JobQueue
from treadle.workers.runtime.drivers import EngineDriver, driver_for
from treadle.workers.runtime.report_buffer import ReportBuffer
from treadle.workers.runtime.startup import LoadedEngine, open_engine
from treadle.workers.runtime.tiered_driver import with_page_store
from treadle.workers.runtime.watchdog import StepWatchdog


class WorkerClosed(BaseException):
    """Unwinds the worker's thread after `close`, past everything that handles failures."""


class Worker:
    """Loads a model and runs its engine on a thread of its own, so neither `send` nor `receive` waits for a step."""

    def __init__(self, config: WorkerConfig, read_adapter: ReadAdapter = read_local_adapter) -> None:
        self._config = config
        self._read_adapter = read_adapter
        self._status = WorkerStatus(pid=os.getpid())  # without the counters, which `_current_status` adds
        self._jobs: JobQueue = SimpleQueue()
        self._reports = ReportBuffer(self._status)
        self._is_closed = False
        self._watchdog: StepWatchdog | None = None  # once the model is loaded
        self._thread = Thread(target=self._run, name="treadle-engine", daemon=True)
        self._thread.start()

    def send(self, frame: bytes) -> None:
        """Hand over a packed `CommandFrame`, which takes effect before the next step."""
        self._jobs.put(frame)

    def receive(self, timeout: float) -> bytes:
        """Wait until a packed `ReportFrame` is due, or for at most `timeout` seconds. One caller at a time."""
        report = self._reports.take(timeout)
        if (watchdog := self._watchdog) and report.status.state == "ready":
            error = watchdog.check_for_hang()
            if error:
                report = replace(report, status=replace(report.status, state="failed", error=error))
        return report.pack()

    def close(self) -> None:
        """Stop after the current step, which is not waited for."""
        self._is_closed = True
        self._jobs.put("stop")

    def join(self) -> None:
        """Wait until the worker has stopped, and given back its memory."""
        self._thread.join()
        self._watchdog = None  # Whoever reads its reports may hold this object a little longer.

    def _run(self) -> None:
        """The thread's whole life: load, serve, and report why it ended."""
        traceback = ""
        try:
            self._load_and_serve()
        except WorkerClosed:
            error = "the worker was closed"
        except (TreadleError, GpuError, MemoryError, OSError) as failure:
            error = str(failure) or "out of memory"
            gpu_error = failure.__cause__ if isinstance(failure, TreadleError) else failure
            traceback = gpu_error.traceback if isinstance(gpu_error, GpuError) else ""
        except BaseException as failure:  # A panic in a Rust library is no Exception, and must not pass in silence.
            traceback = format_exc()
            error = f"{type(failure).__name__}: {failure}"
        self._reports.put(replace(self._status, state="failed", error=error, traceback=traceback))

    def _load_and_serve(self) -> NoReturn:
        with open_engine(self._config, self._report_progress) as loaded:
            self._status = _ready_status(loaded)
            driver = driver_for(loaded.engine, self._jobs, self._read_adapter)
            self._watchdog = StepWatchdog(loaded.engine)
            gc.freeze()  # A full collection would walk the whole vocabulary, and every stream would feel it.
            reply = self._reports.put_store_reply
            with with_page_store(driver, self._config, self._status, self._watchdog, self._jobs, reply) as stored:
                driver, self._status = stored
                self._serve(driver, self._watchdog)

    def _report_progress(self, progress: float) -> None:
        if self._is_closed:
            raise WorkerClosed
        self._reports.put(replace(self._status, progress=progress))

    def _serve(self, driver: EngineDriver, watchdog: StepWatchdog) -> NoReturn:
        """Run every queued job and then one step, for ever. With nothing to compute, wait for a job or a mask."""
        engine = driver.engine
        self._reports.put(self._current_status(driver, watchdog))
        while True:
            if driver.call_when_unstalled(lambda: self._jobs.put("wake")):
                # The sleep may be long, and the daemon must know meanwhile who waits for pages.
                self._reports.put(self._current_status(driver, watchdog))
                self._reports.flush()
                self._run_next_job(driver, watchdog)
            while not self._jobs.empty() or not engine.requests:
                self._run_next_job(driver, watchdog)
            with watchdog.watch_step():
                events = driver.step()
            self._reports.put_step(lambda: self._current_status(driver, watchdog), events)

    def _run_next_job(self, driver: EngineDriver, watchdog: StepWatchdog) -> None:
        """Wait for a job, and run it."""
        self._reports.set_busy(driver.is_busy)
        with watchdog.sleeping():
            job = self._jobs.get()
        if job == "stop":
            raise WorkerClosed
        if job == "wake":
            return
        self._reports.set_busy(True)
        events = self._handle(driver, CommandFrame.unpack(job)) if isinstance(job, bytes) else job()
        self._reports.put(self._current_status(driver, watchdog), events)
        self._reports.flush()

    def _handle(self, driver: EngineDriver, commands: CommandFrame) -> list[GenerationEvent]:
        if commands.max_threads:
            for backend in driver.engine.model.backends:
                backend.limit_threads(commands.max_threads)
        self._reports.note_requests(commands.submit)
        return driver.handle(commands)

    def _current_status(self, driver: EngineDriver, watchdog: StepWatchdog) -> WorkerStatus:
        timed = replace(self._status, busy_seconds=watchdog.busy_seconds, speed=watchdog.tokens_per_second)
        return driver.with_counters(timed)


def _ready_status(loaded: LoadedEngine) -> WorkerStatus:
    """Return the status of a worker that has just loaded: its devices, and the sizes that it settled on."""
    model = loaded.engine.model
    sizes = loaded.plan.sizes
    placement = []
    for run, backend in zip(loaded.plan.runs, model.backends, strict=True):
        name = backend.kernels if run.gpu is None else loaded.gpu_names[run.gpu]
        size_bytes = run.footprint.total_bytes
        placement.append(DevicePlacement(backend.device, name, len(run.layers), size_bytes, run.cpu_expert_layers))
    distinct_kernels = dict.fromkeys(backend.kernels for backend in model.backends)
    return WorkerStatus(
        state="ready",
        pid=os.getpid(),
        device=model.backend.device,
        kernels="+".join(distinct_kernels),
        progress=1.0,
        total_pages=sizes.pages,
        slots=sizes.slots,
        request_tokens=sizes.request_tokens,
        takes_images=model.spec.vision is not None,
        pool_bytes=sum(run.footprint.pool_bytes for run in loaded.plan.runs),
        placement=tuple(placement),
        gpu_layout=loaded.gpu_layout,
        warning=loaded.warning,
        traceback=loaded.traceback,
    )
