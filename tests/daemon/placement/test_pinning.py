"""Real workers run where `treadle plan` says. Two of this machine's CPUs play the parts of a made-up one."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.daemon.calls import COMP, STORY, text_of
from tests.support.machines import TEMP, ip, run_sealed
from tests.support.server import eventually, serving
from tests.support.topologies import numa_files, treadle_on

CPUS = sorted(os.sched_getaffinity(0))[:2] if sys.platform == "linux" else []
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="it needs Linux and two CPUs")


def on_two_nodes(folder):
    files = numa_files((CPUS[0], 8), (CPUS[1], 8))
    return "taskset", "-c", f"{CPUS[0]},{CPUS[1]}", *treadle_on(folder, files)


def planned_cpus(command, *flags):
    report = json.loads(subprocess.check_output([*command, "plan", "--json", *map(str, flags)]))
    return [worker["cpus"] for worker in report["workers"]]


def pinned_threads(pid):
    """The CPU of each of a process's threads that may run on only one."""
    masks = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(ProcessLookupError):
            masks.append(os.sched_getaffinity(int(task.name)))
    return [min(mask) for mask in masks if len(mask) == 1]


def ready_pids(server):
    return [worker["pid"] for worker in server.workers() if worker["state"] == "ready"]


def check_each_node_has_a_worker_and_keeps_it(server):
    def cpus_of_workers():
        return [sorted(set(pinned_threads(pid))) for pid in ready_pids(server)]

    eventually(lambda: len(ready_pids(server)) == 2)
    assert cpus_of_workers() == [[CPUS[0]], [CPUS[1]]]
    lost_pid = ready_pids(server)[1]
    os.kill(lost_pid, signal.SIGKILL)
    eventually(lambda: len(set(ready_pids(server)) - {lost_pid}) == 2)
    assert cpus_of_workers() == [[CPUS[0]], [CPUS[1]]]
    assert text_of(server.ask(COMP, STORY))


@pytest.mark.tier2
def test_each_node_gets_a_pinned_worker_and_a_replacement_the_same_cpus(tiny_file, tmp_path):
    command = on_two_nodes(tmp_path)
    assert planned_cpus(command, "-m", tiny_file) == [[CPUS[0]], [CPUS[1]]]
    with serving("-m", tiny_file, command=command) as server:
        check_each_node_has_a_worker_and_keeps_it(server)


def test_every_thread_of_the_kernels_is_pinned_and_no_thread_of_the_daemon(tiny_file, tmp_path):
    command, flags = on_two_nodes(tmp_path), ("-m", tiny_file, "--numa", "isolate", "-t", 3)
    assert planned_cpus(command, *flags) == [[CPUS[0]]]
    with serving(*flags, "--in-process", command=command) as server:
        assert pinned_threads(server.process.pid) == [CPUS[0]] * 3


def test_a_lone_workers_threads_interleave_their_memory(tiny_file, tmp_path):
    with serving("-m", tiny_file, "--in-process", "--numa", "distribute", command=on_two_nodes(tmp_path)) as server:
        if "could not be interleaved" in server.log:
            pytest.skip("this system allows no memory policy")
        tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
        policies = [(task / "numa_maps").read_text().split()[1] for task in tasks]
        assert sum(policy.startswith("interleave") for policy in policies) == 2


@pytest.mark.tier2
def test_doctor_shows_the_nodes_and_their_workers(tmp_path):
    shown = subprocess.run([*on_two_nodes(tmp_path), "doctor"], capture_output=True, text=True).stdout
    assert f"node 1: CPUs {CPUS[1]}, 8,192 MiB of 8,192 MiB free" in shown
    assert f"Worker 1: 1 thread on CPUs {CPUS[1]}, memory on node 1." in shown


@pytest.mark.tier2
@pytest.mark.timeout(300)
def test_a_joined_machine_gets_a_pinned_worker_for_each_node(tiny_file, tmp_path):
    run_sealed("tests.daemon.placement.test_pinning", tiny_file, tmp_path)


def serve_on_a_cluster(model, folder):
    """In namespaces of its own, where there is only loopback, and whose processes all end with this one."""
    ip("link set lo up")
    subprocess.check_call(["mount", "-t", "tmpfs", "none", TEMP])
    os.environ.update(XDG_STATE_HOME=str(folder / "state"), TREADLE_CACHE=str(folder / "cache"), TMPDIR=str(TEMP))
    command = on_two_nodes(folder)
    subprocess.check_call([*command, "cluster", "start", "--node-ip", "127.0.0.1"])
    with serving("-m", model, "--ray-address", "auto", command=command) as server:
        check_each_node_has_a_worker_and_keeps_it(server)


if __name__ == "__main__":
    serve_on_a_cluster(*map(Path, sys.argv[1:]))
