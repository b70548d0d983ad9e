"""What the fleet needs from a place where workers run."""

from collections.abc import Iterator
from typing import NoReturn, Protocol

from treadle.workers.config import WorkerConfig

HEARTBEAT_SECONDS = 1.0  # a live worker sends a frame at least this often


class WorkerLostError(Exception):
    """A worker is gone. The message is one line that says how."""


class Link(Protocol):
    """The way to one worker."""

    def send(self, frame: bytes) -> None:
        """Never blocks, and frames arrive in order. A frame for a dead worker is dropped."""

    def frames(self) -> Iterator[bytes]:
        """Blocks for each frame, until the link is closed or `WorkerLostError` is raised."""

    def close(self) -> None:
        """End the worker, whatever state it is in. May block."""

    @property
    def node(self) -> str: ...


class Cluster(Protocol):
    @property
    def description(self) -> str:
        """Completes "workers run …"."""

    async def start(self) -> None: ...

    def connect(self, config: WorkerConfig, worker_id: int) -> Link:
        """Start a worker, with `config.gpus` that no other has. May block."""

    async def watch(self) -> NoReturn:
        """Raise `TreadleError` once the cluster can run no more workers."""

    async def stop(self) -> None:
        """Leave no process or file behind, however far `start` got. The process must exit next."""
