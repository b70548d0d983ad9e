"""The daemon's end of a worker on a node. Import this only once Ray has been joined."""

import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import (
    ActorUnavailableError,
    ActorUnschedulableError,
    GetTimeoutError,
    NodeDiedError,
    RayError,
    TaskUnschedulableError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from treadle.daemon.cluster.actor import ActorLink, cause_of
from treadle.daemon.cluster.interface import NodeLostError, WorkerLostError
from treadle.daemon.cluster.joined.model_cache import Want
from treadle.daemon.cluster.joined.model_transfer import Offer
from treadle.daemon.cluster.joined.node_actor import LEASE_SECONDS, NodeActor
from treadle.daemon.cluster.nodes import version as edition
from treadle.daemon.cluster.nodes.addresses import Address, knock
from treadle.daemon.cluster.nodes.head import Node
from treadle.daemon.placement.policy import Placement
from treadle.daemon.system.machine import Machine
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.planner import show_bytes
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.status import WorkerStatus

log = logging.getLogger(__name__)

ANSWER_SECONDS = 60  # for a process to start there, or a chunk to be stored
RELEASE_SECONDS = 8  # for the GPUs of a worker that has just ended to come free
CHUNKS_AT_ONCE = 4  # to all nodes together: they pass through the object store, which must keep room for frames
HASHED, FETCHED = 0.1, 0.6  # the progress by then, of a worker whose node does not share the daemon's file


@dataclass(frozen=True, slots=True)
class Shipping:
    """What all of a daemon's links share."""

    offer: Offer
    edition: str | None
    turns: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(CHUNKS_AT_ONCE))


class NodeLink(ActorLink):
    """Everything slow happens in `frames`, on the seat's thread."""

    def __init__(
        self, config: WorkerConfig, node: Node, placement_on: Callable[[Machine], Placement], shipping: Shipping
    ) -> None:
        super().__init__()
        self._config, self._node, self._placement_on, self._shipping = config, node, placement_on, shipping
        self._is_closed = False
        self._pid, self._progress = 0, 0.0

    def frames(self) -> Iterator[bytes]:
        try:
            self._check_edition()
            self._place()
            self._configure()
            renewed_at = time.monotonic()
            for frame in self._life():
                if self._is_closed:
                    break
                if time.monotonic() - renewed_at > LEASE_SECONDS / 6:
                    renewed_at = time.monotonic()
                    self._actor.renew.remote()
                yield frame
        except RayError as error:
            raise self._loss(error) from None
        finally:
            if self._is_closed:  # perhaps before there was an actor
                self.close()

    def close(self) -> None:
        self.dismiss()
        if self._actor:
            ray.kill(self._actor)

    def dismiss(self) -> Any:
        """Unlike a kill, this needs no head. Returns a reference that fails once the worker is gone, if it has one."""
        self._is_closed = True
        with suppress(RayError):
            return self._actor and self._actor.quit.remote()
        return None

    def _check_edition(self) -> None:
        ray.cloudpickle.register_pickle_by_value(edition)  # type: ignore[no-untyped-call]
        task: Any = ray.remote(edition.edition)
        pinned = NodeAffinitySchedulingStrategy(self._node.id, soft=False)
        theirs, python = self._get(task.options(num_cpus=0, max_retries=0, scheduling_strategy=pinned).remote())
        if theirs != (ours := self._shipping.edition):
            has = f"Treadle {theirs}" if theirs else "no Treadle"
            raise WorkerLostError(f"{python} on {self._node.ip} has {has}, and the daemon {ours}: install the same")

    def _place(self) -> None:
        node, gpus, deadline = self._node, self._config.gpus, time.monotonic() + RELEASE_SECONDS
        pinned = NodeAffinitySchedulingStrategy(node.id, soft=False, _fail_on_unavailable=bool(gpus))
        while not self._pid:
            self._create(NodeActor, gpus, self._shipping.offer.parts, scheduling_strategy=pinned)
            try:
                self._pid = self._get(self._actor.renew.remote())
            except ActorUnschedulableError:
                if not gpus or not self._is_reachable():
                    raise
                if time.monotonic() > deadline:
                    raise WorkerLostError(
                        f"it needs {gpus} of the {node.gpus} GPUs on {node.ip}, which Ray has given to others"
                    ) from None
                time.sleep(1)

    def _configure(self) -> None:
        placement = self._placement_on(self._get(self._actor.machine.remote()))
        self._get(self._actor.configure.remote(placement.applied_to(self._config)))

    def _life(self) -> Iterator[bytes]:
        yield self._loading(0)
        yield from self._supply()
        reports, start = self._reports(), self._progress
        for frame in reports:
            if (report := ReportFrame.unpack(frame)).status.state != "loading":
                yield frame
                break
            yield self._loading(start + (1 - start) * report.status.progress)
        yield from reports

    def _supply(self) -> Iterator[bytes]:
        offer, turns, is_told = self._shipping.offer, self._shipping.turns, False
        want = self._step(None)
        while want:
            if want.what == "digests":
                want = self._step((yield from self._hashing()))
                continue
            yield self._loading(HASHED + (FETCHED - HASHED) * offer.progress(want))
            if want.what == "time":
                want = self._step(None)
            elif turns.acquire(timeout=1):
                try:
                    if not is_told:
                        log.info("sending the model (%s) to %s", show_bytes(offer.size_bytes), self._node.ip)
                    is_told, want = True, self._step(offer.chunk(want))
                finally:
                    turns.release()

    def _hashing(self) -> Generator[bytes, None, list[str]]:
        hashing = self._shipping.offer.digests()
        try:
            while True:
                yield self._loading(HASHED * next(hashing))
        except StopIteration as end:
            return list(end.value)

    def _step(self, answer: object) -> Want | None:
        want: Want | str | None = self._get(self._actor.step.remote(answer))
        if isinstance(want, str):
            raise WorkerLostError(f"on {self._node.ip}, {want}")
        return want

    def _loading(self, progress: float) -> bytes:
        self._progress = max(self._progress, progress)
        return ReportFrame(WorkerStatus(pid=self._pid, progress=self._progress)).pack()

    def _get(self, reference: Any) -> Any:
        for _ in range(ANSWER_SECONDS):
            if self._is_closed:
                raise WorkerLostError("it was closed")
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=1)
        raise NodeLostError(
            f"{self._node.ip} gave no answer in {ANSWER_SECONDS} seconds: check the firewalls both ways"
        )

    def _loss(self, error: RayError) -> WorkerLostError:
        is_gone = isinstance(error, ActorUnschedulableError | TaskUnschedulableError | NodeDiedError)
        if is_gone or re.search("node (has died|was terminated)", str(error)) or not self._is_reachable():
            return NodeLostError(f"its node {self._node.ip} has stopped or cannot be reached")
        if isinstance(error, ActorUnavailableError):
            return NodeLostError(f"the connection to it on {self._node.ip} broke")
        return WorkerLostError(cause_of(error))

    def _is_reachable(self) -> bool:
        with suppress(OSError):
            return bool(knock(Address(self._node.ip, self._node.port), seconds=0.5))
        return False
