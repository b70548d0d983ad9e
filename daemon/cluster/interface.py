"""What the fleet needs from a place where workers run."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn, Protocol

from treadle.workers.config.worker_config import WorkerConfig

HEARTBEAT_SECONDS = 1.0  # an idle worker sends a frame this often, and a busy one more often


class WorkerLostError(Exception):
    """A worker is gone. The message is one line that says how."""


class NodeLostError(WorkerLostError):
    """It went with its node or the way to it, for which no request is to blame."""


@dataclass(frozen=True, slots=True)
class WorkerResources:
    """Room for one worker."""

    node: str  # as the operator knows it
    index: int  # among the node's places
    node_id: str = ""  # differs when a node comes back


def local_places(count: int) -> list[WorkerResources]:
    return [WorkerResources(socket.gethostname(), index) for index in range(count)]


class WorkerConnection(Protocol):
    """The way to one worker."""

    def send(self, frame: bytes) -> None:
        """Never blocks, and frames arrive in order. A frame for a dead worker is dropped."""

    def frames(self) -> Iterator[bytes]:
        """Blocks for each frame, until the link is closed or `WorkerLostError` is raised."""

    def close(self) -> None:
        """End the worker, whatever state it is in. May block."""


class Cluster(Protocol):
    @property
    def description(self) -> str:
        """Completes "workers run …"."""

    async def start(self) -> None: ...

    async def places(self, wanted: int | None) -> list[WorkerResources]:
        """All that there are now, best first. Asked every second. `wanted` is for an autoscaler, if it is a number."""

    def connect(self, config: WorkerConfig, place: WorkerResources) -> WorkerConnection:
        """Start a worker, with GPUs that no other has. May block."""

    async def watch(self) -> NoReturn:
        """Raise `TreadleError` once the cluster can run no more workers."""

    async def stop(self) -> None:
        """Leave no process or file behind, however far `start` got. The process must exit next."""
