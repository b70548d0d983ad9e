"""Workers on threads of the daemon's own process, for debugging and tests."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from treadle.daemon.cluster.interface import HEARTBEAT_SECONDS, WorkerResources, local_resources
from treadle.daemon.placement.policy import WorkerPlacement
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.runtime.worker import Worker


class InProcessConnection:
    """A `WorkerConnection` to a worker that it starts in this process."""

    def __init__(self, config: WorkerConfig) -> None:
        self._worker = Worker(config)
        self._is_closed = False

    def send(self, frame: bytes) -> None:
        self._worker.send(frame)

    def frames(self) -> Iterator[bytes]:
        while not self._is_closed:
            yield self._worker.receive(HEARTBEAT_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        self._worker.close()


class InProcessCluster:
    """The `Cluster` whose workers are threads of this process."""

    description = "in this process"

    def __init__(self) -> None:
        self.placements: tuple[WorkerPlacement, ...] = ()  # one for each worker, to be set before the start

    async def start(self) -> None:
        pass

    async def allocatable(self, wanted_workers: int | None) -> list[WorkerResources]:
        return local_resources(len(self.placements))

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> InProcessConnection:
        config = self.placements[resources.index].applied_to(config)
        # Every worker here sees every GPU, so each is told the index of its first GPU.
        return InProcessConnection(replace(config, first_gpu=resources.index * config.gpus))

    async def watch(self) -> NoReturn:
        await asyncio.Future()
        raise AssertionError("a process cannot lose itself")

    async def stop(self) -> None:
        pass
