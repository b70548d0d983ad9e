"""Keeps the wanted number of workers running on the cluster, and carries frames between them and the router."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NoReturn, Protocol

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.cluster.interface import WorkerConnection, WorkerResources
from treadle.daemon.deployments.supervisor import WorkerGoal, WorkerLoss, WorkerSupervisor
from treadle.daemon.routing.autoscaler import Autoscaler
from treadle.daemon.routing.failover import HealthTimeouts, RestartBackoff, WorkerExit
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.router import Router
from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.config.worker_config import Fingerprint, WorkerConfig
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import WorkerStatus

log = logging.getLogger(__name__)


class WorkerSource(Protocol):
    """Where a pool gets its workers."""

    def allocatable(self, wanted_workers: int | None) -> list[WorkerResources]:
        """The resources that the pool's workers have and may keep, and those that it may take now, best first."""

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConnection:
        """Start a worker. May block."""


class WorkerStartError(TreadleError):
    """A pool's first workers did not start."""

    def __init__(self, worker: WorkerSupervisor) -> None:
        super().__init__(f"worker {worker.id} did not start: {worker.status.error}")
        self.was_killed = worker.was_killed


class WorkerPool:
    """One model's workers, each under a `WorkerSupervisor`, and the router in front of them.

    Without an autoscaler, it runs as many workers as there is room for. The pools of one daemon share `worker_ids`,
    the set of ids in use.
    """

    def __init__(
        self,
        source: WorkerSource,
        config: WorkerConfig,
        autoscaler: Autoscaler | None,
        max_queue: int,
        timeouts: HealthTimeouts | None = None,
        ledger: Ledger | None = None,
        worker_ids: set[int] | None = None,
    ) -> None:
        timeouts = timeouts or HealthTimeouts()
        self.router = Router(
            max_queue,
            timeouts.outage_seconds,
            timeouts.queue_seconds,
            suspect_hold_seconds=timeouts.suspect_hold_seconds,
            ledger=ledger,
        )
        self.config = config  # once started: the KV pool and context that every worker has, and the most slots of any
        self.has_started = False  # each of the first workers has been ready or has failed
        self.peak_slots = 0  # the most slots ever at once. It limits a call's `n`, so it never falls as workers go
        self.worker_kinds: frozenset[str] = frozenset()  # of every worker that has served
        self.takes_images = False  # once started: whether every worker has the projector

        self._source = source
        self._worker_ids = set() if worker_ids is None else worker_ids
        self._new_worker_config = config
        self._autoscaler = autoscaler
        self._timeouts = timeouts
        self._supervisors: dict[int, WorkerSupervisor] = {}  # by id
        self._nodes: set[str] = set()  # that have room for a worker
        self._has_new_room = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._is_flush_scheduled = False

    @property
    def workers(self) -> list[WorkerSupervisor]:
        """The supervisors, in the order of their ids."""
        return [self._supervisors[worker_id] for worker_id in sorted(self._supervisors)]

    @property
    def total_slots(self) -> int:
        """The slots of all workers. While none is ready, those that one will have."""
        return sum(worker.status.slots for worker in self._supervisors.values()) or self.config.slots

    @property
    def gpu_bytes(self) -> int:
        """The memory that one worker takes on its GPUs."""
        placements = (worker.status.placement for worker in self._supervisors.values())
        return max((sum(run.size_bytes for run in runs if run.device == "cuda") for runs in placements), default=0)

    @property
    def loading_progress(self) -> float:
        """How far the workers have come in loading, on average, from 0 to 1."""
        return sum(worker.status.progress for worker in self.workers) / max(1, len(self._supervisors))

    async def wait_for_change(self) -> None:
        """Wait for news of a worker's loading, or of its coming or going."""
        await self._changed.wait()

    def submit(self, request: EngineRequest, sink: Callable[[GenerationEvent], None]) -> RoutedRequest:
        """Hand a request to the router, as `Router.submit` does, and send it on once it has a slot."""
        routed = self.router.submit(request, sink)
        self._flush_soon()
        return routed

    def cancel(self, request_id: int) -> None:
        self.router.cancel(request_id)
        self._flush_soon()

    def fail_all_requests(self, cause: str) -> None:
        """End every request with this error, and refuse new ones."""
        self.router.fail_all_requests(cause)

    async def reach_goal(self, worker: WorkerSupervisor, goal: WorkerGoal, drain_seconds: float | None = None) -> None:
        """Set a worker's goal, and wait until it is drained, or for "serve" and "replace" is ready or has failed."""
        worker.set_goal(goal, drain_seconds)
        if goal == "serve" and worker.status.state == "failed":
            worker.status = WorkerStatus()  # This cuts its restart delay short.
        self._notify_changed()
        while worker.state in ("draining", "loading") or worker.goal == "replace":
            if self._supervisors.get(worker.id) is not worker:
                return
            await self.wait_for_change()

    def remove_worker(self, worker: WorkerSupervisor, drain_seconds: float | None = None) -> None:
        """Drain a worker, and give up its resources."""
        worker.set_goal("remove", drain_seconds)
        self._notify_changed()

    def look_for_room(self) -> None:
        """Ask the source for resources now, and not only at the next poll."""
        self._has_new_room.set()

    def take_over_from(self, predecessor: "WorkerPool", keeps_to_gpus: bool) -> None:
        """Before `run`, aim at as many workers as the pool that this one replaces. If those use GPUs, so must these."""
        workers = [worker for worker in predecessor.workers if not worker.is_leaving]
        if autoscaler := self._autoscaler:
            autoscaler.wanted_workers = min(autoscaler.max_workers, max(autoscaler.min_workers, len(workers)))
        if keeps_to_gpus and workers and all(worker.status.device == "cuda" for worker in workers):
            self.config = replace(self.config, needs_gpu=True)

    async def run(self, fingerprint: Fingerprint | None = None) -> None:
        """Start the workers, and keep them running until cancelled. Every worker must match `fingerprint`.

        Raises `WorkerStartError` if no node can start its workers.
        """
        self.config = self._new_worker_config = replace(self.config, fingerprint=fingerprint)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick_forever())
                tasks.create_task(self._reconcile_forever(tasks))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def close(self) -> None:
        """End the workers, once `run` has ended, and wait until they have gone."""
        for worker in self.workers:
            worker.set_goal("remove")
        await asyncio.gather(*map(self._forget_when_gone, self.workers))

    # The clock.

    async def _tick_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timeouts.tick_seconds)
            workers = self._supervisors.values()
            for worker in workers:
                worker.tick()
            if self.has_started:
                is_worker_loading = any(worker.state == "loading" and worker.status.progress for worker in workers)
                self.router.tick(is_worker_loading)
                self._update_autoscaler()
            self._flush_soon()

    def _update_autoscaler(self) -> None:
        if not self._autoscaler:
            return
        # A worker that the operator has drained will not become ready, so the autoscaler must not wait for it.
        settled = [worker for worker in self._supervisors.values() if worker.state == "ready" or worker.goal == "drain"]
        self._autoscaler.update(
            self._loop.time(),
            missing_slots=self.router.missing_slots,
            busy_slots=self.router.running_requests,
            worker_slots=self.config.slots,
            ready_workers=len(settled),
        )

    # Matching the supervisors to the cluster's nodes and to the wanted number.

    async def _reconcile_forever(self, tasks: asyncio.TaskGroup) -> NoReturn:
        while True:
            wanted_workers = self._autoscaler.wanted_workers if self._autoscaler else None
            allocatable = self._source.allocatable(wanted_workers)
            self._nodes = {resources.node for resources in allocatable}
            ranks = {resources: rank for rank, resources in enumerate(allocatable)}
            self._remove_workers_of_lost_nodes(ranks)
            if wanted_workers:
                self._remove_a_surplus_worker(ranks, wanted_workers)
            for resources in self._resources_to_fill(allocatable, wanted_workers):
                tasks.create_task(self._supervise(self._add_supervisor(resources)))
            self._has_new_room.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeouts.node_poll_seconds):
                    await self._has_new_room.wait()

    def _remove_workers_of_lost_nodes(self, ranks: dict[WorkerResources, int]) -> None:
        for worker in self.workers:
            if worker.resources not in ranks:
                self.remove_worker(worker, drain_seconds=0)
                worker.end_worker(WorkerExit(f"its node {worker.resources.node} has left the cluster"))

    def _remove_a_surplus_worker(self, ranks: dict[WorkerResources, int], wanted_workers: int) -> None:
        """Drain one worker if enough others are ready: a worker that is not ready, or else the worst ranked."""
        serving = [worker for worker in self.workers if worker.goal == "serve"]
        ready = [worker for worker in serving if worker.state == "ready"]
        if len(serving) > wanted_workers and len(ready) >= wanted_workers:
            surplus = max(serving, key=lambda worker: (worker.state != "ready", ranks[worker.resources]))
            log.info("worker %d is no longer needed", surplus.id)
            self.remove_worker(surplus)

    def _resources_to_fill(
        self, allocatable: list[WorkerResources], wanted_workers: int | None
    ) -> list[WorkerResources]:
        """Where to start more workers. A worker that keeps failing keeps its resources, and an extra one is tried."""
        workers = self._supervisors.values()
        taken = {worker.resources for worker in workers}
        free = [resources for resources in allocatable if resources not in taken]
        if wanted_workers is None:
            return free
        healthy = [worker for worker in workers if not worker.is_leaving and not worker.is_crash_looping]
        return free[: max(0, wanted_workers - len(healthy))]

    def _add_supervisor(self, resources: WorkerResources) -> WorkerSupervisor:
        worker_id = next(number for number in count() if number not in self._worker_ids)
        self._worker_ids.add(worker_id)
        self._supervisors[worker_id] = WorkerSupervisor(worker_id, resources, self.router, self._timeouts)
        if self.has_started:
            log.info("worker %d is starting on %s", worker_id, resources.node)
        return self._supervisors[worker_id]

    # Replacing workers.

    async def _supervise(self, worker: WorkerSupervisor) -> None:
        """Run one worker after another under this supervisor, until its goal is "remove"."""

        def connect() -> WorkerConnection:
            config = replace(self._new_worker_config, earlier_layout=worker.gpu_layout)
            return self._source.connect(config, worker.resources)

        backoff = RestartBackoff(self._timeouts)
        while not worker.is_leaving:
            started_at = self._loop.time()
            worker_exit = await worker.run_worker(connect, self._handle_report)
            lifetime_seconds = self._loop.time() - started_at
            delay_seconds = backoff.delay_after(worker_exit, lifetime_seconds, worker.status.generated_tokens)
            self._handle_exit(worker, worker_exit)
            if worker_exit.is_failure:
                worker.last_loss = WorkerLoss(time.time(), worker_exit.cause)
                _log_loss(worker, worker_exit.cause, delay_seconds)
            self._notify_changed()
            await self._wait_to_restart(worker, delay_seconds)
            if not worker.is_leaving:
                worker.restarts += 1
        await self._forget_when_gone(worker)

    async def _forget_when_gone(self, worker: WorkerSupervisor) -> None:
        await worker.close()
        del self._supervisors[worker.id]
        self._worker_ids.remove(worker.id)
        self._notify_changed()

    def _handle_exit(self, worker: WorkerSupervisor, worker_exit: WorkerExit) -> None:
        worker.was_killed = worker_exit.blame == "unproven"
        worker.is_crash_looping = worker_exit.is_failure and not worker.status.slots
        worker.status = WorkerStatus("failed", error=worker_exit.cause) if worker_exit.is_failure else WorkerStatus()
        cause = worker_exit.cause or "it was drained"
        self.router.remove_worker(worker.id, cause, worker_exit.blame, worker.passed_over)
        self._flush_soon()
        if not self.has_started:
            self._start_if_settled()

    async def _wait_to_restart(self, worker: WorkerSupervisor, delay_seconds: float) -> None:
        """Wait out the restart delay, unless the operator cuts it short, and then wait while the goal is "drain"."""
        with suppress(TimeoutError):
            async with asyncio.timeout(delay_seconds):
                while worker.goal == "serve" and worker.status.state == "failed":
                    await self.wait_for_change()
        while worker.goal == "drain":
            await self.wait_for_change()
        if worker.goal == "replace":
            worker.gpu_layout = None  # The operator may have made room for a better one.
            worker.set_goal("serve")

    # Reports from workers.

    def _handle_report(self, worker: WorkerSupervisor, report: ReportFrame) -> None:
        was_loading = worker.status.state == "loading"
        if report.status.traceback and report.status.traceback != worker.status.traceback:
            log.error("worker %d met an unexpected error:\n%s", worker.id, report.status.traceback.rstrip())
        worker.status = report.status
        if was_loading:
            if report.status.state == "ready":
                self._handle_ready(worker)
            self._notify_changed()
        self.router.record_holdings(worker.id, report.status.holdings)
        self.router.record_adapters(worker.id, report.status.adapters)
        self.router.deliver(worker.id, report.events, report.status.speed)
        self._flush_soon()

    def _handle_ready(self, worker: WorkerSupervisor) -> None:
        worker.is_crash_looping = False
        worker.gpu_layout = worker.status.gpu_layout
        if worker.status.warning:
            log.warning("WARNING from worker %d: %s", worker.id, worker.status.warning)
        if self.has_started:
            log.info("worker %d on %s is ready", worker.id, worker.resources.node)
            self._add_to_router([worker])
        else:
            self._start_if_settled()

    def _start_if_settled(self) -> None:
        """Begin to serve once each of the first workers is ready or has failed. Raises if it cannot.

        A failure on the only node ends the start. With several nodes, the daemon serves on those that work.
        """
        workers = [worker for worker in self.workers if not worker.is_leaving or worker.status.error]
        failed = [worker for worker in workers if worker.status.state == "failed" or worker.restarts]
        ready = [worker for worker in workers if worker.status.state == "ready"]
        has_every_node_failed = self._nodes <= {worker.resources.node for worker in failed}
        if failed and has_every_node_failed and (not ready or len(self._nodes) == 1):
            example = next((worker for worker in failed if worker.status.error), failed[0])
            raise WorkerStartError(example)
        if ready and len({*failed, *ready}) == len(workers):
            # Any request may go to any worker, so clients are promised the least context, and later workers keep to it.
            self._new_worker_config = replace(
                self._new_worker_config,
                request_tokens=min(worker.status.request_tokens for worker in ready),
                is_context_settled=not self._new_worker_config.request_tokens,
            )
            self.takes_images = all(worker.status.takes_images for worker in ready)
            if self.takes_images:  # Likewise, no later worker may do without the projector.
                vision = replace(self._new_worker_config.vision, is_optional=False)
                self._new_worker_config = replace(self._new_worker_config, vision=vision)
            self.has_started = True
            self._add_to_router(ready)

    def _add_to_router(self, joining: list[WorkerSupervisor]) -> None:
        ready = [worker.status for worker in self._supervisors.values() if worker.status.state == "ready"]
        self.config = replace(
            self._new_worker_config,
            slots=max(self.config.slots, *(status.slots for status in ready)),
            pool_tokens=min(status.total_pages for status in ready) * PAGE_TOKENS,
        )
        self.peak_slots = max(self.peak_slots, self.total_slots)
        for worker in joining:
            kind = worker.status.kind
            self.worker_kinds |= {kind}
            self.router.add_worker(worker.id, worker.status.slots, worker.status.total_pages * PAGE_TOKENS, kind)
            self.router.set_accepting(worker.id, worker.goal == "serve")

    def _notify_changed(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    # Commands to workers.

    def _flush_soon(self) -> None:
        """Send the router's commands soon. A frame's cost is fixed, so an event loop turn's commands go together."""
        if self.router.has_commands and not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_scheduled = False
        for worker_id, commands in self.router.take_commands().items():
            if connection := self._supervisors[worker_id].connection:
                connection.send(commands.pack())


def _log_loss(worker: WorkerSupervisor, cause: str, delay_seconds: float) -> None:
    if worker.goal not in ("serve", "replace"):
        outlook = "is not replaced"
    elif delay_seconds:
        outlook = f"will be replaced in {delay_seconds:g} s"
    else:
        outlook = "will be replaced now"
    log.warning("worker %d on %s is lost, and %s: %s", worker.id, worker.resources.node, outlook, cause)
