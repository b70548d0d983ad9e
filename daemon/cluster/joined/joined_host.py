"""One model's workers on the nodes of a joined cluster."""

import logging
import threading
from typing import TYPE_CHECKING

from treadle.daemon.cluster.errors import NodeLostError
from treadle.daemon.cluster.interface import WorkerConnection, WorkerResources
from treadle.daemon.cluster.joined.model_transfer import ModelSender
from treadle.daemon.cluster.joined.node_inventories import InspectNode
from treadle.daemon.cluster.joined.node_layouts import NodeLayouts
from treadle.daemon.cluster.joined.resources import ResourceBundle, WorkerRequirements
from treadle.daemon.cluster.nodes.head import ClusterNode
from treadle.daemon.placement.inventory import Inventory
from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.gpu_allotment import requested_gpus_per_worker
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.config.worker_config import WorkerConfig

if TYPE_CHECKING:
    from treadle.daemon.cluster.joined.joined_ray import JoinedRay
    from treadle.daemon.cluster.joined.node_connection import NodeProvisioning

log = logging.getLogger(__name__)


class JoinedHost:
    """The `ModelHost` of a model on a joined cluster."""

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

        wanted_workers = workers or 1
        room = len(self.places())
        unschedulable_workers = max(0, wanted_workers - room)
        if unschedulable_workers > self._unschedulable_workers:
            log.warning("the cluster has room for %d of %d workers: waiting for more nodes", room, wanted_workers)
        self._unschedulable_workers = unschedulable_workers

    def connect(self, config: WorkerConfig, resources: WorkerResources) -> WorkerConnection:
        from treadle.daemon.cluster.joined.node_connection import NodeConnection, NodeProvisioning

        node = self._cluster.find_node(resources.node_id)
        if node is None:
            raise NodeLostError(f"its node {resources.node} has left the cluster")

        def configure(inspect: InspectNode) -> WorkerConfig:
            return self._fit(config, resources, node, self._cluster.node_inventories.take(node, inspect))

        with self._provisioning_lock:
            if self._provisioning is None:
                senders = [ModelSender(path) for path in config.file_paths]
                self._provisioning = NodeProvisioning(senders, self._cluster.version)
        ray_gpus = 0 if self._settings.has_catalogue else len(resources.gpus)  # Ray cannot share a GPU by its memory.
        return self._cluster.track(NodeConnection(node, ray_gpus, configure, self._provisioning))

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
