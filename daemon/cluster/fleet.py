"""Keeps the wanted number of workers alive, and carries frames between them and the router."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from treadle.daemon.cluster.link import HEARTBEAT_SECONDS, Cluster, Link
from treadle.daemon.router import Router, Ticket
from treadle.daemon.threads import in_thread
from treadle.kernels.backend import PAGE_TOKENS
from treadle.workers.config import WorkerConfig
from treadle.workers.errors import TreadleError
from treadle.workers.protocol import Event, Report, Request, Status

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Patience:
    """Silence is counted in beats of the event loop, so that a daemon which was itself paused blames nobody."""

    beat_seconds: float = HEARTBEAT_SECONDS
    silent_beats: int = 10  # for a ready worker
    loading_beats: int = 120  # for one that is starting or loading
    outage_seconds: float = 60  # how long requests wait while no worker is ready
    first_delay_seconds: float = 0.5  # before the second replacement in a row; it doubles from there
    longest_delay_seconds: float = 30
    steady_seconds: float = 60  # a worker that lasts this long ends the run of failures


@dataclass(slots=True)
class Seat:
    """A place for one worker, which each replacement takes over."""

    id: int
    status: Status
    link: Link | None = None
    restarts: int = 0
    silent_beats: int = 0


class Fleet:
    def __init__(
        self, cluster: Cluster, config: WorkerConfig, workers: int, max_queue: int, patience: Patience | None = None
    ) -> None:
        self.cluster = cluster
        self.config = config  # once started, its slots, pool and request context are what every worker has room for
        self._asked = config  # what a new worker is told
        self.seats = [Seat(index, Status()) for index in range(workers)]
        self.started = False  # every worker has been ready; until then, a failure ends the daemon
        self._patience = patience or Patience()
        self.router = Router(max_queue, self._patience.outage_seconds)
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._flush_due = False

    @property
    def progress(self) -> float:
        return sum(seat.status.progress for seat in self.seats) / len(self.seats)

    async def changed(self) -> None:
        """Wait for news of the first loading."""
        self._changed.clear()
        await self._changed.wait()

    def submit(self, request: Request, sink: Callable[[Event], None]) -> Ticket:
        ticket = self.router.submit(request, sink)
        self._flush_soon()
        return ticket

    def cancel(self, request_id: int) -> None:
        self.router.cancel(request_id)
        self._flush_soon()

    def abandon(self, cause: str) -> None:
        self.router.abandon(cause)

    async def run(self) -> None:
        """Runs until cancelled. Raises `TreadleError` if a worker cannot start at all, or the cluster is lost."""
        await self.cluster.start()
        try:
            async with asyncio.TaskGroup() as tasks:
                for job in (self.cluster.watch(), self._keep_time(), *map(self._keep_filled, self.seats)):
                    tasks.create_task(job)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _keep_time(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._patience.beat_seconds)
            if self.started:
                self.router.tick(self._loop.time())

    async def _keep_filled(self, seat: Seat) -> NoReturn:
        patience, delay = self._patience, 0.0
        while True:
            born = self._loop.time()
            cause = await self._one_life(seat)
            if not self.started:
                raise TreadleError(f"worker {seat.id} did not start: {cause}")
            seat.status = Status("failed", error=cause)
            self.router.lose(seat.id, cause)
            self._flush_soon()
            if self._loop.time() - born >= patience.steady_seconds:
                delay = 0.0
            when = f"in {delay:g} s" if delay else "now"
            log.warning("worker %d is lost, and will be replaced %s: %s", seat.id, when, cause)
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, patience.first_delay_seconds), patience.longest_delay_seconds)
            seat.restarts += 1

    async def _one_life(self, seat: Seat) -> str:
        """Start a worker and serve through it until it is lost. Returns the cause."""
        seat.status, seat.silent_beats = Status(), 0
        try:
            link = seat.link = await in_thread("connect", lambda: self.cluster.connect(self._asked, seat.id))
        except Exception as error:
            return _one_line(error)
        listening = in_thread(f"worker-{seat.id}", lambda: self._listen(seat, link))
        try:
            while not (await asyncio.wait([listening], timeout=self._patience.beat_seconds))[0]:
                seat.silent_beats += 1
                ready = seat.status.state == "ready"
                if seat.silent_beats > (self._patience.silent_beats if ready else self._patience.loading_beats):
                    cause = "it stopped sending heartbeats" if ready or seat.status.pid else "it was never started"
                    break
            else:
                cause = listening.result()
        finally:
            seat.link = None
            listening.cancel()
        in_thread("close", lambda: _close(link)).cancel()  # nothing waits for it: a hung worker may take its time
        return cause

    def _listen(self, seat: Seat, link: Link) -> str:
        """On the link's own thread."""
        try:
            for frame in link.frames():
                report = Report.unpack(frame)
                self._loop.call_soon_threadsafe(self._receive, seat, link, report)
                if report.status.state == "failed":
                    return report.status.error
        except Exception as error:
            return _one_line(error)
        return "it was closed"

    def _receive(self, seat: Seat, link: Link, report: Report) -> None:
        if seat.link is not link:  # given up for lost, and its requests may be running elsewhere
            return
        was_loading = seat.status.state == "loading"
        seat.status, seat.silent_beats = report.status, 0
        if was_loading and report.status.state == "ready":
            self._welcome(seat)
        if not self.started:
            self._changed.set()
        self.router.deliver(seat.id, report.events)
        self._flush_soon()

    def _welcome(self, seat: Seat) -> None:
        """Any request may go to any worker, so the door can promise only what the smallest has."""
        if seat.status.warning:
            log.warning("WARNING from worker %d: %s", seat.id, seat.status.warning)
        ready = [each.status for each in self.seats if each.status.state == "ready"]
        if self.started:
            log.info("worker %d is ready again", seat.id)
            joining = [seat]
        elif len(ready) == len(self.seats):
            # A replacement must keep that promise, whatever memory it finds. Only its pool may differ.
            slots, request_tokens = min(each.slots for each in ready), min(each.request_tokens for each in ready)
            self._asked = replace(self._asked, slots=slots, request_tokens=request_tokens)
            self.started, joining = True, self.seats
            self._changed.set()
        else:
            return
        self.config = replace(self._asked, pool_tokens=min(each.total_pages for each in ready) * PAGE_TOKENS)
        for each in joining:
            self.router.join(each.id, self.config.slots, each.status.total_pages * PAGE_TOKENS)

    def _flush_soon(self) -> None:
        """A message costs the same whatever it holds, so the commands of one loop turn share a frame."""
        if self.router.has_commands and not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        for worker_id, commands in self.router.take_commands().items():
            if link := self.seats[worker_id].link:
                link.send(commands.pack())


def _close(link: Link) -> None:
    with suppress(Exception):  # it is dead already, or the cluster is
        link.close()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
