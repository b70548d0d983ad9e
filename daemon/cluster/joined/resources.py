"""From a cluster's nodes to places for workers, and to what an autoscaler should add. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.cluster.nodes.head import Node

Bundle = dict[str, float]  # of Ray's resources


@dataclass(frozen=True, slots=True)
class Placing:
    gpus: int  # for each worker where there are enough; 0 if they are ruled out
    needs_gpu: bool = False
    cpu_workers: Callable[[Node], int] = lambda _: 1  # on a node that serves on its CPU

    def gpus_on(self, node: Node) -> int:
        """What one worker takes there."""
        return self.gpus if node.gpus >= self.gpus else 0

    def room_on(self, node: Node) -> int:
        if self.gpus_on(node):
            return node.gpus // self.gpus
        return self.cpu_workers(node) if node.cpus > 0 and not self.needs_gpu else 0

    def places(self, nodes: Sequence[Node]) -> list[WorkerResources]:
        """A node is filled before the next is used, so that an autoscaler can take the spare ones away."""
        return [
            WorkerResources(node.ip, index, node.id)
            for node in self._ranked(nodes)
            for index in range(self.room_on(node))
        ]

    def demand(self, nodes: Sequence[Node], wanted: int) -> list[Bundle]:
        """Those that have a place, and more like the best. A CPU worker claims a whole node."""
        bundles = [self._bundle(node) for node in self._ranked(nodes) for _ in range(self.room_on(node))]
        first: Bundle = {"GPU": self.gpus} if self.needs_gpu else {"CPU": 1}
        best = max(bundles, key=lambda bundle: (bundle.get("GPU", 0), bundle.get("CPU", 0)), default=first)
        return (bundles + [best] * wanted)[:wanted]

    def _bundle(self, node: Node) -> Bundle:
        return {"GPU": self.gpus} if self.gpus_on(node) else {"CPU": node.cpus}

    def _ranked(self, nodes: Sequence[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: not self.gpus_on(node))
