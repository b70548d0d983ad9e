"""Decides how many workers a machine gets, and the threads, CPUs and memory of each. It is a pure function.

Decoding reads every weight for each token, and memory on another NUMA node is slower than a core's own. So the best
layout is a worker on each node, with its own copy of the model. Failing that, a worker's memory is interleaved, so that
it at least draws on every node's bandwidth.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.daemon.system.machine import Machine
from treadle.daemon.system.topology import Core, NodeMemory
from treadle.workers.config.pinning import MemoryPolicy, Pinning
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.size_text import format_size

# Each of the kernels' loops waits for its last task, and a step has hundreds of loops. An efficiency core that holds
# that task delays all the others, so efficiency cores are left out, unless there are more of them than this.
MAX_IDLE_EFFICIENCY_CORES = 3  # for each performance core
MIN_NODE_SHARE = 0.5  # of the largest node's cores: a node with fewer is not worth a copy of the model


@dataclass(frozen=True, slots=True)
class PlacementRequest:
    """What the flags and the model ask of one machine. None leaves the choice to the policy."""

    worker_ram_bytes: int  # the RAM that a worker needs, for its weights and a useful KV pool
    numa: str = "auto"  # or "distribute", "isolate" or "numactl", as in llama.cpp
    workers: int | None = None
    threads: int | None = None  # of each worker
    uses_gpus: bool = False


@dataclass(frozen=True, slots=True)
class WorkerPlacement:
    """One worker's part of a machine."""

    threads: int
    free_bytes: int
    total_bytes: int
    pinning: Pinning

    def applied_to(self, config: WorkerConfig) -> WorkerConfig:
        """A worker's configuration, with these threads, this memory and this pinning."""
        return replace(
            config,
            threads=self.threads,
            free_ram_bytes=self.free_bytes,
            total_ram_bytes=self.total_bytes,
            pinning=self.pinning,
        )


@dataclass(frozen=True, slots=True)
class MachineLayout:
    """All of a machine's workers."""

    placements: tuple[WorkerPlacement, ...]
    reasons: tuple[str, ...]  # sentences for people; none if the machine left nothing to choose


class _PlacementDecision(NamedTuple):
    """Where the workers go among the NUMA nodes, and why."""

    placements: list[WorkerPlacement]
    reason: str = ""  # none if there was nothing to choose


def place_workers(machine: Machine, request: PlacementRequest) -> MachineLayout:
    """Divides a machine among the workers that it should run."""
    return _WorkerPlacer(machine, request).layout()


