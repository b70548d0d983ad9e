"""Runs one worker at a time on one share of the cluster: starts it, listens to it, and notices its end."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from treadle.daemon.cluster.errors import NodeLostError, one_line
from treadle.daemon.cluster.interface import WorkerConnection, WorkerResources
from treadle.daemon.cluster.pipeline.connection import PipelineConnection
from treadle.daemon.cluster.pipeline.stage import RunningStage
from treadle.daemon.deployments.store_channel import StoreChannel
from treadle.daemon.routing.failover import NO_HEARTBEAT, HealthTimeouts, HeartbeatMonitor, WorkerExit
from treadle.daemon.routing.router import Router
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.protocol.frames import CommandFrame, ReportFrame
from treadle.workers.protocol.status import GpuLayout, WorkerStatus

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10

# What a supervisor is to bring about. All but the first begin by draining the worker that is there.
WorkerGoal = Literal[
    "serve",  # keep a worker running
    "replace",  # start a new worker, and then serve
    "drain",  # stay drained until told otherwise
    "remove",  # leave the pool for good
]

ReportHandler = Callable[["WorkerSupervisor", ReportFrame], None]


class WorkerLoss(NamedTuple):
    """When and why a worker was lost."""

    at: float  # Unix time
    cause: str


class WorkerSupervisor:
    """What the operator sees as one worker: an id that stays while the processes behind it are replaced.

    The pool calls `run_worker` again and again. When a worker counts as lost is decided in routing/failover.py.
    """

    def __init__(self, id: int, resources: WorkerResources, router: Router, timeouts: HealthTimeouts) -> None:
        self.id = id
        self.resources = resources
        self.status = WorkerStatus()  # from the worker's latest report
        self.connection: WorkerConnection | None = None
        self.goal: WorkerGoal = "serve"
        self.restarts = 0
        self.last_loss: WorkerLoss | None = None  # which outlasts the restart, unlike the status's error
        self.gpu_layout: GpuLayout | None = None  # which its next worker keeps, so that it gives the same bits
        self.max_threads: int | None = None  # the limit that its worker was last sent
        self.was_killed = False  # its last worker's process died without reporting a cause
        self.is_crash_looping = False  # its last worker failed before it was ready
        self.passed_over: set[int] = set()  # ids of requests that a whole step has left unstarted on the worker
        self.store_channel = StoreChannel(id)
        self._last_flush: asyncio.Task[None] | None = None  # of its page store, at the end of a drain
        self._router = router
        self._timeouts = timeouts
        self._loop = asyncio.get_running_loop()
        self._exit: asyncio.Future[WorkerExit] | None = None  # None while there is no worker
        self._heartbeats = HeartbeatMonitor(timeouts)
        self._is_silent = False  # its requests were moved away, and it has not been heard since
        self._drain_deadline = 0.0
        self._suspended: PipelineConnection | None = None  # a lost worker's, whose other stages await the next
        self._closing: asyncio.Future[None] | None = None  # of its last worker

    @property
    def state(self) -> str:
        """One of loading, ready, silent, draining, drained and failed."""
        if self.goal != "serve":
            return "draining" if self._exit else "drained"
        return "silent" if self._is_silent else self.status.state

    @property
    def is_leaving(self) -> bool:
        """Whether it is giving up its resources for good."""
        return self.goal == "remove"

    @property
    def stages(self) -> list[RunningStage]:
        """The processes of its worker, if that is a pipeline."""
        connection = self.connection or self._suspended
        return connection.pipeline.stages if isinstance(connection, PipelineConnection) else []

    def set_goal(self, goal: WorkerGoal, drain_seconds: float | None = None) -> None:
        """Change the goal. Requests that outlast `drain_seconds` are moved; None is the usual timeout."""
        if drain_seconds is None:
            drain_seconds = self._timeouts.drain_seconds
        self.goal = goal
        self._last_flush = None
        self._drain_deadline = self._loop.time() + drain_seconds
        self._router.set_accepting(self.id, goal == "serve" and not self._is_silent)
        if goal != "serve" and not self._exit:
            self._begin_closing()

    async def run_worker(self, connect: Callable[[], WorkerConnection], on_report: ReportHandler) -> WorkerExit:
        """Start a worker, and pass on its reports until it is lost or drained."""
        self.status = WorkerStatus()
        self.passed_over = set()
        self.max_threads = None
        self._heartbeats.reset()
        exited: asyncio.Future[WorkerExit] = self._loop.create_future()
        self._exit = exited
        listening = run_in_thread(f"worker-{self.id}", lambda: self._listen(exited, connect, on_report))
        listening.cancel()  # The thread goes on, and nothing waits for it.
        try:
            return await exited
        finally:
            if not exited.cancelled():  # Otherwise `close` ends the worker, or at shutdown the cluster does.
                self._suspend_or_close(exited.result())
            self._exit = None
            self._is_silent = False

    def limit_threads(self, max_threads: int) -> None:
        """Tell a worker that is ready how many threads it may use, unless it knows."""
        if self.connection and self.status.state == "ready" and max_threads != self.max_threads:
            self.max_threads = max_threads
            self.connection.send(CommandFrame(max_threads=max_threads).pack())

    @property
    def store_connection(self) -> WorkerConnection | None:
        """The connection to its worker, if that is well and saves KV pages to a folder."""
        has_folder = self.status.state == "ready" and self.status.store and self.status.store.has_folder
        return self.connection if has_folder and not self._is_silent else None

    async def flush_store(self) -> None:
        """Wait for a while until its worker has written the KV pages that are still unsaved."""
        if connection := self.store_connection:
            await self.store_channel.flush(connection)

    async def close(self) -> None:
        """End any worker that is left, and wait for a while until the last has gone, and its memory with it."""
        await self.flush_store()
        self._begin_closing()
        if self._closing:
            await asyncio.wait([self._closing], timeout=CLOSE_SECONDS)

    def _suspend_or_close(self, worker_exit: WorkerExit) -> None:
        """Let go of a worker that has ended. A pipeline that is to be restarted keeps the stages that still work."""
        if isinstance(self.connection, PipelineConnection) and worker_exit.is_failure and self.goal == "serve":
            self.connection.suspend()
            self._suspended, self.connection = self.connection, None
            self.store_channel.fail_all()
        else:
            self._begin_closing()

    def _begin_closing(self) -> None:
        if connection := self.connection or self._suspended:
            self._closing = _close_in_background(connection)
            self.connection = self._suspended = None
            self.store_channel.fail_all()

    def end_worker(self, worker_exit: WorkerExit) -> None:
        """Make `run_worker` return `worker_exit`. Only a worker's first exit counts."""
        if self._exit and not self._exit.done():
            self._exit.set_result(worker_exit)

    def tick(self) -> None:
        """Check the worker's heartbeat and its drain. Call it every `HealthTimeouts.tick_seconds`."""
        if not self._exit:
            return
        now = self._loop.time()
        busy_slots = self._router.busy_slots(self.id)
        self._heartbeats.tick(is_busy=busy_slots > 0)
        if loss := self._heartbeats.loss(self.status):
            self.end_worker(loss)
        elif self.goal != "serve" and (not busy_slots or now >= self._drain_deadline):
            self._end_drain()
        elif self._is_silent:
            return
        elif self._heartbeats.should_fail_over(self._router.has_peer_of_same_kind(self.id)):
            self._is_silent = True
            self._router.evacuate(self.id, NO_HEARTBEAT, "silence", self.passed_over)
            moved_requests = busy_slots - self._router.busy_slots(self.id)
            log.warning("worker %d is silent, so %d of its requests go on elsewhere", self.id, moved_requests)
        else:
            self._heartbeats.forget_old_false_alarms(now)

    def _end_drain(self) -> None:
        """End the worker, once it has saved its pages."""
        if self.store_connection and not self._last_flush:
            self._last_flush = self._loop.create_task(self.flush_store())
        if not self._last_flush or self._last_flush.done():
            self.end_worker(WorkerExit.drained())

    def _listen(
        self, exited: asyncio.Future[WorkerExit], connect: Callable[[], WorkerConnection], on_report: ReportHandler
    ) -> None:
        """Connect, and hand each report to the event loop. It runs on a thread of its own.

        Whatever comes after the worker's exit is dropped, since its requests may be running elsewhere by then.
        """

        def call_on_loop(action: Callable[..., None], *arguments: object) -> None:
            self._loop.call_soon_threadsafe(lambda: None if exited.done() else action(*arguments))

        def adopt(connection: WorkerConnection) -> None:
            if exited.done():
                _close_in_background(connection)
            else:
                self.connection, self._suspended = connection, None

        try:
            connection = connect()
            self._loop.call_soon_threadsafe(adopt, connection)
            worker_exit = WorkerExit("it was closed")
            for frame in connection.frames():
                report = ReportFrame.unpack(frame)
                call_on_loop(self._handle_report, report, on_report)
                if report.store_replies:  # `close` waits for one, after `run_worker` has been cancelled.
                    self._loop.call_soon_threadsafe(self.store_channel.receive, report.store_replies)
                if report.status.state == "failed":
                    worker_exit = WorkerExit.reported_fault(report.status.error)
                    break
        except Exception as error:
            cause = one_line(error) or type(error).__name__
            is_node_lost = isinstance(error, NodeLostError)
            worker_exit = WorkerExit.node_unreachable(cause) if is_node_lost else WorkerExit.crashed(cause)
        call_on_loop(self.end_worker, worker_exit)

    def _handle_report(self, report: ReportFrame, on_report: ReportHandler) -> None:
        self._heartbeats.reset()
        if report.status.state == "failed":  # Its free slots are of no use.
            self._router.set_accepting(self.id, False)
        elif self._is_silent:
            log.info("worker %d is heard again", self.id)
            self._is_silent = False
            self._heartbeats.record_false_alarm(self._loop.time())
            self._router.set_accepting(self.id, self.goal == "serve")
        self._note_passed_over(report.status)
        self._log_store_error(report.status)
        on_report(self, report)

    def _log_store_error(self, new_status: WorkerStatus) -> None:
        old, new = self.status.store, new_status.store
        if new and new.write_error and not (old and old.write_error == new.write_error):
            log.warning("worker %d cannot save some KV pages: %s", self.id, new.write_error)

    def _note_passed_over(self, new_status: WorkerStatus) -> None:
        """Update `passed_over`. Every request arrives unstarted, so it counts only if still unstarted after a step."""
        has_stepped = new_status.steps > self.status.steps
        candidates = set(self.status.unstarted_requests) if has_stepped else self.passed_over
        self.passed_over = candidates.intersection(new_status.unstarted_requests)


def _close_in_background(connection: WorkerConnection) -> asyncio.Future[None]:
    """End a worker without waiting for it, since a hung worker may be slow to end."""

    def close() -> None:
        with suppress(Exception):  # It is dead already, or the cluster is.
            connection.close()

    return run_in_thread("close", close)
