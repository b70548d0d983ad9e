"""Which cores and memory each worker gets, on made-up machines."""

import os

import pytest

from tests.support.command_lines import refusal_of, settings_of
from tests.support.topologies import GIB, VIRTUAL_MEMORY, host_memory, numa_files, smt_files, write_tree
from treadle.daemon.cluster.joined.node_layouts import NodeLayouts
from treadle.daemon.cluster.joined.resources import WorkerRequirements
from treadle.daemon.cluster.nodes.head import ClusterNode
from treadle.daemon.placement.description import describe_layout, describe_numa_nodes
from treadle.daemon.placement.policy import PlacementRequest, place_workers
from treadle.daemon.system.machine import inspect_machine

# 8 cores and 64 GiB in each, and CPU n + 16 is the second thread of core n.
TWO_SOCKETS = numa_files(("0-7,16-23", 64), ("8-15,24-31", 64)) | smt_files((n, n + 16) for n in range(16))
ON_NODE_0, ON_NODE_1 = "on CPUs 0-7,16-23, memory on node 0", "on CPUs 8-15,24-31, memory on node 1"
INTERLEAVED = "not pinned, memory interleaved over nodes 0-1"
# 8 performance cores with two threads each, and 16 efficiency cores.
INTEL_HYBRID = (
    numa_files(("0-31", 64))
    | smt_files((n, n + 1) for n in range(0, 16, 2))
    | {"sys/devices/cpu_core/cpus": "0-15", "sys/devices/cpu_atom/cpus": "16-31"}
)


def arm_files(*capacities):
    return {f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}


def cgroup_files(name, text):
    return {"proc/self/cgroup": "0::/", f"sys/fs/cgroup/{name}": text}


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    def inspect(files, cpus=range(32)):
        write_tree(tmp_path, files)
        with monkeypatch.context() as patch:
            patch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))
            patch.setattr(VIRTUAL_MEMORY, lambda: host_memory(tmp_path))
            return inspect_machine(tmp_path)

    return inspect


def layout_of(machine, copy_gib=10, **flags):
    return place_workers(machine, PlacementRequest(copy_gib * GIB, **flags))


def workers_of(machine, **request):
    lines = describe_layout(layout_of(machine, **request))
    return [line.partition(": ")[2].removesuffix(".") for line in lines if line.startswith("Worker ")]


@pytest.mark.parametrize(
    ("asked", "workers"),
    [
        ({}, [f"8 threads {ON_NODE_0}", f"8 threads {ON_NODE_1}"]),
        ({"copy_gib": 65}, [f"16 threads, {INTERLEAVED}"]),
        ({"threads": 4}, [f"4 threads, {INTERLEAVED}"]),
        ({"workers": 1}, [f"16 threads, {INTERLEAVED}"]),
        ({"workers": 3}, [f"5 threads, {INTERLEAVED}"] * 3),
        ({"workers": 4}, [f"4 threads {ON_NODE_0}", f"4 threads {ON_NODE_1}"] * 2),
        ({"workers": 4, "copy_gib": 33}, [f"4 threads, {INTERLEAVED}"] * 4),
        ({"workers": 2, "threads": 3}, [f"3 threads {ON_NODE_0}", f"3 threads {ON_NODE_1}"]),
        ({"workers": 2, "threads": 9}, [f"9 threads, {INTERLEAVED}"] * 2),
        ({"workers": 2, "uses_gpus": True}, ["8 threads, not pinned"] * 2),
        ({"numa": "distribute"}, [f"16 threads, {INTERLEAVED}"]),
        ({"numa": "distribute", "uses_gpus": True}, [f"16 threads, {INTERLEAVED}"]),
        ({"numa": "isolate"}, [f"8 threads {ON_NODE_0}"]),
        ({"numa": "isolate", "workers": 2}, [f"4 threads {ON_NODE_0}"] * 2),
        ({"numa": "numactl"}, ["16 threads, not pinned"]),
    ],
)
def test_two_sockets_get_a_worker_each_unless_the_model_or_a_flag_says_otherwise(machine_with, asked, workers):
    assert workers_of(machine_with(TWO_SOCKETS), **asked) == workers