class _WorkerPlacer:
    """Works out one layout. `_decide` has the rules in order, and a "node" is a NUMA node throughout."""

    def __init__(self, machine: Machine, request: PlacementRequest) -> None:
        self._machine = machine
        self._request = request
        self._topology = machine.topology
        self._workers = request.workers or 1  # unless there turns out to be one for each node
        self._memories = {memory.node: memory for memory in machine.topology.memories}
        self._cores = self._topology.cores if request.numa == "numactl" else self._worthwhile_cores()
        self._cores_by_node = {
            node: [core for core in self._cores if core.node == node]
            for node in sorted({core.node for core in self._cores})
        }

    def layout(self) -> MachineLayout:
        decision = self._decide()
        reasons = [decision.reason] if decision.reason else []
        if idle_cores := len(self._topology.cores) - len(self._cores):
            reasons.append(f"Efficiency cores ({idle_cores}) are left out, since a slow core delays every loop.")
        return MachineLayout(tuple(decision.placements), tuple(reasons))

    def _worthwhile_cores(self) -> tuple[Core, ...]:
        """The performance cores, or all cores where those are too few."""
        cores = self._topology.cores
        performance = tuple(core for core in cores if not core.is_efficiency)
        are_outnumbered = len(cores) - len(performance) > MAX_IDLE_EFFICIENCY_CORES * len(performance)
        asked_threads = self._workers * (self._request.threads or 1)
        return cores if are_outnumbered or asked_threads > len(performance) else performance

    def _decide(self) -> _PlacementDecision:
        numa = self._request.numa
        if numa == "numactl":
            reason = "--numa numactl leaves the CPUs and memory as the daemon was given them."
            return _PlacementDecision(self._sharing_all_cores(), reason)
        if len(self._cores_by_node.keys() | self._memories.keys()) == 1:
            reason = "" if numa == "auto" else f"--numa {numa} has one NUMA node to use."
            return _PlacementDecision(self._sharing_all_cores(), reason)
        if numa == "isolate":
            return self._isolated()
        if numa == "distribute":
            return _PlacementDecision(self._interleaved(), "--numa distribute spreads each worker over the NUMA nodes.")
        if self._topology.has_memory_policy:
            reason = "The daemon was given a memory policy, as by numactl, which is kept."
            return _PlacementDecision(self._sharing_all_cores(), reason)
        if self._request.uses_gpus:
            return _PlacementDecision(self._sharing_all_cores())
        if obstacle := self._obstacle_to_pinning():
            return _PlacementDecision(self._interleaved(), f"Workers are not pinned to NUMA nodes, since {obstacle}.")
        if len(self._cores_by_node) == 1:
            return _PlacementDecision(self._sharing_all_cores())  # Linux takes its memory from that node anyway.
        return _PlacementDecision(self._pinned_to_nodes(), "Each NUMA node has room for its own copy of the model.")

    def _obstacle_to_pinning(self) -> str:
        """Why the nodes that have cores cannot each have workers of their own. It is empty if they can."""
        obstacle = self._obstacle_in_cores() if len(self._cores_by_node) > 1 else ""
        return obstacle or self._obstacle_in_memory()

    def _obstacle_in_memory(self) -> str:
        request = self._request
        nodes = len(self._cores_by_node)
        for node in self._cores_by_node:
            if node not in self._memories:
                return f"node {node} has no memory that may be used"
            free_bytes = self._node_memory(node, nodes).free_bytes // self._workers_per_node()
            if free_bytes < request.worker_ram_bytes:
                needed = format_size(request.worker_ram_bytes)
                return f"a worker needs {needed}, and node {node} has {format_size(free_bytes)} free for one"
        return ""

    def _obstacle_in_cores(self) -> str:
        request = self._request
        nodes = len(self._cores_by_node)
        core_counts = [len(cores) for cores in self._cores_by_node.values()]
        if request.threads and not request.workers:
            return "-t is given without --workers"
        if request.workers and request.workers % nodes != 0:
            return f"the number of workers ({request.workers}) is not a multiple of the {nodes} nodes"
        if self._workers_per_node() * (request.threads or 1) > min(core_counts):
            return "a node has fewer cores than its workers would have threads"
        if min(core_counts) < MIN_NODE_SHARE * max(core_counts):
            return "the nodes have very different numbers of cores"
        if not request.workers and self._machine.cores <= max(core_counts):
            return f"the CPU quota ({self._machine.cores}) is no more than one node's cores"
        return ""

    def _workers_per_node(self) -> int:
        return max(1, self._workers // len(self._cores_by_node))

    def _pinned_to_nodes(self) -> list[WorkerPlacement]:
        """Gives each node workers of its own. The nodes take turns, so that autoscaling grows evenly over them."""
        workers = self._workers_per_node()
        placements = []
        usable_cores = min(self._machine.cores, len(self._cores))
        for node, cores in self._cores_by_node.items():
            core_count = usable_cores * len(cores) // len(self._cores)  # the node's part of any CPU quota
            memory = self._node_memory(node, len(self._cores_by_node))
            pinning = self._pinning(cores, "preferred", [node])
            placements.append(self._placement(workers, core_count, memory, pinning))
        return placements * workers

    def _isolated(self) -> _PlacementDecision:
        """Puts all workers on the node with the most cores. A node that has memory is preferred to any without."""
        node = max(self._cores_by_node, key=lambda node: (node in self._memories, len(self._cores_by_node[node])))
        cores = self._cores_by_node[node]
        reason = f"--numa isolate keeps to NUMA node {node}."
        if node not in self._memories:
            return _PlacementDecision(self._sharing_cores(cores, self._machine, self._pinning(cores)), reason)
        memory: Machine | NodeMemory = self._node_memory(node, nodes=1)
        if memory.free_bytes < self._workers * self._request.worker_ram_bytes:
            memory = self._machine
            reason += " What does not fit in its memory goes to other nodes."
        return _PlacementDecision(self._sharing_cores(cores, memory, self._pinning(cores, "preferred", [node])), reason)

    def _interleaved(self) -> list[WorkerPlacement]:
        """Spreads every worker over all the cores, with its memory interleaved over the nodes.

        The memory of a node with none of our cores is slow for every thread, so it is used only if it is needed.
        """
        near = [memory for memory in self._memories.values() if memory.node in self._cores_by_node]
        is_enough = sum(memory.free_bytes for memory in near) >= self._workers * self._request.worker_ram_bytes
        nodes = [memory.node for memory in near] if is_enough else list(self._memories)
        pinning = self._pinning(self._cores, "interleaved", nodes) if len(nodes) > 1 else self._pinning(self._cores)
        return self._sharing_cores(self._cores, self._machine, pinning)

    def _sharing_all_cores(self) -> list[WorkerPlacement]:
        return self._sharing_cores(self._cores, self._machine, self._pinning(self._cores))

    def _sharing_cores(
        self, cores: Sequence[Core], memory: Machine | NodeMemory, pinning: Pinning
    ) -> list[WorkerPlacement]:
        """All workers alike, with equal shares of these cores and this memory."""
        core_count = min(self._machine.cores, len(cores))
        return [self._placement(self._workers, core_count, memory, pinning)] * self._workers

    def _placement(
        self, workers: int, core_count: int, memory: Machine | NodeMemory, pinning: Pinning
    ) -> WorkerPlacement:
        """One worker's share of cores and memory that `workers` workers use."""
        threads = self._request.threads or max(1, core_count // workers)
        return WorkerPlacement(threads, memory.free_bytes // workers, memory.total_bytes // workers, pinning)

    def _node_memory(self, node: int, nodes: int) -> NodeMemory:
        """A node's memory, within its part of a cgroup's limit, which the workers of `nodes` nodes share."""
        memory = self._memories[node]
        total_bytes = min(memory.total_bytes, self._machine.total_bytes // nodes)
        free_bytes = min(memory.free_bytes, self._machine.free_bytes // nodes)
        return NodeMemory(node, total_bytes, free_bytes)

    def _pinning(self, cores: Sequence[Core], policy: MemoryPolicy = "inherited", nodes: Sequence[int] = ()) -> Pinning:
        """Pins a worker to these cores, unless they are all that there are, and its memory to these nodes.

        Threads get a set of CPUs and not one each, so that Linux can still move a thread off a core that is busy.
        """
        is_subset = len(cores) < len(self._topology.cores)
        cpus = sorted(cpu for core in cores for cpu in core.cpus) if is_subset else []
        return Pinning(tuple(cpus), policy, tuple(nodes))
