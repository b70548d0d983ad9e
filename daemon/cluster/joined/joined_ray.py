"""Workers on an existing Ray cluster, of which the daemon's machine is a node."""

import asyncio
import logging
import os
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

from treadle.daemon.cluster.interface import NodeLostError, WorkerConnection, WorkerResources
from treadle.daemon.cluster.isolation import one_line, prepare, tame
from treadle.daemon.cluster.joined.model_transfer import Offer
from treadle.daemon.cluster.joined.node_layouts import NodeLayouts
from treadle.daemon.cluster.joined.resources import Bundle, Placing
from treadle.daemon.cluster.nodes.addresses import Address, is_ours, read_address
from treadle.daemon.cluster.nodes.head import ASKING_SECONDS, Head, Node
from treadle.daemon.cluster.nodes.records import Record, find_token, state_folder
from treadle.daemon.cluster.nodes.tls import secure_ray
from treadle.daemon.cluster.nodes.version import edition
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.gpus import gpus_for_each
from treadle.daemon.system.threads import in_thread
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.cluster.joined.node_connection import NodeLink, Shipping

log = logging.getLogger(__name__)

START_SECONDS = 60
SURVEY_SECONDS = 0.5
HEADLESS_SECONDS = 10
LEAVING_SECONDS = 2


