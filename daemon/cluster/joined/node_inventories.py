"""What each node of a joined cluster has, as the first worker to start there reported it."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from treadle.daemon.cluster.nodes.head import ClusterNode
from treadle.daemon.placement.inventory import Inventory
from treadle.daemon.settings.serve import ServeSettings

InspectNode = Callable[[bool], Inventory]  # asks the node itself, and is told whether to measure its GPUs


class NodeInventories:
    """Keeps each node's first inventory, since a later one would count our own workers' memory as taken.

    It is safe to share between threads.
    """

    def __init__(self, settings: ServeSettings) -> None:
        self.by_node: dict[str, Inventory] = {}  # by the node's id, which is new when a node comes back
        self._settings = settings
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def take(self, node: ClusterNode, inspect: InspectNode) -> Inventory:
        """The node's inventory, which is taken now if it never was. It blocks."""
        with self._locks[node.id]:
            if node.id not in self.by_node:
                inventory = inspect(self._settings.has_catalogue and node.gpus > 0)
                inventory = replace(inventory, gpus=inventory.gpus[: node.gpus])
                inventory = inventory.limited_to(self._settings.models_ram_bytes)
                self.by_node = self.by_node | {node.id: inventory}  # Other threads may be reading the old one.
                if inventory.gpus:
                    _reserve_gpus(node)
        return self.by_node[node.id]


def _reserve_gpus(node: ClusterNode) -> None:
    """Keep Ray from giving the node's GPUs to other jobs while the daemon lives, since we share them out ourselves."""
    from ray.util.placement_group import placement_group

    placement_group([{"GPU": node.gpus, f"node:{node.ip}": 0.001}])
