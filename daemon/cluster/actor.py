"""A worker as a Ray actor, and the daemon's end of it. Import this only once Ray has been started."""

import itertools
import logging
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.interface import Reservation
from treadle.daemon.cluster.ray_gpus import show_all_gpus, show_assigned_gpus_in_order
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.status import HEARTBEAT_SECONDS
from treadle.workers.stages.links import SendMessage, StageMessage, StageSession

log = logging.getLogger(__name__)

GPU_WAIT_WARNING_SECONDS = 15  # how long a worker may wait for its GPUs before the operator is told
KILL_SECONDS = 5
FRAMES_PER_CALL = 2048  # Ray keeps a record of every item until its generator ends, so none may run for ever
SEND_CHECK_SECONDS = 1.0  # between looks at the results of the calls that carry frames to a worker
MAX_SEND_CHECKS = 30  # a worker is lost if more checks than this find the same send unanswered
MESSAGE_RETRIES = 10  # for a message between stages, whose connection may break and be made again


class WorkerActor:
    """The Ray actor that hosts one worker or one stage, in a process of its own."""

    def __init__(self, read_adapter: Callable[[PackedAdapter], bytes] | None = None) -> None:
        # Imported here, since the daemon imports this module too, and has no use for an engine.
        from treadle.workers.stages.worker import start_worker

        self._make_worker = partial(start_worker, read_adapter=read_adapter) if read_adapter else start_worker
        self._lock = threading.Lock()
        self._early_frames: dict[int, bytes | StageSession] = {}  # by number
        self._next_number = 0

    def start(self, config: WorkerConfig) -> None:
        """Start the worker. The actor's process may have been waiting for this, with all its modules imported."""
        if config.planned_gpu_bytes:
            show_all_gpus()
        elif config.gpus:
            show_assigned_gpus_in_order()
        self._worker: Any = self._make_worker(config)

    def send(self, number: int, frame: bytes | StageSession) -> None:
        """Pass frames to the worker in the order of their numbers.

        Ray may reorder the calls of a threaded actor, and a cancellation must not overtake its request.
        """
        with self._lock:
            self._early_frames[number] = frame
            while self._next_number in self._early_frames:
                self._worker.send(self._early_frames.pop(self._next_number))
                self._next_number += 1

    def deliver(self, message: bytes) -> None:
        """Take a message from the stage before this one."""
        self._worker.deliver(pickle.loads(message))

    def frames(self) -> Iterator[bytes]:
        """The worker's next frames. A streaming generator takes one message a frame, where a poll takes two."""
        for _ in range(FRAMES_PER_CALL):
            yield self._worker.receive(HEARTBEAT_SECONDS)


class _StageAddress:
    """The `SendMessage` of a stage's actor. The stage before it gets a copy, and so calls that actor itself."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __call__(self, message: StageMessage) -> None:
        self._deliver.remote(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))  # Ray passes bytes on with the least work.

    @cached_property
    def _deliver(self) -> Any:
        return self._actor.deliver.options(num_returns=0, max_task_retries=MESSAGE_RETRIES)


class ActorConnection:
    """What the connections to a `WorkerActor` share, whether it is on this machine or on another."""

    def __init__(self) -> None:
        self._frame_numbers = itertools.count()
        self._actor: Any = None
        self._unconfirmed_sends: deque[Any] = deque()  # Ray's references to their results, oldest first
        self._send_error: Exception | None = None
        self._unanswered_checks = 0  # how many checks have found the oldest send unanswered

    def address(self) -> SendMessage:
        return _StageAddress(self._actor)

    def begin_session(self, session: StageSession) -> None:
        self.send(session)

    def send(self, frame: bytes | StageSession) -> None:
        try:
            self._unconfirmed_sends.append(self._actor.send.remote(next(self._frame_numbers), frame))
        except Exception as error:  # `frames` reports it.
            self._send_error = error

    def _create_actor(self, actor_class: type, gpus: int, *arguments: object, **options: object) -> None:
        remote_class: Any = ray.remote(actor_class)
        self._actor = remote_class.options(
            num_cpus=0,  # or a hung worker would keep its replacement waiting
            num_gpus=gpus,
            max_restarts=0,  # The worker pool restarts workers, not Ray.
            max_concurrency=3,  # `send` runs beside `frames`, and on a node beside an adapter's transfer.
            enable_task_events=False,
            **options,
        ).remote(*arguments)

    def _kill_actor(self) -> None:
        """Kill the actor, and wait for a while until it answers no more."""
        ray.kill(self._actor)
        deadline = time.monotonic() + KILL_SECONDS
        with suppress(RayError):
            while time.monotonic() < deadline:
                ray.get(self._actor.__ray_ready__.remote(), timeout=KILL_SECONDS)
                time.sleep(0.005)

    def _actor_frames(self) -> Iterator[bytes]:
        checked_at = time.monotonic()
        while True:
            for reference in self._actor.frames.remote():
                yield ray.get(reference)
                if time.monotonic() - checked_at >= SEND_CHECK_SECONDS:
                    checked_at = time.monotonic()
                    self._check_sends()

    def _check_sends(self) -> None:
        """Raise if a frame has failed to reach the worker, since every later frame would wait for it for ever."""
        while self._unconfirmed_sends and not self._send_error:
            try:
                ray.get(self._unconfirmed_sends[0], timeout=0)
            except GetTimeoutError:
                self._unanswered_checks += 1
                if self._unanswered_checks > MAX_SEND_CHECKS:
                    raise WorkerLostError("a frame that was sent to it has not arrived") from None
                return
            except RayActorError:
                raise  # The worker or its node is gone, which the caller can tell apart.
            except RayError as error:
                self._send_error = error
            self._unconfirmed_sends.popleft()
            self._unanswered_checks = 0
        if self._send_error:
            raise WorkerLostError(f"a frame could not be sent to it: {describe_ray_error(self._send_error)}")


class LocalActorConnection(ActorConnection):
    """A `WorkerConnection` to an actor that it starts on the embedded Ray, and which `assign` gives a worker to run.

    `explain` adds to the cause of a loss whatever the machine is short of.
    """

    def __init__(self, gpus: int, explain: Callable[[str], str], reservation: Reservation | None = None) -> None:
        super().__init__()
        self._explain = explain
        self._gpus = gpus
        strategy = reservation.scheduling_strategy() if reservation else None
        self._create_actor(WorkerActor, gpus, scheduling_strategy=strategy)

    def assign(self, config: WorkerConfig, worker_id: int) -> None:
        self._worker_id = worker_id
        self._started = self._actor.start.remote(config)

    def frames(self) -> Iterator[bytes]:
        try:
            if self._gpus:
                self._warn_if_gpus_are_late()
            ray.get(self._started)
            yield from self._actor_frames()
        except RayError as error:
            raise WorkerLostError(self._explain(describe_ray_error(error))) from None

    def close(self) -> None:
        self._kill_actor()

    def _warn_if_gpus_are_late(self) -> None:
        ready, _ = ray.wait([self._actor.__ray_ready__.remote()], timeout=GPU_WAIT_WARNING_SECONDS)
        if not ready:
            log.warning("worker %d is still waiting for Ray to give it its GPUs (%d)", self._worker_id, self._gpus)


def describe_ray_error(error: Exception) -> str:
    """One line on why a call to an actor failed."""
    if isinstance(error, RayActorError) and not isinstance(error, RayTaskError) and not error.actor_init_failed:
        return "its process died"
    last_line = str(error).strip().rpartition("\n")[2]  # of the actor's traceback
    return last_line or type(error).__name__
