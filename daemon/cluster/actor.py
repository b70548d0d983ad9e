"""A worker as a Ray actor, and the daemon's end of it. Import this only once Ray has been started."""

import itertools
import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from treadle.daemon.cluster.interface import HEARTBEAT_SECONDS, WorkerLostError
from treadle.workers.config.worker_config import WorkerConfig

log = logging.getLogger(__name__)

PENDING_SECONDS = 15  # how long a worker may wait for its GPUs before the operator is told
FRAMES_PER_CALL = 2048  # Ray keeps a record of every item until its generator ends, so none may run for ever


class WorkerActor:
    def __init__(self, config: WorkerConfig) -> None:
        from treadle.workers.runtime.worker import (
            Worker,  # the daemon imports this module too, and has no use for an engine
        )

        self._worker = Worker(config)
        self._lock = threading.Lock()
        self._early: dict[int, bytes] = {}
        self._next = 0

    def send(self, number: int, frame: bytes) -> None:
        """Ray may reorder the calls of a threaded actor, and a cancellation must not overtake its request."""
        with self._lock:
            self._early[number] = frame
            while self._next in self._early:
                self._worker.send(self._early.pop(self._next))
                self._next += 1

    def frames(self) -> Iterator[bytes]:
        for _ in range(FRAMES_PER_CALL):
            yield self._worker.receive(HEARTBEAT_SECONDS)


class ActorLink:
    """Reports come through a streaming generator, which takes one message a frame where a poll takes two."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._actor: Any = None

    def send(self, frame: bytes) -> None:
        with suppress(RayError):  # `frames` reports the loss
            self._actor.send.remote(next(self._numbers), frame)

    def _create(self, kind: type, gpus: int, *arguments: object, **options: object) -> None:
        # The fleet restarts workers, not Ray. No CPU is reserved, or a hung worker would keep its replacement waiting.
        remote: Any = ray.remote(kind)
        # Ray shows the actor only its own GPUs, through CUDA_VISIBLE_DEVICES.
        self._actor = remote.options(
            num_cpus=0, num_gpus=gpus, max_restarts=0, max_concurrency=2, enable_task_events=False, **options
        ).remote(*arguments)

    def _reports(self) -> Iterator[bytes]:
        while True:
            for reference in self._actor.frames.remote():
                yield ray.get(reference)


class LocalLink(ActorLink):
    def __init__(self, config: WorkerConfig, worker_id: int) -> None:
        super().__init__()
        self._id, self._gpus = worker_id, config.gpus
        self._create(WorkerActor, config.gpus, config)

    def frames(self) -> Iterator[bytes]:
        try:
            if self._gpus and not ray.wait([self._actor.__ray_ready__.remote()], timeout=PENDING_SECONDS)[0]:
                log.warning("worker %d is still waiting for Ray to give it its GPUs (%d)", self._id, self._gpus)
            yield from self._reports()
        except RayError as error:
            raise WorkerLostError(cause_of(error)) from None

    def close(self) -> None:
        ray.kill(self._actor)


def cause_of(error: RayError) -> str:
    if isinstance(error, RayActorError) and not isinstance(error, RayTaskError) and not error.actor_init_failed:
        return "its process died"
    return str(error).strip().splitlines()[-1]  # the last line of the actor's traceback