class JoinedRay:
    def __init__(self, address: str, options: ServeSettings) -> None:
        """Whatever can be refused without asking the cluster is refused here, before a model is downloaded."""
        record = Record.running()
        self._address = read_address(record.address) if address == "auto" and record else None
        if address != "auto":
            self._address = read_address(address)
        stored = [state_folder() / "token", Path.home() / ".ray/auth_token"]
        self._token = find_token(options.ray_token_file, *(stored if record else stored[::-1]))
        if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled" and not (options.ray_token_file or record):
            log.warning("WARNING: RAY_AUTH_MODE is disabled, so whoever reaches Ray's ports can run code on its nodes")
            self._token = None
        elif not self._token:
            raise TreadleError(
                "--ray-address needs the cluster's token: run `treadle cluster start` or `join` on this machine, "
                "or give --ray-token-file or RAY_AUTH_TOKEN"
            )
        self._tls = secure_ray(self._token)
        self.layouts = NodeLayouts()
        self._placing = Placing(gpus_for_each(options), options.device == "cuda", self.layouts.cpu_workers)
        self._gpu_flags = options.gpu_flags
        self._nodes: list[Node] = []
        self._wanted: int | None = None
        self._demand: list[Bundle] = []
        self._asked: list[Bundle] = []  # what the autoscaler has been told of it
        self._links: WeakSet[NodeLink] = WeakSet()
        self._shipping: Shipping | None = None
        self._lock, self._asking = threading.Lock(), threading.Lock()

    @property
    def description(self) -> str:
        return f"on the Ray cluster of {self._address}"

    async def start(self) -> None:
        prepare(self._token.secret if self._token else None)
        try:
            await asyncio.wait_for(in_thread("ray", self._join), START_SECONDS)
        except TreadleError:
            raise
        except Exception as error:
            cause = one_line(error) or f"no answer in {START_SECONDS} seconds"
            raise TreadleError(f"the Ray cluster of {self._address} could not be joined: {cause}") from error

    async def places(self, wanted: int | None) -> list[WorkerResources]:
        self._wanted = wanted
        return self._placing.places(self._nodes)

    def connect(self, config: WorkerConfig, place: WorkerResources) -> WorkerConnection:
        from treadle.daemon.cluster.joined.node_connection import NodeLink, Shipping

        if not (node := next((each for each in self._nodes if each.id == place.node_id), None)):
            raise NodeLostError(f"its node {place.node} has left the cluster")
        gpu_workers = self._placing.room_on(node) if self._placing.gpus_on(node) else 0
        placement_on = partial(self.layouts.placement, node, place.index, gpu_workers)
        with self._lock:
            self._shipping = self._shipping or Shipping(Offer(Path(config.model_path)), self._edition)
            config = replace(config, gpus=self._placing.gpus_on(node))
            self._links.add(link := NodeLink(config, node, placement_on, self._shipping))
        return link

    async def watch(self) -> NoReturn:
        loop, silent_seconds = asyncio.get_running_loop(), 0.0
        while silent_seconds < HEADLESS_SECONDS:
            asked_at = loop.time()
            await asyncio.sleep(SURVEY_SECONDS)
            try:
                self._meet(await in_thread("nodes", self._head.nodes))
            except TreadleError:  # Capped, so that a daemon which was itself paused blames nobody.
                silent_seconds += min(loop.time() - asked_at, SURVEY_SECONDS + ASKING_SECONDS)
                continue
            silent_seconds = 0
            if self._own not in self._nodes:
                raise TreadleError("this machine's node has left the cluster, and the daemon cannot go on without it")
            self._demand = self._placing.demand(self._nodes, self._wanted or 0)
            if self._demand != self._asked and not self._asking.locked():
                in_thread("demand", self._ask).cancel()  # if it fails, the next round tries again
        raise TreadleError(f"Ray's head at {self._address} has not answered for {HEADLESS_SECONDS} seconds")

    async def stop(self) -> None:
        jobs = [self._dismiss] * bool(self._links) + [self._ask] * bool(self._demand)
        self._demand = []
        with suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await asyncio.gather(*(in_thread("leave", job) for job in jobs), return_exceptions=True)

    def _join(self) -> None:
        """Off the main thread, Ray leaves our signal handlers alone."""
        import ray

        services: Any = ray._private.services
        self._address = self._address or _local_cluster(set(services.find_gcs_addresses()))
        self._head = Head(self._address, self._token.source if self._token else "a daemon with no token", self._tls)
        nodes, local_ids = self._head.nodes(), services.find_node_ids()
        if not (own := next((node for node in nodes if node.id in local_ids and is_ours(node.ip)), None)):
            raise TreadleError(
                f"this machine is not a node of the cluster, as the daemon's must be: "
                f"run `treadle cluster join {self._address} --no-workers` here"
            )
        self._own, self._edition = own, edition()[0]
        if self._tls:
            self._tls.certify(own.ip)  # workers call the daemon there
        tame()
        ray.init(str(self._head.address), _node_ip_address=own.ip, log_to_driver=False, logging_level=logging.CRITICAL)
        self._meet(nodes)

    def _meet(self, nodes: list[Node]) -> None:
        known, self._nodes = set(self._nodes), nodes
        for node in nodes:
            if node in known or not (node.cpus or node.gpus) or self._placing.gpus_on(node):
                continue
            if self._placing.needs_gpu or (self._placing.gpus and (node.gpus or self._gpu_flags)):
                fate = "serves on the CPU" if self._placing.room_on(node) else "gets no worker"
                log.warning(
                    "%s has %d of the %d GPUs for a worker, so it %s", node.ip, node.gpus, self._placing.gpus, fate
                )

    def _ask(self) -> None:
        """It stands until the next, and a cluster with no autoscaler ignores it."""
        from ray.autoscaler.sdk import request_resources

        with self._asking:
            request_resources(bundles=(demand := self._demand))
            self._asked = demand

    def _dismiss(self) -> None:
        import ray

        with self._lock:
            endings = [ending for link in self._links if (ending := link.dismiss())]
        ray.wait(endings, num_returns=len(endings), timeout=LEAVING_SECONDS / 2)


def _local_cluster(addresses: set[str]) -> Address:
    if not addresses:
        raise TreadleError(
            "--ray-address auto found no Ray node on this machine: run `treadle cluster start` or `join`"
        )
    if len(addresses) > 1:
        raise TreadleError(f"this machine is in several clusters: give --ray-address {' or '.join(sorted(addresses))}")
    return read_address(addresses.pop())
