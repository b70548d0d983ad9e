"""What the daemon tells whatever supervises it: that it is ready, and why it ends."""

import json
import signal
import socket
import subprocess
import sys

from tests.support.server import starting
from treadle.daemon.cluster import reaper


def test_systemd_is_told_once_requests_are_served_and_a_hangup_is_logged(tiny_file, tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "n"))
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "n"))
        command = "env", "--default-signal=HUP", sys.executable, "-m", "treadle.daemon.cli"  # even under nohup
        with starting("-m", tiny_file, "--in-process", command=command) as server:
            assert systemd.recv(64) == b"READY=1"
            assert server.health() == 200
            assert server.stop(signal.SIGHUP) == 0
            assert "received SIGHUP: stopping at once" in server.log


def test_an_end_in_rays_native_code_is_logged_with_rays_reason_before_its_logs_are_removed(tmp_path):
    logs = tmp_path / "ray/session_latest/logs"
    logs.mkdir(parents=True)
    (logs / "python-core-driver-01ff_41.log").write_text(
        "[2026-01-31 12:00:00,000 I 41 41] core_worker.cc:5: started\n"
        "[2026-01-31 12:00:01,000 C 41 52] client.cc:7: Check failed: status.ok()\n*** StackTrace Information ***\n"
    )
    command = [sys.executable, "-I", "-S", reaper.__file__, tmp_path / "ray", "json"]
    record = json.loads(subprocess.run(command, input="", capture_output=True, text=True).stderr)
    assert record["level"] == "error"
    assert record["message"] == "Ray ended the daemon: client.cc:7: Check failed: status.ok()"
    assert not logs.exists()