def test_a_pinned_worker_plans_for_its_own_nodes_memory(machine_with):
    machine = machine_with(numa_files(("0-15", 40), ("16-31", 32)))
    assert [placement.free_bytes for placement in layout_of(machine).placements] == [36 * GIB, 32 * GIB]
    too_large = layout_of(machine, copy_gib=34)
    assert [placement.free_bytes for placement in too_large.placements] == [72 * GIB]
    assert "needs 34.0 GiB, and node 1 has 32.0 GiB free" in too_large.reasons[0]


def test_an_isolated_worker_may_spill_over_only_if_it_must(machine_with):
    machine = machine_with(TWO_SOCKETS)
    free_bytes = [layout_of(machine, gib, numa="isolate").placements[0].free_bytes for gib in (10, 100)]
    assert free_bytes == [64 * GIB, 128 * GIB]


def test_a_cgroups_memory_limit_must_hold_every_copy(machine_with):
    machine = machine_with(TWO_SOCKETS | cgroup_files("memory.max", 16 * GIB))
    assert [placement.total_bytes for placement in layout_of(machine, copy_gib=8).placements] == [8 * GIB] * 2
    assert workers_of(machine, copy_gib=9) == [f"16 threads, {INTERLEAVED}"]


def test_a_node_without_memory_lends_its_cores_to_one_worker(machine_with):
    machine = machine_with(numa_files(("0-7", 32), ("8-15", 0), ("16-23", 32), ("24-31", 0)))
    assert workers_of(machine) == ["32 threads, not pinned, memory interleaved over nodes 0,2"]
    assert describe_numa_nodes(machine.topology)[1] == "node 1: CPUs 8-15, no memory"


def test_a_node_without_cpus_gets_no_worker_and_holds_only_a_model_that_needs_it(machine_with):
    machine = machine_with(TWO_SOCKETS | numa_files(("0-7,16-23", 64), ("8-15,24-31", 64), ("", 256)))
    assert workers_of(machine) == [f"8 threads {ON_NODE_0}", f"8 threads {ON_NODE_1}"]
    assert workers_of(machine, copy_gib=100) == [f"16 threads, {INTERLEAVED}"]
    assert workers_of(machine, copy_gib=200) == ["16 threads, not pinned, memory interleaved over nodes 0-2"]


@pytest.mark.parametrize(
    ("cpus", "workers"),
    [
        ([0, 1, 16, 8, 9], ["2 threads on CPUs 0-1,16, memory on node 0", "2 threads on CPUs 8-9, memory on node 1"]),
        (range(8, 16), ["8 threads, not pinned"]),
        (range(9), [f"9 threads, {INTERLEAVED}"]),
    ],
)
def test_workers_keep_within_a_cpuset(machine_with, cpus, workers):
    assert workers_of(machine_with(TWO_SOCKETS, cpus)) == workers


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/status": "Mems_allowed:\t2\nMems_allowed_list:\t1"},
        {"proc/self/numa_maps": "400000 bind:1 file=/usr/bin/python3 mapped=2 N0=2"},
    ],
)
def test_memory_that_a_cpuset_or_numactl_bars_is_neither_used_nor_counted(machine_with, files):
    machine = machine_with(TWO_SOCKETS | files)
    assert workers_of(machine) == ["16 threads, not pinned"]
    assert (machine.total_bytes, machine.free_bytes) == (64 * GIB, 64 * GIB)
    assert workers_of(machine, numa="isolate") == [f"8 threads {ON_NODE_1}"]


def test_a_memory_policy_from_numactl_is_kept(machine_with):
    machine = machine_with(TWO_SOCKETS | {"proc/self/numa_maps": "400000 interleave:0-1 file=/usr/bin/python3"})
    assert workers_of(machine) == ["16 threads, not pinned"]


@pytest.mark.parametrize(
    ("quota", "workers"),
    [
        (4.5, [f"4 threads, {INTERLEAVED}"]),
        (13, [f"6 threads {ON_NODE_0}", f"6 threads {ON_NODE_1}"]),
    ],
)
def test_all_workers_threads_keep_within_a_cpu_quota(machine_with, quota, workers):
    assert workers_of(machine_with(TWO_SOCKETS | cgroup_files("cpu.max", f"{quota * 1000:.0f} 1000"))) == workers


