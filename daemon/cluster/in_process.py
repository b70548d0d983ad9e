"""Workers on threads of the daemon's own process, for debugging and tests."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from treadle.daemon.cluster.interface import HEARTBEAT_SECONDS, WorkerResources, local_places
from treadle.daemon.placement.policy import Placement
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.runtime.worker import Worker


class ThreadLink:
    def __init__(self, config: WorkerConfig) -> None:
        self._worker = Worker(config)
        self._closed = False

    def send(self, frame: bytes) -> None:
        self._worker.send(frame)

    def frames(self) -> Iterator[bytes]:
        while not self._closed:
            yield self._worker.receive(HEARTBEAT_SECONDS)

    def close(self) -> None:
        self._closed = True
        self._worker.close()


class InProcess:
    description = "in this process"

    def __init__(self) -> None:
        self.placements: tuple[Placement, ...] = ()  # one for each place, to be set before the start

    async def places(self, wanted: int | None) -> list[WorkerResources]:
        return local_places(len(self.placements))

    async def start(self) -> None:
        pass

    def connect(self, config: WorkerConfig, place: WorkerResources) -> ThreadLink:
        config = self.placements[place.index].applied_to(config)
        return ThreadLink(replace(config, first_gpu=place.index * config.gpus))

    async def watch(self) -> NoReturn:
        await asyncio.Future()
        raise AssertionError("a process cannot lose itself")

    async def stop(self) -> None:
        pass
