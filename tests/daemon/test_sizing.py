"""Defaults that come from the machine and the model."""

import os
from types import SimpleNamespace

import pytest

from treadle.daemon.machine import Machine, inspect_machine
from treadle.daemon.options import Options, size_workers
from treadle.workers.errors import TreadleError

GIB, MIB = 2**30, 2**20
SPEC = SimpleNamespace(context_tokens=8192, kv_bytes_per_token=32 << 10, weight_bytes=GIB)
ROOMY = Machine(cores=8, total_bytes=128 * GIB, free_bytes=100 * GIB)


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))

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
    assert machine == Machine(cores=3, total_bytes=512 * MIB, free_bytes=412 * MIB)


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
    assert machine == Machine(cores=1, total_bytes=256 * MIB, free_bytes=200 * MIB)


def test_without_limits_the_affinity_and_the_available_memory_count(machine_with):
    machine = machine_with({"proc/self/cgroup": "1:cpu:/", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1})
    assert (machine.cores, machine.free_bytes) == (8, GIB)


@pytest.mark.parametrize(
    ("options", "machine", "slots_pool_request_threads"),
    [
        (Options(), ROOMY, (16, 16 * 8192, 8192, 8)),
        (Options(workers=3), ROOMY, (16, 16 * 8192, 8192, 2)),
        (Options(workers=9, slots=2, request_tokens=100), ROOMY, (2, 208, 100, 1)),
        (Options(pool_tokens=1000, threads=3), ROOMY, (16, 1008, 1000, 3)),
        (Options(), Machine(2, 8 * GIB, 5 * GIB), (16, 32768, 8192, 2)),  # a quarter of 4 GiB
        (Options(), Machine(2, 8 * GIB, GIB), (16, 1024, 1024, 2)),
        (Options(request_tokens=4096), Machine(2, 8 * GIB, GIB), (16, 4096, 4096, 2)),
    ],
)
def test_sizes_follow_the_flags_then_the_model_and_the_machine(options, machine, slots_pool_request_threads):
    config = size_workers(options, "model.gguf", SPEC, machine)
    assert (config.slots, config.pool_tokens, config.request_tokens, config.threads) == slots_pool_request_threads


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (Options(request_tokens=9000), "model's context of 8192"),
        (Options(request_tokens=2048, pool_tokens=1024), "--ctx-size 1024"),
        (Options(pool_tokens=2**23), "256.0 GiB"),
    ],
)
def test_sizes_that_cannot_work_are_refused(options, words):
    with pytest.raises(TreadleError, match=words):
        size_workers(options, "model.gguf", SPEC, ROOMY)
