"""A worker as a Ray actor, and the daemon's end of it. Import this only once Ray has been started."""

import itertools
import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.interface import HEARTBEAT_SECONDS
from treadle.workers.config.worker_config import WorkerConfig

log = logging.getLogger(__name__)

GPU_WAIT_WARNING_SECONDS = 15  # how long a worker may wait for its GPUs before the operator is told
FRAMES_PER_CALL = 2048  # Ray keeps a record of every item until its generator ends, so none may run for ever


class WorkerActor:
    """The Ray actor that hosts one worker, in a process of its own."""

    def __init__(self, config: WorkerConfig) -> None:
        # Imported here, since the daemon imports this module too, and has no use for an engine.
        from treadle.workers.runtime.worker import Worker

        self._worker = Worker(config)
        self._lock = threading.Lock()
        self._early_frames: dict[int, bytes] = {}  # by number
        self._next_number = 0

    def send(self, number: int, frame: bytes) -> None:
        """Pass frames to the worker in the order of their numbers.

        Ray may reorder the calls of a threaded actor, and a cancellation must not overtake its request.
        """
        with self._lock:
            self._early_frames[number] = frame
            while self._next_number in self._early_frames:
                self._worker.send(self._early_frames.pop(self._next_number))
                self._next_number += 1

    def frames(self) -> Iterator[bytes]:
        """The worker's next frames. A streaming generator takes one message a frame, where a poll takes two."""
        for _ in range(FRAMES_PER_CALL):
            yield self._worker.receive(HEARTBEAT_SECONDS)


class ActorConnection:
    """What the connections to a `WorkerActor` share, whether it is on this machine or on another."""

    def __init__(self) -> None:
        self._frame_numbers = itertools.count()
        self._actor: Any = None

    def send(self, frame: bytes) -> None:
        with suppress(RayError):  # `frames` reports the loss.
            self._actor.send.remote(next(self._frame_numbers), frame)

    def _create_actor(self, actor_class: type, gpus: int, *arguments: object, **options: object) -> None:
        remote_class: Any = ray.remote(actor_class)
        self._actor = remote_class.options(
            num_cpus=0,  # or a hung worker would keep its replacement waiting
            num_gpus=gpus,  # Ray shows the actor only its own, through CUDA_VISIBLE_DEVICES.
            max_restarts=0,  # The worker pool restarts workers, not Ray.
            max_concurrency=2,  # `send` runs beside `frames`.
            enable_task_events=False,
            **options,
        ).remote(*arguments)

    def _actor_frames(self) -> Iterator[bytes]:
        while True:
            for reference in self._actor.frames.remote():
                yield ray.get(reference)


class LocalActorConnection(ActorConnection):
    """A `WorkerConnection` to a worker that it starts on the embedded Ray."""

    def __init__(self, config: WorkerConfig, worker_id: int) -> None:
        super().__init__()
        self._worker_id = worker_id
        self._gpus = config.gpus
        self._create_actor(WorkerActor, config.gpus, config)

    def frames(self) -> Iterator[bytes]:
        try:
            if self._gpus:
                self._warn_if_gpus_are_late()
            yield from self._actor_frames()
        except RayError as error:
            raise WorkerLostError(describe_ray_error(error)) from None

    def close(self) -> None:
        ray.kill(self._actor)

    def _warn_if_gpus_are_late(self) -> None:
        ready, _ = ray.wait([self._actor.__ray_ready__.remote()], timeout=GPU_WAIT_WARNING_SECONDS)
        if not ready:
            log.warning("worker %d is still waiting for Ray to give it its GPUs (%d)", self._worker_id, self._gpus)


def describe_ray_error(error: RayError) -> str:
    """One line on why a call to an actor failed."""
    if isinstance(error, RayActorError) and not isinstance(error, RayTaskError) and not error.actor_init_failed:
        return "its process died"
    return str(error).strip().splitlines()[-1]  # the last line of the actor's traceback
