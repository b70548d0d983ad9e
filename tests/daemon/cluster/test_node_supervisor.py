"""A node's supervisor and its records when the machine is in trouble. Nothing here starts Ray."""

import errno
import fcntl
import json
import os
import subprocess
import sys
from dataclasses import asdict
from unittest.mock import Mock

import pytest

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


def test_a_node_whose_process_cannot_be_started_is_tried_again(monkeypatch, capfd):
    runs = Mock(side_effect=["it died", OSError(errno.ENOMEM, "no memory"), node_supervisor._StopSignalled()])
    monkeypatch.setattr(node_supervisor, "_run_node", runs)
    monkeypatch.setattr(node_supervisor, "RETRY_SECONDS", 0)
    with pytest.raises(node_supervisor._StopSignalled):
        node_supervisor._restart_forever(None, None, Mock(), None)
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
