"""A node's supervisor and its records when the machine is in trouble. Nothing here starts Ray."""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from unittest.mock import Mock

import pytest

from treadle.daemon.cli.commands import cluster
from treadle.daemon.cluster.nodes import node_supervisor
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken
from treadle.daemon.cluster.nodes.records import NodeRecord, process_start_id
from treadle.daemon.cluster.nodes.state_files import state_folder
from treadle.workers.protocol.errors import TreadleError

OURS = NodeRecord("head", "head:6379", "head", "", os.getpid(), process_start_id(os.getpid()))


@pytest.fixture(autouse=True)
def _state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    state_folder().mkdir(parents=True)


def test_a_log_on_a_full_disk_does_not_end_the_supervisor():
    script = "from treadle.daemon.cluster.nodes import node_supervisor; node_supervisor._log('the node fell out')"
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert subprocess.run([sys.executable, "-c", script], stderr=full).returncode == 0


def test_a_node_whose_process_cannot_be_started_is_tried_again(monkeypatch, capfd, tmp_path):
    runs = Mock(side_effect=["it died", OSError(errno.ENOMEM, "no memory"), node_supervisor._StopSignalled()])
    monkeypatch.setattr(node_supervisor, "_run_node", runs)
    monkeypatch.setattr(node_supervisor, "RETRY_SECONDS", 0)
    with pytest.raises(node_supervisor._StopSignalled):
        node_supervisor._restart_forever(Mock(temp_folder=str(tmp_path)), None, Mock(), None)
    assert "could not be started (no memory)" in capfd.readouterr().err


@pytest.mark.parametrize("damage", [{"pid": 0, "birth": None}, {"pid": "self"}, {"address": 6379}])
def test_a_record_with_a_field_of_the_wrong_kind_names_no_process(damage):
    (state_folder() / "node.json").write_text(json.dumps({"version": 1} | asdict(OURS) | damage))
    with pytest.raises(TreadleError, match="is damaged"):
        NodeRecord.load_if_running()


def test_a_file_that_cannot_be_stored_is_named_and_the_old_one_stays(monkeypatch):
    ClusterToken("old", "").save()
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "no space")))
    with pytest.raises(TreadleError, match="cluster/token: no space"):
        ClusterToken("new", "").save()
    assert [path.read_text() for path in state_folder().iterdir()] == ["old\n"]


def test_another_machines_node_in_a_shared_home_is_not_called_ours():
    with (state_folder() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(TreadleError, match="its own XDG_STATE_HOME"), node_supervisor._supervisor_lock():
            pass
        OURS.save()
        with pytest.raises(TreadleError, match="already runs a node"), node_supervisor._supervisor_lock():
            pass


HOLD_THE_LOCK = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"


@contextmanager
def holding_the_lock(*words):
    command = [sys.executable, "-c", HOLD_THE_LOCK, state_folder() / "lock", *words]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as holder:
        holder.stdout.readline()
        yield holder


@pytest.mark.parametrize("text", ['{"version": 1, "ro', None], ids=["damaged", "missing"])
def test_stop_finds_the_node_by_its_lock_without_a_record(text, capsys):
    if text:
        (state_folder() / "node.json").write_text(text)
    with holding_the_lock("cluster", "start") as supervisor:
        cluster.stop()
        assert supervisor.poll() == -signal.SIGTERM
    assert f"process {supervisor.pid}" in capsys.readouterr().out
    assert NodeRecord.load_if_running() is None


def test_stop_leaves_what_it_cannot_prove_to_be_a_node_and_says_so(capsys):
    (state_folder() / "node.json").write_text("")
    with holding_the_lock("backup") as stranger:
        with pytest.raises(TreadleError, match="both are left"):
            cluster.stop()
        assert stranger.poll() is None
    cluster.stop()
    assert "has been removed. This machine runs no node" in capsys.readouterr().out
    assert NodeRecord.load_if_running() is None
