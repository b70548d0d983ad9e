"""The daemon's end of a worker on a node of a joined cluster. Import this only once Ray has been joined."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    GetTimeoutError,
    RayError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from treadle.daemon.cluster.actor import ActorConnection
from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.interface import Reservation
from treadle.daemon.cluster.joined.adapter_transfer import send_adapter
from treadle.daemon.cluster.joined.model_cache import TransferRequest
from treadle.daemon.cluster.joined.model_transfer import ModelSender
from treadle.daemon.cluster.joined.node_actor import LEASE_SECONDS, NodeActor
from treadle.daemon.cluster.joined.node_calls import (
    CALL_SECONDS,
    check_version,
    explain_loss,
    is_reachable,
    no_answer_error,
)
from treadle.daemon.cluster.joined.node_inventories import InspectNode
from treadle.daemon.cluster.joined.progress import map_progress
from treadle.daemon.cluster.nodes.head import ClusterNode
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.size_text import format_size
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.status import WorkerStatus

log = logging.getLogger(__name__)

GPU_RELEASE_SECONDS = 8  # for the GPUs of a worker that has just ended to come free
RENEW_SECONDS = LEASE_SECONDS / 6
MAX_CHUNKS_IN_FLIGHT = 4  # to all nodes together, which bounds the daemon's memory

# The loading progress that these stages end at, for a worker whose node does not share the daemon's file.
PROGRESS_WHEN_HASHED = 0.1
PROGRESS_WHEN_FETCHED = 0.6


@dataclass(frozen=True, slots=True)
class NodeProvisioning:
    """What all of a model's `NodeConnection`s share, to get their nodes ready."""

    senders: list[ModelSender]  # one for each of `WorkerConfig.file_paths`
    daemon_version: str | None  # which every node must have
    chunk_permits: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_CHUNKS_IN_FLIGHT))


