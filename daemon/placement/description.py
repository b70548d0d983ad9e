"""Topologies and placements in words, for the log, `treadle plan` and `treadle doctor`."""

from collections.abc import Iterable

from treadle.daemon.placement.policy import MachineLayout, WorkerPlacement
from treadle.daemon.system.topology import Topology
from treadle.workers.memory.size_text import format_size


def describe_layout(layout: MachineLayout) -> list[str]:
    """A line for each worker, and then the reasons."""
    lines = [f"Worker {index}: {_describe_placement(placement)}." for index, placement in enumerate(layout.placements)]
    return [*lines, *layout.reasons]


def describe_numa_nodes(topology: Topology) -> list[str]:
    """A line for each NUMA node that has cores or memory to use."""
    memories = {memory.node: memory for memory in topology.memories}
    lines = []
    for node in sorted(memories.keys() | {core.node for core in topology.cores}):
        cores = [core for core in topology.cores if core.node == node]
        cpus = [cpu for core in cores for cpu in core.cpus]
        parts = [f"CPUs {format_id_list(cpus)}" if cores else "no CPUs"]
        if efficiency_cpus := [cpu for core in cores if core.is_efficiency for cpu in core.cpus]:
            parts.append(f"of which {format_id_list(efficiency_cpus)} are efficiency cores")
        if memory := memories.get(node):
            parts.append(f"{format_size(memory.free_bytes)} of {format_size(memory.total_bytes)} free")
        elif memories:
            parts.append("no memory")
        lines.append(f"node {node}: {', '.join(parts)}")
    return lines


def format_id_list(numbers: Iterable[int]) -> str:
    """CPUs or nodes as `taskset -c` takes them, such as `0-3,8`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _describe_placement(placement: WorkerPlacement) -> str:
    """A worker's threads, CPUs and memory policy, as a phrase."""
    pinning = placement.pinning
    threads = "1 thread" if placement.threads == 1 else f"{placement.threads} threads"
    cpus = f" on CPUs {format_id_list(pinning.cpus)}" if pinning.cpus else ", not pinned"
    memory_by_policy = {
        "inherited": "",
        "preferred": f", memory on node {format_id_list(pinning.memory_nodes)}",
        "interleaved": f", memory interleaved over nodes {format_id_list(pinning.memory_nodes)}",
    }
    return threads + cpus + memory_by_policy[pinning.memory_policy]
