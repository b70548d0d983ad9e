"""A pipeline as its supervisor sees it: one worker, which is loading, silent or lost whenever any stage is."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from treadle.daemon.cluster.pipeline.pipeline import Pipeline
from treadle.daemon.cluster.pipeline.stage import RunningStage
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.status import WorkerStatus

POLL_SECONDS = 0.05  # while stages start and load
SERVING_POLL_SECONDS = 0.25  # Each look takes a little time from any stage on the daemon's machine.
MAX_POLL_SECONDS = 0.5  # No more than this counts as a stage's silence, so that a pause of the daemon blames none.


class PipelineConnection:
    """The `WorkerConnection` to one session of a pipeline. Commands go to the first stage, and its frames come back.

    After a failure, `suspend` takes the place of `close`. The next connection then loads only the lost stages.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._is_over = False
        self._lock = threading.Lock()  # so that no session begins after the end
        self._session = 0
        self._has_begun = False  # whether the first stage has reported from that session
        self._first_stage_frames: SimpleQueue[bytes | None] = SimpleQueue()  # None tells of a stage's loss
        self._polled_at = time.monotonic()

    def send(self, frame: bytes) -> None:
        if self._session and not self._is_over:
            self.pipeline.stages[0].connection.send(frame)

    def frames(self) -> Iterator[bytes]:
        for source in (self._while_starting(), self._while_loading(), self._while_serving()):
            for frame in source:
                if self._is_over:
                    return
                if frame:
                    yield frame

    def suspend(self) -> None:
        """Give up the requests, and leave the stages that still work loaded. It does not block."""
        with self._lock:
            self._is_over = True
            if self._session:
                self.pipeline.stages[0].on_frame = None
                self.pipeline.end_session()
            self.pipeline.is_suspended = True

    def close(self) -> None:
        self._is_over = True
        self.pipeline.close()

    def _while_starting(self) -> Iterator[bytes]:
        for _ in self.pipeline.start_stages():
            yield ReportFrame(WorkerStatus()).pack()  # With no progress, requests wait only as long as in an outage.
            time.sleep(POLL_SECONDS)

    def _while_loading(self) -> Iterator[bytes]:
        stages = self.pipeline.stages
        while not all(stage.state == "ready" for stage in stages):
            statuses = [stage.status for stage in stages]
            progress = sum(status.progress for status in statuses) / len(stages)
            yield self._failure(stages) or ReportFrame(WorkerStatus(pid=statuses[0].pid, progress=progress)).pack()
            time.sleep(POLL_SECONDS)

    def _while_serving(self) -> Iterator[bytes | None]:
        """It yields None where it has no frame, so that it can be given up."""
        first_stage, *later_stages = stages = self.pipeline.stages
        with self._lock:
            if self._is_over:
                return
            first_stage.on_frame = self._first_stage_frames.put
            for stage in stages:
                stage.on_loss = partial(self._first_stage_frames.put, None)
            self._session = self.pipeline.begin_session()
        while True:
            frame = None
            with suppress(Empty):
                frame = self._first_stage_frames.get(timeout=SERVING_POLL_SECONDS)
            if frame and not self._has_begun:
                status = ReportFrame.unpack(frame).status
                self._has_begun = status.session == self._session and status.state == "ready"
            if self._has_begun and frame:
                # The first stage's heartbeat does not vouch for the others.
                is_misleading = any(stage.is_late for stage in later_stages) and _is_bare_heartbeat(frame)
                yield None if is_misleading else frame
            if self._first_stage_frames.empty():  # so that no token is lost with the stage
                yield self._failure(stages)

    def _failure(self, stages: list[RunningStage]) -> bytes | None:
        """Count the stages' silence. Raise if one is lost, or return the frame of one that has reported a fault."""
        now = time.monotonic()
        seconds = min(now - self._polled_at, MAX_POLL_SECONDS)
        self._polled_at = now
        for stage in stages:
            stage.count_silence(seconds)
        for stage in stages:
            if stage.loss:
                raise stage.loss
            is_passed_on = stage is stages[0] and self._has_begun  # Its own frames then tell of a fault.
            if not is_passed_on and stage.status.state == "failed":
                fault = stage.status
                error = stage.explain(fault.error)
                return ReportFrame(
                    replace(stages[0].status, state="failed", error=error, traceback=fault.traceback)
                ).pack()
        return None


def _is_bare_heartbeat(frame: bytes) -> bool:
    report = ReportFrame.unpack(frame)
    return not (report.events or report.store_replies) and report.status.state == "ready"
