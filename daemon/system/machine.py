"""The cores and memory that this process may really use, which in a container are fewer than the host has."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from treadle.daemon.system.topology import Topology, file_text, read_topology


@dataclass(frozen=True, slots=True)
class Machine:
    cores: int  # physical ones of any kind, within the CPU quota: a second thread on a core adds no arithmetic units
    total_bytes: int
    free_bytes: int
    topology: Topology


def inspect_machine(root: Path = Path("/")) -> Machine:
    """`root` is where /proc and /sys are found."""
    cpus = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    topology = read_topology(root, cpus)
    # A fraction of a core rounds down: threads that overrun the quota are all paused together.
    cores = max(1, int(min([len(topology.cores), *_cpu_quotas(root)])))

    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = _table(root / "proc/meminfo").get("MemAvailable:", total // 2048) * 1024
    for limit, used in _memory_limits(root):
        total, free = min(total, limit), min(free, limit - used)
    if topology.has_barred_memory:
        total = min(total, sum(memory.total_bytes for memory in topology.memories))
        free = min(free, sum(memory.free_bytes for memory in topology.memories))
    return Machine(cores, total, max(0, free), topology)


def has_nvidia_hardware(root: Path = Path("/")) -> bool:
    """By its driver's files, on Linux or WSL, or by the PCI bus, where a card shows even without a driver."""
    if (root / "dev/nvidiactl").exists() or (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    return any(
        file_text(device / "vendor") == "0x10de" and file_text(device / "class").startswith("0x03")
        for device in (root / "sys/bus/pci/devices").glob("*")
    )


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, _, period = file_text(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = file_text(group / "cpu.cfs_quota_us"), file_text(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # no limit is "max" or "-1"
            yield int(quota) / int(period)


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit with what counts against it, less the file cache that the kernel would give up."""
    for group in _cgroups(root, "memory"):
        limit = file_text(group / "memory.max") or file_text(group / "memory.limit_in_bytes")
        used = file_text(group / "memory.current") or file_text(group / "memory.usage_in_bytes") or "0"
        if limit.isdigit():
            stat = _table(group / "memory.stat")
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            yield int(limit), max(0, int(used) - cache)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our group and its ancestors, in both cgroup versions. A container mounts only some of them."""
    for line in file_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file_text(path).splitlines())}