@pytest.mark.parametrize(
    ("files", "cpus", "asked", "workers"),
    [
        (INTEL_HYBRID, range(32), {}, ["8 threads on CPUs 0-15"]),
        (INTEL_HYBRID, range(32), {"workers": 2}, ["4 threads on CPUs 0-15"] * 2),
        (INTEL_HYBRID, range(32), {"threads": 6}, ["6 threads on CPUs 0-15"]),
        (INTEL_HYBRID, range(32), {"threads": 12}, ["12 threads, not pinned"]),
        (INTEL_HYBRID, range(32), {"numa": "numactl"}, ["24 threads, not pinned"]),
        (INTEL_HYBRID, range(12, 24), {}, ["10 threads, not pinned"]),  # two performance cores to eight
        (INTEL_HYBRID, range(16, 20), {}, ["4 threads, not pinned"]),
        (INTEL_HYBRID | cgroup_files("cpu.max", "3000 1000"), range(32), {}, ["3 threads on CPUs 0-15"]),
        (arm_files(*[400] * 4, *[870] * 3, 1024), range(8), {}, ["4 threads on CPUs 4-7"]),
        (arm_files(*[1024] * 8), range(8), {}, ["8 threads, not pinned"]),
    ],
)
def test_efficiency_cores_are_left_out_unless_they_are_needed(machine_with, files, cpus, asked, workers):
    assert workers_of(machine_with(files, cpus), **asked) == workers


@pytest.mark.parametrize("numa", ["auto", "distribute", "isolate", "numactl"])
@pytest.mark.parametrize("files", [{}, numa_files(("0-31", 64))])
def test_a_machine_with_one_node_or_no_sysfs_has_nothing_pinned(machine_with, files, numa):
    assert workers_of(machine_with(files), numa=numa) == ["32 threads, not pinned"]


def test_a_cluster_node_gets_more_places_once_it_is_known_and_keeps_them_as_memory_fills(machine_with):
    node, layouts = ClusterNode("id", "address", 0, False, cpus=12, gpus=0), NodeLayouts(PlacementRequest(10 * GIB))
    placing = WorkerRequirements(0, cpu_workers=layouts.cpu_workers)
    [first_place] = placing.allocatable([node])
    first = layouts.placement(node, 0, 0, machine_with(TWO_SOCKETS))
    assert (first.threads, first.pinning.memory_nodes) == (6, (0,))
    assert [place == first_place for place in placing.allocatable([node])] == [True, False]

    filled = machine_with({"proc/meminfo": "MemAvailable: 1 kB"})
    assert layouts.placement(node, 0, 0, filled) == first
    assert layouts.placement(node, 1, 0, filled).pinning.memory_nodes == (1,)


@pytest.mark.parametrize(("workers", "gpu_workers", "threads"), [(2, 0, 16), (None, 4, 4), (2, 4, 8)])
def test_on_a_cluster_the_workers_that_are_asked_for_share_whole_machines(machine_with, workers, gpu_workers, threads):
    node = ClusterNode("id", "address", 0, False, cpus=16, gpus=gpu_workers)
    layouts = NodeLayouts(PlacementRequest(10 * GIB, workers=workers))
    last_index = max(0, gpu_workers - 1)
    assert layouts.placement(node, last_index, gpu_workers, machine_with(TWO_SOCKETS)).threads == threads


def test_numa_is_a_flag_a_variable_and_a_key_and_a_wrong_mode_is_refused(tmp_path, capsys):
    (tmp_path / "t.toml").write_text('numa = "numactl"')
    assert settings_of("-m a.gguf --numa distribute").numa == "distribute"
    assert settings_of("-m a.gguf", TREADLE_NUMA="isolate").numa == "isolate"
    assert settings_of(f"-m a.gguf --config {tmp_path}/t.toml").numa == "numactl"
    assert not capsys.readouterr().err
    assert "--numa: it is auto, distribute, isolate or numactl" in refusal_of("-m a.gguf --numa mirror")