class NodeConnection(ActorConnection):
    """A `WorkerConnection` to a worker that it starts on one node.

    Everything slow happens in `frames`, on the supervisor's thread. Until the worker can report for itself, the frames
    are made here, and show the progress of the model's transfer.
    """

    def __init__(
        self,
        node: ClusterNode,
        gpus: int,
        configure: Callable[[InspectNode], WorkerConfig],
        provisioning: NodeProvisioning,
        reservation: Reservation | None = None,
    ) -> None:
        """Ray assigns the actor `gpus`. `configure` is given the means to inspect the node, once the actor runs."""
        super().__init__()
        self._node = node
        self._gpus = gpus
        self._configure = configure
        self._provisioning = provisioning
        self._reservation = reservation
        self._is_closed = False
        self._pid = 0  # the actor's, once it runs
        self._progress = 0.0

    def frames(self) -> Iterator[bytes]:
        try:
            check_version(self._node, self._provisioning.daemon_version, self._get)
            self._start_actor()
            self._configure_actor()
            renewed_at = time.monotonic()
            for frame in self._load_and_serve():
                if self._is_closed:
                    break
                if time.monotonic() - renewed_at > RENEW_SECONDS:
                    renewed_at = time.monotonic()
                    self._actor.renew_lease.remote()
                yield frame
        except RayError as error:
            raise explain_loss(self._node, error) from None
        finally:
            if self._is_closed:  # perhaps before there was an actor to end
                self.close()

    def close(self) -> None:
        self.ask_to_quit()
        if self._actor:
            self._kill_actor()

    def ask_to_quit(self) -> Any:
        """Tell the actor to exit, which unlike a kill needs no head.

        Returns a Ray reference that fails once the actor is gone, or None if there is none to wait for.
        """
        self._is_closed = True
        if self._actor:
            with suppress(RayError):
                return self._actor.quit.remote()
        return None

    def _start_actor(self) -> None:
        """Start the actor on the node, trying again for a while if its GPUs are not free."""
        node = self._node
        gpus = self._gpus
        deadline = time.monotonic() + GPU_RELEASE_SECONDS
        on_node = NodeAffinitySchedulingStrategy(node.id, soft=False, _fail_on_unavailable=gpus > 0)
        strategy = self._reservation.scheduling_strategy() if self._reservation else on_node
        files = [sender.parts for sender in self._provisioning.senders]
        while not self._pid:
            self._create_actor(NodeActor, gpus, files, scheduling_strategy=strategy)
            try:
                self._pid = self._get(self._actor.renew_lease.remote())
            except ActorUnschedulableError:
                if not gpus or not is_reachable(node):
                    raise
                if time.monotonic() > deadline:
                    raise WorkerLostError(
                        f"it needs {gpus} of the {node.gpus} GPUs on {node.ip}, which Ray has given to others"
                    ) from None
                time.sleep(1)

    def _configure_actor(self) -> None:
        self._config = self._configure(lambda measures_gpus: self._get(self._actor.inventory.remote(measures_gpus)))
        self._get(self._actor.configure.remote(self._config))

    def _load_and_serve(self) -> Iterator[bytes]:
        """Every frame of the worker's life. The model's transfer is the first part of the loading progress."""
        yield self._loading_frame(0)
        for sender in self._provisioning.senders:
            yield from self._transfer_model(sender)
        if self._config.adapter_bytes:
            threading.Thread(target=self._send_wanted_adapters, name="adapter-transfer", daemon=True).start()
        transfer_share = self._progress
        worker_frames = self._actor_frames()
        for frame in worker_frames:
            status = ReportFrame.unpack(frame).status
            if status.state != "loading":
                yield frame
                break
            yield self._loading_frame(transfer_share + (1 - transfer_share) * status.progress)
        yield from worker_frames

    def _transfer_model(self, sender: ModelSender) -> Iterator[bytes]:
        """Answer the node's requests until it has the model, yielding frames that show the progress."""
        chunk_permits = self._provisioning.chunk_permits
        is_logged = False
        request = self._transfer_step(None)
        while request:
            if request.kind == "digests":
                digests = yield from map_progress(sender.digests(), self._hashing_frame)
                request = self._transfer_step(digests)
                continue
            yield self._fetching_frame(sender.progress(request.part_index, request.offset_bytes))
            if request.kind == "progress":
                request = self._transfer_step(None)
            elif chunk_permits.acquire(timeout=1):  # Without a permit, the next round's frame is a heartbeat.
                try:
                    if not is_logged:
                        log.info("sending the model (%s) to %s", format_size(sender.wanted_bytes), self._node.ip)
                        is_logged = True
                    request = self._transfer_step(sender.chunk(request))
                finally:
                    chunk_permits.release()

    def _transfer_step(self, answer: object) -> TransferRequest | None:
        reply: TransferRequest | str | None = self._get(self._actor.transfer_step.remote(answer))
        if isinstance(reply, str):
            raise WorkerLostError(f"on {self._node.ip}, {reply}")
        return reply

    def _send_wanted_adapters(self) -> None:
        """Send the node each adapter that its worker asks for, until the connection ends."""

        def step(answer: object) -> TransferRequest | None:
            request: TransferRequest | None = self._get(self._actor.adapter_step.remote(answer))
            return request

        while not self._is_closed:
            try:
                if adapter := self._get(self._actor.wanted_adapter.remote()):
                    send_adapter(adapter, step)
            except (RayError, WorkerLostError):  # If the worker is lost, `frames` finds that out too.
                time.sleep(1)

    def _hashing_frame(self, hashed_share: float) -> bytes:
        return self._loading_frame(PROGRESS_WHEN_HASHED * hashed_share)

    def _fetching_frame(self, fetched_share: float) -> bytes:
        fetching_progress = (PROGRESS_WHEN_FETCHED - PROGRESS_WHEN_HASHED) * fetched_share
        return self._loading_frame(PROGRESS_WHEN_HASHED + fetching_progress)

    def _loading_frame(self, progress: float) -> bytes:
        """A frame that says that the worker is loading. The progress that it shows never falls."""
        self._progress = max(self._progress, progress)
        return ReportFrame(WorkerStatus(pid=self._pid, progress=self._progress)).pack()

    def _get(self, reference: Any) -> Any:
        """`ray.get`, which gives up after `CALL_SECONDS`, or within a second of the connection being closed."""
        for _ in range(CALL_SECONDS):
            if self._is_closed:
                raise WorkerLostError("it was closed")
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=1)
        raise no_answer_error(self._node)
