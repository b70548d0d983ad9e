"""How many workers a cluster's nodes have room for, and what Ray's autoscaler should add. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.cluster.nodes.head import ClusterNode

ResourceBundle = dict[str, float]  # amounts of Ray's resources, such as {"GPU": 2}


@dataclass(frozen=True, slots=True)
class WorkerRequirements:
    """What a worker needs of a node. On a node with too few GPUs it serves on the CPU, unless it `needs_gpu`."""

    gpus_per_worker: int  # 0 if GPUs are ruled out
    needs_gpu: bool = False
    cpu_workers: Callable[[ClusterNode], int] = lambda _: 1  # how many fit on a node that serves on its CPU

    def worker_gpus_on(self, node: ClusterNode) -> int:
        """The GPUs that one worker takes on this node."""
        return self.gpus_per_worker if node.gpus >= self.gpus_per_worker else 0

    def max_workers_on(self, node: ClusterNode) -> int:
        if self.worker_gpus_on(node):
            return node.gpus // self.gpus_per_worker
        return self.cpu_workers(node) if node.cpus > 0 and not self.needs_gpu else 0

    def allocatable(self, nodes: Sequence[ClusterNode]) -> list[WorkerResources]:
        """The resources of every worker that these nodes have room for, best first.

        A node is filled before the next is used, so that an autoscaler can take the spare ones away.
        """
        return [
            WorkerResources(node.ip, index, node.id, range(index * gpus, (index + 1) * gpus))
            for node in self._gpu_nodes_first(nodes)
            for gpus in [self.worker_gpus_on(node)]
            for index in range(self.max_workers_on(node))
        ]

    def demand(self, nodes: Sequence[ClusterNode], wanted_workers: int) -> list[ResourceBundle]:
        """A bundle for each wanted worker, for Ray's autoscaler. Workers with no room ask for the largest bundle."""
        bundles = [
            self._bundle(node) for node in self._gpu_nodes_first(nodes) for _ in range(self.max_workers_on(node))
        ]
        smallest: ResourceBundle = {"GPU": self.gpus_per_worker} if self.needs_gpu else {"CPU": 1}
        best = max(bundles, key=lambda bundle: (bundle.get("GPU", 0), bundle.get("CPU", 0)), default=smallest)
        return (bundles + [best] * wanted_workers)[:wanted_workers]

    def _bundle(self, node: ClusterNode) -> ResourceBundle:
        """What one worker claims on this node. A CPU worker claims all of it."""
        return {"GPU": self.gpus_per_worker} if self.worker_gpus_on(node) else {"CPU": node.cpus}

    def _gpu_nodes_first(self, nodes: Sequence[ClusterNode]) -> list[ClusterNode]:
        return sorted(nodes, key=lambda node: not self.worker_gpus_on(node))
