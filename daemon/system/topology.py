"""The cores and NUMA nodes that this process may use, as Linux describes them."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

# On Arm, a core with less than this share of the fastest one's capacity is an efficiency core. On a chip with three
# sizes of core, the middle size is meant to fall above this share.
EFFICIENCY_CAPACITY_SHARE = 2 / 3
_CPUS_FOLDER = "sys/devices/system/cpu"
_NODES_FOLDER = "sys/devices/system/node"


@dataclass(frozen=True, slots=True)
class Core:
    """A physical core."""

    cpus: tuple[int, ...]  # those of its hardware threads that may be used
    node: int = 0  # its NUMA node
    is_efficiency: bool = False


@dataclass(frozen=True, slots=True)
class NodeMemory:
    """The memory of one NUMA node."""

    node: int
    total_bytes: int
    free_bytes: int  # with the caches that the kernel would give up


@dataclass(frozen=True, slots=True)
class Topology:
    """What is left of a machine by its cpuset, `taskset` and `numactl`."""

    cores: tuple[Core, ...]
    memories: tuple[NodeMemory, ...] = ()  # of the nodes that have any; none if the kernel knows no NUMA
    has_barred_memory: bool = False  # other nodes have memory that may not be used
    has_memory_policy: bool = False  # the process was given one, as by numactl


def read_topology(root: Path, cpus: Collection[int]) -> Topology:
    """Reads the cores and NUMA nodes. `root` is where /proc and /sys are found, and `cpus` is the affinity mask."""
    folders = {int(folder.name.removeprefix("node")): folder for folder in (root / _NODES_FOLDER).glob("node[0-9]*")}
    memories = [_read_node_memory(node, folder) for node, folder in sorted(folders.items())]
    present = [memory for memory in memories if memory.total_bytes]

    policy = _memory_policy(root)
    allowed_nodes = _cpuset_mems(root) or set(folders)
    if policy.startswith("bind"):
        allowed_nodes &= parse_id_list(policy.partition(":")[2])
    usable = tuple(memory for memory in present if memory.node in allowed_nodes)
    return Topology(
        _read_cores(root, cpus, folders),
        usable,
        has_barred_memory=0 < len(usable) < len(present),
        has_memory_policy=policy != "default",
    )


def parse_id_list(text: str) -> set[int]:
    """The numbers in one of Linux's lists of CPUs or nodes, such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def read_kernel_file(path: Path) -> str:
    """The text of a file in /proc or /sys, or nothing if this system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_cores(root: Path, cpus: Collection[int], node_folders: dict[int, Path]) -> tuple[Core, ...]:
    """Groups CPUs into physical cores, by the list of siblings that a core's hardware threads share."""
    node_of_cpu = {
        cpu: node
        for node, folder in node_folders.items()
        for cpu in parse_id_list(read_kernel_file(folder / "cpulist"))
    }
    efficiency_cpus = _efficiency_cpus(root, cpus)
    cpus_by_core: defaultdict[str, list[int]] = defaultdict(list)
    for cpu in sorted(cpus):
        siblings = read_kernel_file(root / _CPUS_FOLDER / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        cpus_by_core[siblings].append(cpu)
    return tuple(
        Core(tuple(core_cpus), node=node_of_cpu.get(core_cpus[0], 0), is_efficiency=core_cpus[0] in efficiency_cpus)
        for core_cpus in cpus_by_core.values()
    )


def _efficiency_cpus(root: Path, cpus: Collection[int]) -> set[int]:
    """The CPUs of efficiency cores. Intel's hybrid chips list the CPUs of each kind. Arm gives each CPU a capacity."""
    if performance_cpus := parse_id_list(read_kernel_file(root / "sys/devices/cpu_core/cpus")):
        return set(cpus) - performance_cpus  # those of cpu_atom, and of cpu_lowpower where there is one
    if atom_cpus := parse_id_list(read_kernel_file(root / "sys/devices/cpu_atom/cpus")):
        return atom_cpus
    texts = {cpu: read_kernel_file(root / _CPUS_FOLDER / f"cpu{cpu}/cpu_capacity") for cpu in cpus}
    capacities = {cpu: int(text) for cpu, text in texts.items() if text.isdigit()}
    min_capacity = EFFICIENCY_CAPACITY_SHARE * max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < min_capacity}


def _read_node_memory(node: int, folder: Path) -> NodeMemory:
    """A node's memory. Its meminfo has no MemAvailable, so we add up lines such as `Node 0 MemFree: 1024 kB`."""
    lines = re.findall(r"(\S+):\s+(\d+) kB", read_kernel_file(folder / "meminfo"))
    sizes = {name: 1024 * int(kibibytes) for name, kibibytes in lines}
    free_bytes = sum(sizes.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable"))
    return NodeMemory(node, sizes.get("MemTotal", 0), free_bytes)


def _cpuset_mems(root: Path) -> set[int]:
    """The nodes of the effective `cpuset.mems`, in either cgroup version."""
    match = re.search(r"^Mems_allowed_list:(.*)", read_kernel_file(root / "proc/self/status"), re.MULTILINE)
    return parse_id_list(match[1]) if match else set()


def _memory_policy(root: Path) -> str:
    """The process's policy, such as `default` or `bind:0-1`. A mapping with no policy of its own shows it."""
    try:
        with (root / "proc/self/numa_maps").open(errors="replace") as mappings:
            words = mappings.readline().split()
    except OSError:
        return "default"
    return words[1] if len(words) > 1 else "default"
