"""The cores and memory that this process may really use, which in a container are fewer than the host has."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from psutil import virtual_memory

from treadle.daemon.system.topology import Topology, read_kernel_file, read_topology

NVIDIA_PCI_VENDOR = "0x10de"
DISPLAY_PCI_CLASS = "0x03"


@dataclass(frozen=True, slots=True)
class Machine:
    """The cores and RAM that are left to this process by its affinity mask and its cgroups."""

    cores: int  # physical ones of any kind, within the CPU quota: a second thread on a core adds no arithmetic units
    total_bytes: int
    free_bytes: int
    topology: Topology


class _CgroupMemory(NamedTuple):
    """One cgroup's limit on memory, and what counts against it."""

    limit_bytes: int
    used_bytes: int  # less the file cache that the kernel would give up


def inspect_machine(root: Path = Path("/")) -> Machine:
    """Measures the machine as it is now. `root` is where the cgroup and NUMA files of /proc and /sys are found."""
    cpus = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    topology = read_topology(root, cpus)
    # A fraction of a core rounds down: threads that overrun the quota are all paused together.
    cores = max(1, int(min([len(topology.cores), *_cpu_quotas(root)])))

    host_memory = virtual_memory()
    total_bytes = host_memory.total
    free_bytes = host_memory.available
    for cgroup in _memory_limits(root):
        total_bytes = min(total_bytes, cgroup.limit_bytes)
        free_bytes = min(free_bytes, cgroup.limit_bytes - cgroup.used_bytes)
    if topology.has_barred_memory:
        total_bytes = min(total_bytes, sum(memory.total_bytes for memory in topology.memories))
        free_bytes = min(free_bytes, sum(memory.free_bytes for memory in topology.memories))
    return Machine(cores, total_bytes, max(0, free_bytes), topology)


def has_nvidia_hardware(root: Path = Path("/")) -> bool:
    """Whether there is an NVIDIA GPU: by its driver's files, on Linux or WSL, or by the PCI bus, with no driver."""
    if (root / "dev/nvidiactl").exists() or (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    return any(
        read_kernel_file(device / "vendor") == NVIDIA_PCI_VENDOR
        and read_kernel_file(device / "class").startswith(DISPLAY_PCI_CLASS)
        for device in (root / "sys/bus/pci/devices").glob("*")
    )


def _cpu_quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup that has one."""
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = read_kernel_file(folder / "cpu.max").partition(" ")
        if not quota:  # cgroup v1
            quota = read_kernel_file(folder / "cpu.cfs_quota_us")
            period = read_kernel_file(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # no limit is "max" or "-1"
            yield int(quota) / int(period)


def _memory_limits(root: Path) -> Iterator[_CgroupMemory]:
    """The memory of each cgroup that has a limit. Of two names for a file, the first is cgroup v2's."""
    for folder in _cgroup_folders(root, "memory"):
        limit = read_kernel_file(folder / "memory.max") or read_kernel_file(folder / "memory.limit_in_bytes")
        used = read_kernel_file(folder / "memory.current") or read_kernel_file(folder / "memory.usage_in_bytes") or "0"
        throttle = read_kernel_file(folder / "memory.high")  # Past it, the kernel all but stops the process.
        if limits_bytes := [int(text) for text in (limit, throttle) if text.isdigit()]:
            yield _CgroupMemory(min(limits_bytes), max(0, int(used) - _file_cache_bytes(folder)))


def _file_cache_bytes(folder: Path) -> int:
    """A cgroup's file cache, with its descendants'. In cgroup v1, only the `total_` counters include those."""
    lines = map(str.split, read_kernel_file(folder / "memory.stat").splitlines())
    counters = {words[0]: int(words[1]) for words in lines}
    return sum(counters.get(f"total_{name}", counters.get(name, 0)) for name in ("active_file", "inactive_file"))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our cgroup and its ancestors, in both cgroup versions. A container mounts only some of them."""
    for line in read_kernel_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own_group = Path(path.lstrip("/"))
            for group in (own_group, *own_group.parents):
                yield root / "sys/fs/cgroup" / controllers / group
