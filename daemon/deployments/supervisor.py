"""One place's workers, one after another: starting each, listening to it, and noticing its end."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from treadle.daemon.cluster.interface import NodeLostError, WorkerConnection, WorkerResources
from treadle.daemon.routing.router import Blame, Router
from treadle.daemon.system.threads import in_thread
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.status import WorkerStatus

log = logging.getLogger(__name__)

Goal = Literal["serve", "replace", "rest", "leave"]  # all but the first drain the worker that is there


@dataclass(frozen=True, slots=True)
class HealthTimeouts:
    """Silence is counted in beats of the event loop, so that a daemon which was itself paused blames nobody."""

    beat_seconds: float = 0.1
    quiet_beats: int = 7  # then a busy worker's requests move to a twin. It doubles after each false alarm
    silent_beats: int = 100  # then a ready worker is replaced
    loading_beats: int = 1200  # and one that is starting or loading
    survey_beats: int = 10  # between looks at the cluster's nodes
    outage_seconds: float = 60  # how long requests wait while no worker is ready or loading
    queue_seconds: float = float("inf")  # how long one waits for a slot
    drain_seconds: float = 30  # how long a draining worker's requests have to finish, before they are moved
    first_delay_seconds: float = 0.5  # before the second replacement in a row; it doubles from there
    longest_delay_seconds: float = 30
    steady_seconds: float = 60  # ends a run of false alarms, or of failures, as a generated token also does


@dataclass(frozen=True, slots=True)
class Verdict:
    cause: str  # empty if the worker was drained
    blame: Blame = "none"
    is_of_node: bool = False


class WorkerSupervisor:
    def __init__(self, id: int, place: WorkerResources, router: Router, patience: HealthTimeouts) -> None:
        self.id, self.resources, self._router, self._patience = id, place, router, patience
        self.status = WorkerStatus()
        self.link: WorkerConnection | None = None
        self.restarts = 0
        self.is_failing = False  # its last worker never became ready
        self.goal: Goal = "serve"
        self._loop = asyncio.get_running_loop()
        self._verdict: asyncio.Future[Verdict] | None = None  # while a worker lives
        self._silent_beats = self._busy_beats = 0  # since its last frame; the second counts those with requests
        self._quiet_beats, self._alarm_at = patience.quiet_beats, float("-inf")
        self._is_quiet = False
        self._drain_by = 0.0

    @property
    def state(self) -> str:
        """loading, ready, silent, draining, drained or failed."""
        if self.goal != "serve":
            return "draining" if self._verdict else "drained"
        return "silent" if self._is_quiet else self.status.state

    def aim(self, goal: Goal, seconds: float | None = None) -> None:
        self.goal = goal
        self._drain_by = self._loop.time() + (self._patience.drain_seconds if seconds is None else seconds)
        self._router.accept(self.id, goal == "serve" and not self._is_quiet)

    def end(self, verdict: Verdict) -> None:
        if self._verdict and not self._verdict.done():
            self._verdict.set_result(verdict)

    async def live(
        self, connect: Callable[[], WorkerConnection], receive: Callable[["WorkerSupervisor", ReportFrame], None]
    ) -> Verdict:
        """Start a worker, and pass on its reports until it is lost or drained."""
        self.status, self._silent_beats, self._is_quiet = WorkerStatus(), 0, False
        verdict: asyncio.Future[Verdict] = self._loop.create_future()
        self._verdict = verdict
        in_thread(f"worker-{self.id}", lambda: self._listen(verdict, connect, receive)).cancel()
        try:
            return await verdict
        finally:
            link, self.link, self._verdict, self._is_quiet = self.link, None, None, False
            if link and not verdict.cancelled():
                _close_soon(link)

    def beat(self) -> None:
        if not self._verdict:
            return
        patience, busy_slots = self._patience, self._router.busy_slots(self.id)
        is_ready = self.status.state == "ready"
        was_heard = is_ready or self.status.pid
        self._silent_beats += 1
        self._busy_beats = self._busy_beats + 1 if busy_slots else 0
        if self._silent_beats > (patience.silent_beats if is_ready else patience.loading_beats):
            self.end(Verdict("it stopped sending heartbeats" if was_heard else "it was never started"))
        elif self.goal != "serve" and (not busy_slots or self._loop.time() >= self._drain_by):
            self.end(Verdict("", "drain"))
        elif self._busy_beats > self._quiet_beats and self._router.has_twin(self.id):
            # The twin gives the same bytes, so all that a false alarm costs is computing the prompts again.
            log.warning("worker %d is silent, so its %d requests go on elsewhere", self.id, busy_slots)
            self._is_quiet = True
            self._router.evacuate(self.id, "it stopped sending heartbeats")
        elif self._loop.time() - self._alarm_at > patience.steady_seconds:
            self._quiet_beats = patience.quiet_beats

    def _listen(
        self,
        verdict: asyncio.Future[Verdict],
        connect: Callable[[], WorkerConnection],
        receive: Callable[["WorkerSupervisor", ReportFrame], None],
    ) -> None:
        """On a thread of its own. Once the verdict is in, the worker's requests may be running elsewhere."""

        def on_loop(action: Callable[..., None], *arguments: object) -> None:
            self._loop.call_soon_threadsafe(lambda: None if verdict.done() else action(*arguments))

        def adopt(link: WorkerConnection) -> None:
            if verdict.done():
                _close_soon(link)
            else:
                self.link = link

        try:
            link = connect()
            self._loop.call_soon_threadsafe(adopt, link)
            end = Verdict("it was closed")
            for frame in link.frames():
                report = ReportFrame.unpack(frame)
                on_loop(self._hear, report, receive)
                if report.status.state == "failed":  # It has reported every token before the step that failed.
                    end = Verdict(report.status.error, "any")
                    break
        except Exception as error:
            cause = " ".join(str(error).split()) or type(error).__name__
            end = Verdict(cause, is_of_node=True) if isinstance(error, NodeLostError) else Verdict(cause, "new")
        on_loop(self.end, end)

    def _hear(self, report: ReportFrame, receive: Callable[["WorkerSupervisor", ReportFrame], None]) -> None:
        self._silent_beats = self._busy_beats = 0
        if report.status.state == "failed":  # Its free slots are of no use.
            self._router.accept(self.id, False)
        elif self._is_quiet:
            log.info("worker %d is heard again", self.id)
            self._is_quiet, self._quiet_beats, self._alarm_at = False, 2 * self._quiet_beats, self._loop.time()
            self._router.accept(self.id, self.goal == "serve")
        receive(self, report)


def _close_soon(link: WorkerConnection) -> None:
    def close() -> None:
        with suppress(Exception):  # it is dead already, or the cluster is
            link.close()

    in_thread("close", close).cancel()  # nothing waits for it: a hung worker may take its time
