"""One model's workers on the nodes of a joined cluster."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.daemon.cluster.errors import NodeLostError, WorkerLostError
from treadle.daemon.cluster.interface import Reservation, StageConnection, WorkerResources
from treadle.daemon.cluster.joined.model_transfer import ModelSender
from treadle.daemon.cluster.joined.node_inventories import InspectNode
from treadle.daemon.cluster.joined.node_layouts import NodeLayouts
from treadle.daemon.cluster.joined.resources import ResourceBundle, WorkerRequirements
from treadle.daemon.cluster.nodes.head import ClusterNode
from treadle.daemon.cluster.pipeline.cpu_speed import measure_cpu_speed
from treadle.daemon.placement.inventory import Inventory, stage_device
from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.gpu_allotment import requested_gpus_per_worker
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
from treadle.workers.memory.planner import plan_memory
from treadle.workers.memory.stage_planner import StageDevice

if TYPE_CHECKING:
    from treadle.daemon.cluster.joined.joined_ray import JoinedRay
    from treadle.daemon.cluster.joined.node_connection import NodeProvisioning

log = logging.getLogger(__name__)


class JoinedHost:
    """The `NodeHost` of a model on a joined cluster."""

    def __init__(self, cluster: "JoinedRay", settings: ServeSettings, request: PlacementRequest) -> None:
        self.max_workers = settings.workers
        self._cluster = cluster
        self._settings = settings
        self._layouts = NodeLayouts(request)
        self._requirements = WorkerRequirements(
            requested_gpus_per_worker(settings), settings.device == "cuda", self._layouts.cpu_workers
        )
        self._seen_nodes: set[ClusterNode] = set()
        self._wanted_workers: int | None = None
        self._unschedulable_workers = 0  # wanted, but the cluster has no room for them
        self._provisioning: NodeProvisioning | None = None
        self._provisioning_lock = threading.Lock()
        self._least_gpu_bytes: dict[str, int] = {}  # by the node's id, before any stage ran there

    @property
    def demand(self) -> list[ResourceBundle]:
        """What Ray's autoscaler should provide for this model."""
        return self._requirements.demand(self._cluster.nodes, self._wanted_workers or 0)

    def places(self) -> list[WorkerResources]:
        return self._requirements.allocatable(self._cluster.nodes)

    def fit(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConfig | None:
        node = self._cluster.find_node(resources.node_id)
        inventory = self._cluster.inventories.get(resources.node_id)
        return self._fit(config, resources, node, inventory) if node and inventory else None

    def ask_for(self, workers: int | None) -> None:
        self._wanted_workers = workers
        if not self._settings.has_catalogue:  # Otherwise each load would repeat it.
            for node in set(self._cluster.nodes) - self._seen_nodes:
                self._warn_if_short_of_gpus(node)
        self._seen_nodes = set(self._cluster.nodes)

        wanted_workers = workers or self._settings.stage_count
        room = len(self.places())
        unschedulable_workers = max(0, wanted_workers - room)
        if unschedulable_workers > self._unschedulable_workers:
            what = "stages" if self._settings.stage_count > 1 else "workers"
            log.warning("the cluster has room for %d of %d %s: waiting for more nodes", room, wanted_workers, what)
        self._unschedulable_workers = unschedulable_workers

    def survey(self, config: WorkerConfig, resources: WorkerResources) -> StageDevice:
        from treadle.daemon.cluster.joined.node_actor import take_inventory
        from treadle.daemon.cluster.joined.node_calls import call_on, check_version

        node = self._node_of(resources)
        check_version(node, self._cluster.version)
        inventory = self._cluster.node_inventories.take(node, partial(call_on, node, take_inventory))
        config = self._fit(config, resources, node, inventory)
        if not config.gpus:
            speed = call_on(node, measure_cpu_speed, config.kernels, config.threads)
            return replace(stage_device(node.ip, config), speed=speed)
        if not config.planned_gpu_bytes:  # Ray may give the stage any of the node's GPUs.
            if node.id not in self._least_gpu_bytes:
                gpus = call_on(node, take_inventory, True).gpus[: node.gpus]
                self._least_gpu_bytes[node.id] = min(gpu.free_bytes for gpu in gpus)
            config = replace(config, planned_gpu_bytes=(self._least_gpu_bytes[node.id],))
        return stage_device(node.ip, config)

    def reserve(self, places: Sequence[WorkerResources]) -> list[Reservation | None]:
        from treadle.daemon.cluster.pipeline.placement_group import BundleNeeds, reserve_bundles

        return reserve_bundles([BundleNeeds(place.node, self._ray_gpus(place)) for place in places])

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> StageConnection:
        from treadle.daemon.cluster.joined.node_connection import NodeConnection, NodeProvisioning

        node = self._node_of(resources)

        def configure(inspect: InspectNode) -> WorkerConfig:
            fitted = self._fit(config, resources, node, self._cluster.node_inventories.take(node, inspect))
            _refuse_if_too_large(fitted, provisioning.senders[0].size_bytes)
            return fitted

        with self._provisioning_lock:
            if self._provisioning is None:
                senders = [ModelSender(path) for path in config.file_paths]
                self._provisioning = NodeProvisioning(senders, self._cluster.version)
        provisioning = self._provisioning
        if config.stage:
            senders = [sender.without(config.stage.unread_bytes) for sender in provisioning.senders]
            provisioning = replace(provisioning, senders=senders)
        connection = NodeConnection(node, self._ray_gpus(resources), configure, provisioning, resources.reservation)
        return self._cluster.track(connection)

    def _node_of(self, resources: WorkerResources) -> ClusterNode:
        node = self._cluster.find_node(resources.node_id)
        if node is None:
            raise NodeLostError(f"its node {resources.node} has left the cluster")
        return node

    def _ray_gpus(self, resources: WorkerResources) -> int:
        return 0 if self._settings.has_catalogue else len(resources.gpus)  # Ray cannot share a GPU by its memory.

    def _fit(
        self, config: WorkerConfig, resources: WorkerResources, node: ClusterNode, inventory: Inventory
    ) -> WorkerConfig:
        gpu_workers = self._requirements.max_workers_on(node) if resources.gpus else 0
        placement = self._layouts.placement(node, resources.index, gpu_workers, inventory.machine)
        return inventory.fit(config, placement, resources.gpus)

    def _warn_if_short_of_gpus(self, node: ClusterNode) -> None:
        """Tell the operator of a node that has too few GPUs for a worker, if they can have expected it to use some."""
        requirements = self._requirements
        is_for_workers = node.cpus or node.gpus
        if not is_for_workers or requirements.worker_gpus_on(node):
            return
        gpus = requirements.gpus_per_worker
        are_gpus_expected = gpus and (node.gpus or self._settings.gpu_flags)
        if requirements.needs_gpu or are_gpus_expected:
            outcome = "serves on the CPU" if requirements.max_workers_on(node) else "gets no worker"
            log.warning("%s has %d of the %d GPUs for a worker, so it %s", node.ip, node.gpus, gpus, outcome)


def _refuse_if_too_large(config: WorkerConfig, model_bytes: int) -> None:
    """Raise what a worker on the CPU would report of a model that is larger than its RAM, before it is sent one."""
    if config.stage or config.gpus or model_bytes <= (config.total_ram_bytes or model_bytes):
        return
    file = open_gguf_with_overrides(Path(config.model_path), config.overrides)
    if problem := plan_memory(config, config.read_spec(file), ()).problem:
        raise WorkerLostError(problem)
