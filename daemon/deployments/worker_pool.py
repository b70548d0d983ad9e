"""Keeps the wanted workers alive on the cluster's places, and carries frames between them and the router."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NoReturn

from treadle.daemon.cluster.interface import Cluster, WorkerResources
from treadle.daemon.deployments.supervisor import Goal, HealthTimeouts, Verdict, WorkerSupervisor
from treadle.daemon.routing.autoscaler import Autoscaler
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.router import Router
from treadle.kernels.backend import PAGE_TOKENS
from treadle.workers.config.worker_config import Fingerprint, WorkerConfig
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import WorkerStatus

log = logging.getLogger(__name__)


class WorkerPool:
    """Without a `scaler`, every place gets a worker."""

    def __init__(
        self,
        cluster: Cluster,
        config: WorkerConfig,
        scaler: Autoscaler | None,
        max_queue: int,
        patience: HealthTimeouts | None = None,
    ) -> None:
        self.cluster, self._scaler = cluster, scaler
        self.config = config  # once started: the pool and context that every worker has, and the most slots of any
        self._asked = config  # what a new worker is told
        self._seats: dict[int, WorkerSupervisor] = {}
        self.started = False  # every first worker has been ready or has failed
        self.most_slots = 0  # that there have been at once: a limit on calls, which must not fall as workers go
        self.kinds: frozenset[str] = frozenset()  # the kernels and placement of each worker that has served
        self._patience = patience = patience or HealthTimeouts()
        self.router = Router(
            max_queue, patience.outage_seconds, patience.queue_seconds, suspect_seconds=2 * patience.beat_seconds
        )
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._flush_due = False
        self._nodes: set[str] = set()  # that have a place
        self._shortfall = 0  # the wanted workers that have no place

    @property
    def workers(self) -> list[WorkerSupervisor]:
        return [self._seats[id] for id in sorted(self._seats)]

    @property
    def total_slots(self) -> int:
        """While no worker is ready, those that one will have."""
        return sum(seat.status.slots for seat in self._seats.values()) or self.config.slots

    @property
    def progress(self) -> float:
        return sum(seat.status.progress for seat in self.workers) / max(1, len(self._seats))

    async def changed(self) -> None:
        """Wait for news of a worker's loading, or of its coming or going."""
        await self._changed.wait()

    def submit(self, request: EngineRequest, sink: Callable[[GenerationEvent], None]) -> RoutedRequest:
        ticket = self.router.submit(request, sink)
        self._flush_soon()
        return ticket

    def cancel(self, request_id: int) -> None:
        self.router.cancel(request_id)
        self._flush_soon()

    def abandon(self, cause: str) -> None:
        self.router.abandon(cause)

    async def steer(self, seat: WorkerSupervisor, goal: Goal, drain_seconds: float | None = None) -> None:
        """Returns once the seat is drained, or for "serve" and "replace" once its worker is ready or has failed."""
        seat.aim(goal, drain_seconds)
        if goal == "serve" and seat.status.state == "failed":
            seat.status = WorkerStatus()
        self._announce()
        while seat.state in ("draining", "loading") or seat.goal == "replace":
            if self._seats.get(seat.id) is not seat:
                return
            await self.changed()

    async def run(self, fingerprint: Awaitable[Fingerprint] | None = None) -> None:
        """Runs until cancelled. Raises `TreadleError` if no node can start its workers, or the cluster is lost.

        Every worker must match `fingerprint`, which may still be being taken while the cluster starts.
        """
        await self.cluster.start()
        if fingerprint:
            self.config = self._asked = replace(self._asked, fingerprint=await fingerprint)
        try:
            async with asyncio.TaskGroup() as tasks:
                for job in (self.cluster.watch(), self._keep_time(), self._keep_seats(tasks)):
                    tasks.create_task(job)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _keep_time(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._patience.beat_seconds)
            seats = self._seats.values()
            for seat in seats:
                seat.beat()
            if self.started:
                self.router.tick(any(seat.state == "loading" and seat.status.progress for seat in seats))
            if self.started and self._scaler:
                # One that the operator has drained is not on its way, and so is not waited for.
                ready = sum(seat.state == "ready" or seat.goal == "rest" for seat in seats)
                self._scaler.update(
                    self._loop.time(), self.router.shortfall, self.router.running, self.config.slots, ready
                )
            self._flush_soon()

    async def _keep_seats(self, tasks: asyncio.TaskGroup) -> NoReturn:
        while True:
            wanted = self._scaler.wanted if self._scaler else None
            places = await self.cluster.places(wanted)
            self._nodes = {place.node for place in places}
            self._shed({place: rank for rank, place in enumerate(places)}, wanted)
            taken = {seat.resources for seat in self._seats.values()}
            free = [place for place in places if place not in taken]
            # One that keeps failing holds its place, and another is tried beside it.
            sound = sum(seat.goal != "leave" and not seat.is_failing for seat in self._seats.values())
            for place in free if wanted is None else free[: max(0, wanted - sound)]:
                tasks.create_task(self._keep_filled(self._add_seat(place)))
            self._note_shortfall(wanted or 1, len(places))
            await asyncio.sleep(self._patience.survey_beats * self._patience.beat_seconds)

    def _shed(self, ranks: dict[WorkerResources, int], wanted: int | None) -> None:
        """Let go of the seats whose place is gone, and of one that is more than is wanted."""
        for seat in self.workers:
            if seat.resources not in ranks:
                seat.aim("leave", 0)
                seat.end(Verdict(f"its node {seat.resources.node} has left the cluster"))
                self._announce()
        serving = [seat for seat in self.workers if seat.goal == "serve"]
        if wanted and len(serving) > wanted and sum(seat.state == "ready" for seat in serving) >= wanted:
            spare = max(serving, key=lambda seat: (seat.state != "ready", ranks[seat.resources]))
            log.info("worker %d is no longer needed", spare.id)
            spare.aim("leave")
            self._announce()

    def _add_seat(self, place: WorkerResources) -> WorkerSupervisor:
        id = next(id for id in count() if id not in self._seats)
        self._seats[id] = WorkerSupervisor(id, place, self.router, self._patience)
        if self.started:
            log.info("worker %d is starting on %s", id, place.node)
        return self._seats[id]

    def _note_shortfall(self, wanted: int, places: int) -> None:
        if (shortfall := max(0, wanted - places)) > self._shortfall:
            log.warning("the cluster has room for %d of %d workers: waiting for more nodes", places, wanted)
        self._shortfall = shortfall

    async def _keep_filled(self, seat: WorkerSupervisor) -> None:
        patience, delay = self._patience, 0.0
        while seat.goal != "leave":
            born = self._loop.time()
            verdict = await seat.live(lambda: self.cluster.connect(self._asked, seat.resources), self._receive)
            if seat.status.generated_tokens or self._loop.time() - born >= patience.steady_seconds or not verdict.cause:
                delay = 0.0
            seat.is_failing = bool(verdict.cause) and not seat.status.slots
            seat.status = WorkerStatus("failed", error=verdict.cause) if verdict.cause else WorkerStatus()
            self.router.lose(seat.id, verdict.cause or "it was drained", verdict.blame)
            self._flush_soon()
            if not self.started:
                self._start_if_settled()
            if verdict.is_of_node:  # A replacement waits until the cluster can have seen whether the node is gone.
                delay = max(delay, 2 * patience.survey_beats * patience.beat_seconds)
            if verdict.cause:
                when = f"will be replaced in {delay:g} s" if delay else "will be replaced now"
                fate = when if seat.goal in ("serve", "replace") else "is not replaced"
                log.warning("worker %d on %s is lost, and %s: %s", seat.id, seat.resources.node, fate, verdict.cause)
            self._announce()
            await self._rest(seat, delay)
            if verdict.cause:
                delay = min(max(2 * delay, patience.first_delay_seconds), patience.longest_delay_seconds)
            seat.restarts += 1
        del self._seats[seat.id]
        self._announce()

    async def _rest(self, seat: WorkerSupervisor, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while seat.goal == "serve" and seat.status.state == "failed":
                    await self.changed()
        while seat.goal == "rest":
            await self.changed()
        if seat.goal == "replace":
            seat.aim("serve")

    def _receive(self, seat: WorkerSupervisor, report: ReportFrame) -> None:
        was_loading, seat.status = seat.status.state == "loading", report.status
        if was_loading:
            if report.status.state == "ready":
                self._welcome(seat)
            self._announce()
        self.router.deliver(seat.id, report.events, report.status.speed)
        self._flush_soon()

    def _welcome(self, seat: WorkerSupervisor) -> None:
        seat.is_failing = False
        if seat.status.warning:
            log.warning("WARNING from worker %d: %s", seat.id, seat.status.warning)
        if self.started:
            log.info("worker %d on %s is ready", seat.id, seat.resources.node)
            self._admit([seat])
        else:
            self._start_if_settled()

    def _start_if_settled(self) -> None:
        """A node that cannot start a worker is no reason to do without the others."""
        seats = self.workers
        failed = [seat for seat in seats if seat.status.state == "failed" or seat.restarts]
        ready = [seat for seat in seats if seat.status.state == "ready"]
        if failed and self._nodes <= {seat.resources.node for seat in failed} and (not ready or len(self._nodes) == 1):
            seat = max(failed, key=lambda each: bool(each.status.error))
            raise TreadleError(f"worker {seat.id} did not start: {seat.status.error}")
        if ready and len({*failed, *ready}) == len(seats):
            # Any request may go to any worker, so the door promises only the least context, and later ones keep to it.
            tokens = min(seat.status.request_tokens for seat in ready)
            self._asked = replace(self._asked, request_tokens=tokens, is_context_settled=not self._asked.request_tokens)
            self.started = True
            self._admit(ready)

    def _admit(self, joining: list[WorkerSupervisor]) -> None:
        ready = [seat.status for seat in self._seats.values() if seat.status.state == "ready"]
        slots, pages = max(self.config.slots, *(each.slots for each in ready)), min(each.total_pages for each in ready)
        self.config = replace(self._asked, slots=slots, pool_tokens=pages * PAGE_TOKENS)
        self.most_slots = max(self.most_slots, self.total_slots)
        for seat in joining:
            status = seat.status
            kind = repr([status.kernels, *((run.device, run.name, run.layers) for run in status.placement)])
            self.kinds |= {kind}
            self.router.join(seat.id, status.slots, status.total_pages * PAGE_TOKENS, kind)
            self.router.accept(seat.id, seat.goal == "serve")

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _flush_soon(self) -> None:
        """A message costs the same whatever it holds, so the commands of one loop turn share a frame."""
        if self.router.has_commands and not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        for worker_id, commands in self.router.take_commands().items():
            if link := self._seats[worker_id].link:
                link.send(commands.pack())
