"""One stage of a pipeline, on a thread of its own. It loads once, and then takes part in one session after another."""

import gc
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from queue import SimpleQueue
from typing import NoReturn

from treadle.workers.adapters.loader import ReadAdapter, read_local_adapter
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.status import HEARTBEAT_SECONDS, DevicePlacement, WorkerStatus
from treadle.workers.runtime.command_handler import JobQueue
from treadle.workers.runtime.drivers import EngineDriver, driver_for
from treadle.workers.runtime.loading import EngineParts, new_engine
from treadle.workers.runtime.tiered_driver import with_page_store
from treadle.workers.runtime.watchdog import StepWatchdog
from treadle.workers.runtime.worker import Worker, WorkerClosed
from treadle.workers.stages.links import SessionEnded, StageInbox, StageLinks, StageMessage, StageSession
from treadle.workers.stages.model import StageModel
from treadle.workers.stages.operations import Forward, StageSummary
from treadle.workers.stages.pipeline_model import PipelineModel
from treadle.workers.stages.startup import open_stage


@dataclass(frozen=True, slots=True)
class _LaterStage:
    """A stage with no engine, as its watchdog sees it."""

    model: StageModel
    finished_step: None = None


class StageWorker(Worker):
    """A `Worker` whose configuration has a `stage`. It is "ready" once it has loaded, even with no session.

    In a session, the first stage takes commands and reports events as any worker does. The others only report their
    status.
    """

    def __init__(self, config: WorkerConfig, read_adapter: ReadAdapter = read_local_adapter) -> None:
        self._inbox = StageInbox()
        # Each session has its own jobs, so that nothing which an earlier engine has begun reaches a later one.
        self._sessions: SimpleQueue[tuple[StageSession, JobQueue]] = SimpleQueue()
        self._newest_jobs: JobQueue = SimpleQueue()
        self._has_engine = False
        super().__init__(config, read_adapter)

    def send(self, frame: bytes | StageSession) -> None:
        """Hand over a packed `CommandFrame`, or a session that is to replace the present one. One caller at a time."""
        if isinstance(frame, bytes):
            self._newest_jobs.put(frame)
            return
        self._newest_jobs.put(_end_session)
        self._newest_jobs = SimpleQueue()
        self._inbox.begin(frame.number)
        self._sessions.put((frame, self._newest_jobs))

    def deliver(self, message: StageMessage) -> None:
        """Take a message from the stage before this one."""
        was_overtaken = self._inbox.put(message)
        # The engine may have no step to finish, and so nothing else would make it take what is not a step.
        if self._has_engine and (was_overtaken or not isinstance(message.operation, Forward)):
            self._newest_jobs.put("wake")

    def close(self) -> None:
        self._is_closed = True
        self.send(StageSession(-1))

    def _load_and_serve(self) -> NoReturn:
        with open_stage(self._config, self._report_progress) as loaded:
            gc.freeze()
            self._reports.is_punctual = False
            self._has_engine = loaded.engine_parts is not None
            resting = WorkerStatus("ready", pid=os.getpid(), progress=1.0, warning=loaded.warning)
            while True:
                self._status = resting
                self._reports.put(resting)
                session, self._jobs = self._sessions.get()
                if self._is_closed:
                    raise WorkerClosed
                if session.send_on is None:
                    continue
                self._status = replace(resting, session=session.number)
                links = StageLinks(session.number, self._inbox, session.send_on)
                with suppress(SessionEnded):
                    if loaded.engine_parts:
                        self._run_engine(loaded.engine_parts, links)
                    else:
                        self._pass_operations_on(loaded.model, links)
                self._watchdog = None
                self._reports.discard_events()
                self._reports.set_busy(False)

    def _pass_operations_on(self, model: StageModel, links: StageLinks) -> NoReturn:
        """It reports no more often than an idle worker, since each frame takes time from its layers."""
        watchdog = self._watchdog = StepWatchdog(_LaterStage(model), heartbeat_seconds=HEARTBEAT_SECONDS)
        while True:
            with watchdog.sleeping():
                operation = links.receive()
            with watchdog.watch_step():
                links.send(model.carry_out(operation))

    def _run_engine(self, parts: EngineParts, links: StageLinks) -> NoReturn:
        model = parts.model
        assert isinstance(model, PipelineModel)
        self._reports.put(replace(self._status, state="loading"))  # so that the next status is reported at once
        stages = model.join(links)
        engine = new_engine(parts)
        watchdog = self._watchdog = StepWatchdog(engine, min(stage.slowest_flops for stage in stages))
        driver = driver_for(engine, self._jobs, self._read_adapter)
        status = _with_stages(self._status, model, stages)
        reply = self._reports.put_store_reply
        with with_page_store(driver, self._config, status, watchdog, self._jobs, reply) as stored:
            driver, self._status = stored
            try:
                self._serve(driver, watchdog)
            finally:
                model.leave()  # before the page store closes, since that waits for the pages that it has asked for

    def _run_next_job(self, driver: EngineDriver, watchdog: StepWatchdog) -> None:
        """First do what has come round from the other stages, since the wait for a job may be long."""
        assert isinstance(driver.engine, Engine)
        with watchdog.watch_step():
            driver.engine.catch_up()
        super()._run_next_job(driver, watchdog)


def start_worker(config: WorkerConfig, read_adapter: ReadAdapter = read_local_adapter) -> Worker:
    """Start a whole worker, or the stage of one that `config` names."""
    return StageWorker(config, read_adapter) if config.stage else Worker(config, read_adapter)


def _end_session() -> NoReturn:
    raise SessionEnded


def _with_stages(status: WorkerStatus, model: StageModel, stages: Sequence[StageSummary]) -> WorkerStatus:
    """Return the status of the whole worker.

    Neighbours with the same device count as one run of layers, since where they meet changes no bit. The router thus
    takes them for the same kind of worker as any other with that device.
    """
    placement = []
    for (device, name), alike in groupby((stage.placement for stage in stages), lambda run: (run.device, run.name)):
        runs = list(alike)
        layers, size_bytes = sum(run.layers for run in runs), sum(run.size_bytes for run in runs)
        placement.append(DevicePlacement(device, name, layers, size_bytes))
    first, last = placement[0], placement[-1]
    return replace(
        status,
        head_device="" if (first.device, first.name) == (last.device, last.name) else first.name,
        device="cuda" if any(run.device == "cuda" for run in placement) else "cpu",
        kernels="+".join(dict.fromkeys(stage.kernels for stage in stages)),
        total_pages=model.sizes.pages,
        slots=model.sizes.slots,
        request_tokens=model.sizes.request_tokens,
        takes_images=model.spec.vision is not None,
        pool_bytes=sum(stage.pool_bytes for stage in stages),
        placement=tuple(placement),
    )
