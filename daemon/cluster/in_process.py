"""Workers on threads of the daemon's own process, for debugging and tests."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.cluster.this_machine import NODE_ID, LocalHost, ThisMachine
from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.status import HEARTBEAT_SECONDS
from treadle.workers.stages.links import SendMessage, StageSession
from treadle.workers.stages.worker import start_worker


class InProcessConnection:
    """A `WorkerConnection` to a worker that it starts in this process."""

    def __init__(self, config: WorkerConfig) -> None:
        self._worker: Any = start_worker(config)
        self._is_closed = False

    def send(self, frame: bytes) -> None:
        self._worker.send(frame)

    def address(self) -> SendMessage:
        deliver: SendMessage = self._worker.deliver
        return deliver

    def begin_session(self, session: StageSession) -> None:
        self._worker.send(session)

    def frames(self) -> Iterator[bytes]:
        while not self._is_closed:
            yield self._worker.receive(HEARTBEAT_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        self._worker.close()
        self._worker.join()


class InProcessCluster:
    """The `Cluster` whose workers are threads of this process."""

    description = "in this process"

    def __init__(self, machine: ThisMachine) -> None:
        self.inventories = {NODE_ID: machine.inventory}
        self._machine = machine

    def host(self, settings: ServeSettings, request: PlacementRequest) -> LocalHost:
        return LocalHost(self._machine, settings, request, _start_worker, lambda places: [None] * len(places))

    async def start(self, first_workers: int) -> None:
        pass

    async def watch(self) -> NoReturn:
        await asyncio.Future()
        raise AssertionError("a process cannot lose itself")

    async def stop(self) -> None:
        pass


def _start_worker(config: WorkerConfig, resources: WorkerResources) -> InProcessConnection:
    """Every worker here sees every GPU, so each is told the index of its first."""
    return InProcessConnection(replace(config, first_gpu=resources.gpus.start))
