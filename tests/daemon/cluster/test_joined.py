"""The parts of joining a cluster that need no Ray."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from treadle.daemon.cluster.joined.resources import WorkerRequirements
from treadle.daemon.cluster.nodes import version
from treadle.daemon.cluster.nodes.addresses import parse_head_address
from treadle.daemon.cluster.nodes.cluster_token import find_token
from treadle.daemon.cluster.nodes.head import ClusterNode, check_versions
from treadle.daemon.cluster.nodes.records import NodeRecord, process_start_id
from treadle.daemon.cluster.nodes.state_files import state_folder
from treadle.workers.protocol.errors import TreadleError

SHAPES = {"head": (0, 0), "small": (4, 0), "three": (8, 3), "large": (32, 0), "one": (8, 1)}
NODES = [ClusterNode(name, name, 0, name == "head", cpus, gpus) for name, (cpus, gpus) in SHAPES.items()]


@pytest.mark.parametrize(
    ("requirements", "expected"),
    [
        (WorkerRequirements(1), "three three three one small large"),
        (WorkerRequirements(2), "three small large one"),
        (WorkerRequirements(0), "small three large one"),
        (WorkerRequirements(1, needs_gpu=True), "three three three one"),
        (WorkerRequirements(4, needs_gpu=True), ""),
    ],
)
def test_workers_follow_the_nodes_with_gpus_first(requirements, expected):
    allocatable = requirements.allocatable(NODES)
    assert [resources.node for resources in allocatable] == expected.split()
    assert len(set(allocatable)) == len(allocatable)


def test_the_autoscaler_is_asked_for_what_is_used_and_more_like_the_best():
    assert WorkerRequirements(1).demand(NODES, 2) == [{"GPU": 1}] * 2
    assert WorkerRequirements(2).demand(NODES, 5) == [{"GPU": 2}, {"CPU": 4}, {"CPU": 32}, {"CPU": 8}, {"GPU": 2}]
    assert WorkerRequirements(1).demand(NODES[:2], 3) == [{"CPU": 4}] * 3
    assert WorkerRequirements(1).demand(NODES[:1], 1) == [{"CPU": 1}]
    assert WorkerRequirements(2, needs_gpu=True).demand(NODES[:2], 1) == [{"GPU": 2}]
    assert WorkerRequirements(1).demand(NODES, 0) == []


def test_another_ray_or_python_is_named_and_a_patch_release_of_python_passes():
    check_versions("2.61.0", "3.11.2", "2.61.0", "3.11.9")
    with pytest.raises(TreadleError, match=r"runs Ray 2\.60\.0 and this machine 2\.61\.0"):
        check_versions("2.60.0", "3.11.2", "2.61.0", "3.11.2")
    with pytest.raises(TreadleError, match=r"runs Python 3\.12\.2 and this machine 3\.11\.2"):
        check_versions("2.61.0", "3.12.2", "2.61.0", "3.11.2")


def test_a_python_without_treadle_can_say_so():
    script = f"import runpy; print(runpy.run_path({version.__file__!r})['installed_version']()[0])"
    assert subprocess.check_output([sys.executable, "-I", "-S", "-c", script], text=True) == "None\n"


@pytest.mark.parametrize("text", ["", "ray://head:10001", "head:0", "head:65536", "a..b", "head:port", "x" * 64])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(TreadleError, match="HOST:PORT"):
        parse_head_address(text)


def test_a_record_counts_only_while_its_own_process_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    state_folder().mkdir(parents=True)
    assert NodeRecord.load_if_running() is None
    (record := NodeRecord("head", "head:6379", "head", "", os.getpid(), process_start_id(os.getpid()))).save()
    assert NodeRecord.load_if_running() == record
    replace(record, pid=1).save()
    assert NodeRecord.load_if_running() is None
    for text, words in [(json.dumps({"version": 2}), "version 2"), ("{", "damaged"), ("[]", "damaged")]:
        (state_folder() / "node.json").write_text(text)
        with pytest.raises(TreadleError, match=words):
            NodeRecord.load_if_running()


def test_a_process_is_identified_as_release_cf067b3_recorded_it_and_a_zombie_is_not_alive():
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        start_ticks = Path(f"/proc/{child.pid}/stat").read_text().split()[21]
        assert process_start_id(child.pid) == f"{boot_id}/{start_ticks}"
        child.stdin.close()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert process_start_id(child.pid) is None
    assert [process_start_id(pid) for pid in (child.pid, 0, -1, 1 << 70)] == [None] * 4


def test_a_token_comes_from_the_flag_then_the_variable_then_the_store_and_is_never_shown(tmp_path, monkeypatch):
    given, stored = tmp_path / "given", tmp_path / "stored"
    given.write_text("\ufeffgiven\r\n")
    stored.write_text("stored")
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "variable")
    assert [find_token(file, stored).secret for file in (str(given), None)] == ["given", "variable"]
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert (find_token(None, tmp_path / "none", stored).secret, find_token(None)) == ("stored", None)
    given.write_text("two secrets")
    with pytest.raises(TreadleError, match="is not one word") as refusal:
        find_token(str(given))
    assert "secrets" not in str(refusal.value)
