"""Made-up /sys and /proc trees, and a Treadle that takes one for its machine."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

GIB = 2**30
VIRTUAL_MEMORY = "treadle.daemon.system.machine.virtual_memory"  # what `host_memory` stands in for

_AT_START = """
from pathlib import Path
from tests.support.topologies import host_memory
from treadle.daemon.system import machine
machine.inspect_machine.__defaults__ = (Path({root!r}),)
machine.virtual_memory = lambda: host_memory(Path({root!r}))
"""


def host_memory(root):
    """psutil's `virtual_memory` for a made-up machine: 1 TiB, of which proc/meminfo says how much is free, or half."""
    meminfo = root / "proc/meminfo"
    [kibibytes] = re.findall(r"MemAvailable: (\d+) kB", meminfo.read_text()) if meminfo.exists() else [512 * 2**20]
    return SimpleNamespace(total=1024 * GIB, available=1024 * int(kibibytes))


def numa_files(*nodes):
    """The files of a machine with these nodes. Each is its list of CPUs and its GiB, of which half is file cache."""
    files = {"proc/meminfo": f"MemAvailable: {sum(gib for _, gib in nodes) * 2**20} kB"}
    for node, (cpus, gib) in enumerate(nodes):
        sizes = {"MemTotal": gib * 2**20, "MemFree": gib * 2**19, "Inactive(file)": gib * 2**19}
        lines = [f"Node {node} {name}:    {kibibytes} kB" for name, kibibytes in sizes.items()]
        files[f"sys/devices/system/node/node{node}/meminfo"] = "\n".join([*lines, f"Node {node} HugePages_Total: 0"])
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
    return files


def smt_files(pairs):
    """The files that make each pair of CPUs the two threads of one core."""
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {name.format(cpu): f"{first},{second}" for first, second in pairs for cpu in (first, second)}


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def treadle_on(folder, files):
    """The command for `serving`. Each of its processes reads these files in place of the machine's."""
    write_tree(folder / "root", files)
    (folder / "sitecustomize.py").write_text(_AT_START.format(root=str(folder / "root")))
    path = os.pathsep.join(map(str, [folder, Path(__file__).parents[2], *sys.path]))
    return "env", f"PYTHONPATH={path}", sys.executable, "-m", "treadle.daemon.cli"
