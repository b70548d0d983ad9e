"""The layout of workers on each node of a joined cluster. No I/O."""

import logging
import threading
from dataclasses import replace

from treadle.daemon.cluster.nodes.head import ClusterNode
from treadle.daemon.placement.description import describe_layout
from treadle.daemon.placement.policy import MachineLayout, PlacementRequest, WorkerPlacement, place_workers
from treadle.daemon.system.machine import Machine

log = logging.getLogger(__name__)


class NodeLayouts:
    """Shares each node's cores and memory among its workers. It is safe to share between threads.

    Ray knows nothing of NUMA, so a node has room for one CPU worker until its first worker has reported the machine.
    """

    def __init__(self, request: PlacementRequest) -> None:
        self._request = request
        self._layouts: dict[str, MachineLayout] = {}  # by the node's id, which is new when a node comes back
        self._lock = threading.Lock()

    def cpu_workers(self, node: ClusterNode) -> int:
        """How many workers a node has room for if they use no GPU."""
        layout = self._layouts.get(node.id)
        return len(layout.placements) if layout else 1

    def placement(self, node: ClusterNode, index: int, gpu_workers: int, machine: Machine) -> WorkerPlacement:
        """The placement of the node's worker `index`. `gpu_workers` is 0 on a node that serves on its CPU."""
        with self._lock:
            if node.id not in self._layouts:
                self._layouts[node.id] = self._lay_out(node, gpu_workers, machine)
            placements = self._layouts[node.id].placements
        # GPUs beyond --workers are used when an earlier worker keeps failing. Their workers reuse the placements.
        return placements[index % len(placements)]

    def _lay_out(self, node: ClusterNode, gpu_workers: int, machine: Machine) -> MachineLayout:
        request = self._request
        if gpu_workers:
            request = replace(request, workers=min(gpu_workers, request.workers or gpu_workers), uses_gpus=True)
        elif request.workers:  # --workers counts over the cluster, where a CPU worker then has a whole machine
            request = replace(request, workers=1)
        if node.cpus:  # what Ray was offered counts as a quota
            machine = replace(machine, cores=max(1, min(machine.cores, int(node.cpus))))
        layout = place_workers(machine, request)
        if layout.reasons:
            log.info("on %s: %s", node.ip, " ".join(describe_layout(layout)))
        return layout
