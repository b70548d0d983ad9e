"""What the machine has, and how the workers share it."""

import os

import pytest

from tests.support.topologies import VIRTUAL_MEMORY, host_memory
from treadle.daemon.placement.policy import PlacementRequest, place_workers
from treadle.daemon.settings import gpu_allotment
from treadle.daemon.settings.gpu_allotment import GpuAllotment, allot_gpus
from treadle.daemon.settings.serve import ServeSettings, worker_config
from treadle.daemon.system import gpus
from treadle.daemon.system.machine import Machine, has_nvidia_hardware, inspect_machine
from treadle.daemon.system.topology import Core, Topology
from treadle.workers.protocol.errors import TreadleError

GIB, MIB = 2**30, 2**20


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(VIRTUAL_MEMORY, lambda: host_memory(tmp_path))

    def inspect(files):
        for name, text in ({"proc/meminfo": "MemTotal: 9999999 kB\nMemAvailable: 1048576 kB"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return inspect_machine(tmp_path)

    return inspect


def test_two_threads_of_a_core_count_as_one(machine_with):
    files = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    assert machine_with(files).cores == 4


def test_the_tightest_cgroup_v2_limit_counts_even_on_an_ancestor(machine_with):
    machine = machine_with(
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "350000 100000",
            "sys/fs/cgroup/pod/memory.max": 512 * MIB,
            "sys/fs/cgroup/pod/memory.current": 300 * MIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {100 * MIB}\ninactive_file {200 * MIB}",
        }
    )
    assert (machine.cores, machine.total_bytes, machine.free_bytes) == (3, 512 * MIB, 412 * MIB)


@pytest.mark.parametrize(("high", "maximum"), [(256 * MIB, "max"), (256 * MIB, GIB), (GIB, 256 * MIB)])
def test_the_lower_of_a_cgroups_throttle_and_its_limit_counts(machine_with, high, maximum):
    limits = {"memory.high": high, "memory.max": maximum, "memory.current": 56 * MIB}
    files = {f"sys/fs/cgroup/app/{name}": value for name, value in limits.items()}
    machine = machine_with({"proc/self/cgroup": "0::/app"} | files)
    assert (machine.total_bytes, machine.free_bytes) == (256 * MIB, 200 * MIB)


def test_cgroup_v1_limits_count_where_a_container_mounts_its_own_group_as_the_root(machine_with):
    machine = machine_with(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 256 * MIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 56 * MIB,
        }
    )
    assert (machine.cores, machine.total_bytes, machine.free_bytes) == (1, 256 * MIB, 200 * MIB)


def test_without_limits_the_affinity_and_the_available_memory_count(machine_with):
    machine = machine_with({"proc/self/cgroup": "1:cpu:/", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1})
    assert (machine.cores, machine.free_bytes) == (8, GIB)


@pytest.mark.parametrize(
    ("files", "is_found"),
    [
        ({}, False),
        ({"dev/nvidiactl": ""}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de", "sys/bus/pci/devices/a/class": "0x030200"}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de", "sys/bus/pci/devices/a/class": "0x060400"}, False),  # a bridge
        ({"sys/bus/pci/devices/a/vendor": "0x8086", "sys/bus/pci/devices/a/class": "0x030000"}, False),
    ],
)
def test_an_nvidia_card_is_noticed_with_or_without_its_driver(machine_with, tmp_path, files, is_found):
    machine_with(files)
    assert has_nvidia_hardware(tmp_path) == is_found


@pytest.mark.parametrize(("workers", "threads"), [(1, 8), (3, 2), (9, 1)])
def test_workers_share_the_cores_and_the_memory(workers, threads):
    machine = Machine(8, 18 * GIB, 9 * GIB, Topology(tuple(Core((cpu,)) for cpu in range(8))))
    layout = place_workers(machine, PlacementRequest(worker_ram_bytes=GIB, workers=workers))
    config = layout.placements[-1].applied_to(worker_config(ServeSettings(), "model.gguf", gpus=0))
    assert (config.threads, config.free_ram_bytes, config.total_ram_bytes) == (
        threads,
        9 * GIB / workers,
        18 * GIB / workers,
    )


@pytest.fixture
def with_gpus(monkeypatch):
    def install(count):
        monkeypatch.setattr(gpu_allotment, "expects_gpus", lambda: True)
        monkeypatch.setattr(gpu_allotment, "count_gpus_in_child", lambda: count)

    return install


@pytest.mark.parametrize(
    ("settings", "workers_and_gpus_per_worker"),
    [
        (ServeSettings(), (5, 1)),
        (ServeSettings(workers=2), (2, 1)),
        (ServeSettings(gpus_per_worker=2), (2, 2)),
        (ServeSettings(tensor_split=(1, 1, 2)), (1, 3)),
        (ServeSettings(device="cpu", workers=7), (7, 0)),
        (ServeSettings(gpu_layers=0), (1, 0)),
    ],
)
def test_five_gpus_get_a_worker_each_unless_the_flags_say_otherwise(with_gpus, settings, workers_and_gpus_per_worker):
    with_gpus(5)
    allotment = allot_gpus(settings)
    assert (allotment.workers, allotment.gpus_per_worker) == workers_and_gpus_per_worker


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (ServeSettings(workers=3), "--workers 3 needs 3 GPUs"),
        (ServeSettings(workers=2, gpus_per_worker=2), "--workers 2 needs 4 GPUs"),
        (ServeSettings(gpus_per_worker=3), "--gpus-per-worker asks for 3 GPUs"),
        (ServeSettings(tensor_split=(1, 1, 1)), "--tensor-split asks for 3 GPUs"),
    ],
)
def test_workers_that_would_wait_for_ever_for_a_gpu_are_refused(with_gpus, settings, words):
    with_gpus(2)
    with pytest.raises(TreadleError, match=f"{words}, and CUDA sees 2"):
        allot_gpus(settings)


def test_a_machine_with_no_gpu_is_neither_probed_nor_warned_unless_a_flag_wants_one(monkeypatch, caplog):
    monkeypatch.setattr(gpus, "has_nvidia_hardware", lambda: False)
    monkeypatch.setattr(gpu_allotment, "count_gpus_in_child", pytest.fail)
    assert (allot_gpus(ServeSettings()), caplog.text) == (GpuAllotment(1), "")
    assert allot_gpus(ServeSettings(gpu_layers=99)) == GpuAllotment(1)
    assert "no NVIDIA GPU for -ngl" in caplog.text


def test_a_card_that_cuda_cannot_reach_is_refused_by_cuda_and_loudly_left_by_auto(monkeypatch, caplog):
    monkeypatch.setattr(gpu_allotment, "expects_gpus", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for a machine that has a working one
    with pytest.raises(TreadleError, match=r"--device cuda: .*(install|nvidia-smi)"):
        allot_gpus(ServeSettings(device="cuda"))
    assert allot_gpus(ServeSettings()) == GpuAllotment(1)
    assert "WARNING: serving on the CPU" in caplog.text
