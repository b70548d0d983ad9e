"""A real cluster's whole life, in network namespaces. It is one story, because nodes are slow to start."""

import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import treadle
from tests.daemon.calls import COMP, STORY, streamed_text, whole_text
from tests.daemon.cluster.test_isolation import ADDRESS, is_loopback
from tests.support.cards import Cards
from tests.support.machines import TEMP, Machine, run_sealed
from tests.support.models import write_tiny_model
from tests.support.server import eventually, starting
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken
from treadle.daemon.cluster.nodes.tls import enable_ray_tls

HEAD = "10.77.0.1:6379"
ACTOR = "ray::NodeActor"
RESERVE = "--gpu-reserve", "1MiB"
DOCUMENTED_PORTS = set(range(6379, 6500))
REQUESTS = [STORY | {"temperature": 1, "seed": seed, "max_tokens": 1500, "ignore_eos": True} for seed in range(2)]


@pytest.mark.tier2
@pytest.mark.timeout(600)
def test_a_cluster_grows_shrinks_and_breaks_under_streams_that_never_change(tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=connect,sendmmsg", "-e", "signal=none"]
    print(run_sealed("tests.daemon.cluster.test_cluster", tmp_path, wrapper=strace))
    calls = trace.read_text()
    addressed = {"".join(found) for found in ADDRESS.findall(calls)}
    assert {ip.removeprefix("::ffff:") for ip in addressed if not is_loopback(ip)} == {
        f"10.77.0.{number}" for number in (1, 2, 3, 4)
    }
    assert "htons(53)" not in calls


class Story:
    def __init__(self, folder):
        (folder / "models").mkdir()
        write_tiny_model(folder / "models/tiny.gguf", context=2048, tensors_per_part=12)
        self.parts = sorted((folder / "models").iterdir())
        self.folder, self.began = folder, time.monotonic()
        self.machines = [Machine(number, folder) for number in (1, 2, 3, 4)]
        self.head, self.near, self.far, self.odd = self.machines
        self.far.mount(folder / "models")
        self.serve = "-m", self.parts[0], "-np", 1, "-c", 2048, "-b", 16
        self.join = "cluster", "join", HEAD, "--token-file", self.head.token_file

    def tell(self):
        self.chapters(self.the_head_starts)
        with self.daemon(*RESERVE):
            self.chapters(
                self.mistakes_are_named,
                self.the_first_node_shares_the_daemons_file,
                self.a_node_joins_under_load_and_is_sent_the_model,
                self.only_the_documented_ports_listen_and_the_token_is_nowhere,
                self.a_node_leaves_under_load,
                self.a_link_is_cut_under_load,
                self.another_release_is_refused_until_it_is_mended_and_gpus_get_a_worker_each,
                self.the_node_that_was_cut_off_is_given_up,
                self.a_daemon_whose_gpus_are_taken_says_so_and_withdraws_its_demand,
                self.plugged_in_again_it_has_returned_by_itself,
                self.a_node_whose_folder_is_cleaned_away_returns_by_itself,
                self.a_killed_daemon_leaves_no_worker,
            )
        with self.daemon("--workers", "1:3", "--device", "cpu"):
            self.chapters(self.the_head_is_lost)
        self.chapters(self.stopping_leaves_nothing)

    def chapters(self, *actions):
        for action in actions:
            print(f"{time.monotonic() - self.began:3.0f} s", action.__name__, flush=True)
            action()

    @contextmanager
    def daemon(self, *flags):
        with starting(*self.serve, "--ray-address", "auto", *flags, command=self.head.command) as self.server:
            try:
                yield
                assert "Traceback" not in self.server.log
            finally:
                print(*(line for line in self.server.log.splitlines() if "status=200" not in line), sep="\n")

    def worker_on(self, machine):
        return next((worker for worker in self.server.workers() if worker["node"] == machine.ip), {})

    def is_busy(self, machine):
        return self.worker_on(machine).get("busy_slots")

    @contextmanager
    def load(self):
        is_over = threading.Event()

        def client(request, expected):
            while not is_over.is_set():
                assert streamed_text(self.server, COMP, request) == expected

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(client, request, text) for request, text in zip(REQUESTS, self.texts, strict=True)]
            try:
                yield
            finally:
                is_over.set()
            for finished in clients:
                finished.result()

    def the_head_starts(self):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind("\0systemd")  # The abstract namespace is the sealed network's own.
            systemd.settimeout(60)
            output = self.head.run("cluster", "start", "--no-workers", env=os.environ | {"NOTIFY_SOCKET": "@systemd"})
            assert systemd.recv(64) == b"READY=1"
        assert f"cat {self.head.token_file} | treadle cluster join {HEAD} --token-file -" in output
        assert self.head.token_file.stat().st_mode & 0o777 == 0o600
        self.token = self.head.token_file.read_text().strip()
        assert self.token not in output

    def mistakes_are_named(self):
        (wrong := self.folder / "wrong").write_text("x" * 64)
        serve = "serve", *self.serve, "--port", 0, "--ray-address"
        mistakes = [
            (self.head, ["cluster", "start"], "already runs a node"),
            (self.near, [*self.join[:-1], wrong], f"refused the token in {wrong}"),
            (self.near, [*serve, HEAD, "--ray-token-file", self.head.token_file], "this machine is not a node"),
            (self.head, [*serve, HEAD, "--ray-token-file", wrong], f"refused the token in {wrong}"),
            (self.far, ["cluster", "join", "10.77.0.1:7000", *self.join[-2:]], "7000 cannot be reached"),
        ]
        for process, words in [(machine.spawn(*line), words) for machine, line, words in mistakes]:
            lines = [line for line in process.communicate()[0].splitlines() if not line.startswith("Loading")]
            assert (process.returncode, len(lines), words in lines[0]) == (1, 1, True), lines
        assert not self.near.token_file.exists()
        eventually(lambda: "room for 0 of 1 workers" in self.server.log)

    def the_first_node_shares_the_daemons_file(self):
        with self.head.token_file.open() as token:
            self.near.run(*self.join[:-1], "-", stdin=token)
        self.server.wait_until_ready()
        assert [worker["node"] for worker in self.server.workers()] == [self.near.ip]
        assert not (self.near.home / "cache").exists()  # so nothing was hashed either
        self.texts = [whole_text(self.server, COMP, request) for request in REQUESTS]

    def a_node_joins_under_load_and_is_sent_the_model(self):
        with self.load(), self.far.traffic() as packets:
            self.node_supervisor = self.far.spawn(*self.join, "--foreground")
            eventually(lambda: self.is_busy(self.far))
        assert len(packets) > 50_000
        # In the clear, Ray's calls name the actor, and the model's parts name their tensors.
        assert not [text for text in (self.token, "NodeActor", "attn_q.weight") if text.encode() in packets]
        copies = sorted(self.far.home.glob("cache/models-v1/*/*.gguf*"))
        assert len(self.parts) > 1
        assert list(map(Path.read_bytes, copies)) == list(map(Path.read_bytes, self.parts))

    def only_the_documented_ports_listen_and_the_token_is_nowhere(self):
        status = self.near.status()
        assert (status["state"], status["role"], status["address"]) == ("up", "node", HEAD)
        assert [(node["ip"][-1], node["cpus"] > 0) for node in status["nodes"]] == [
            ("1", False),
            ("2", True),
            ("3", True),
        ]
        for machine in (self.head, self.near, self.far):
            assert {6380, 6381} < machine.ports() - {self.server.port} <= DOCUMENTED_PORTS, machine.ports()
            assert not any(self.token in " ".join(process.cmdline()) for process in machine.processes())
        logs = [path for path in TEMP.glob("treadle-*/session_latest/logs/*") if path.is_file()]
        assert logs
        assert {path.stat().st_mode & 0o777 for path in TEMP.glob("treadle-*")} == {0o700}
        assert not any(self.token.encode() in path.read_bytes() for path in logs)

    def a_node_leaves_under_load(self):
        with self.load():
            eventually(lambda: self.is_busy(self.far))
            self.far.run("cluster", "stop")
            eventually(lambda: not self.worker_on(self.far))
        assert (self.node_supervisor.wait(), self.far.processes(), self.far.status()["state"]) == (0, [], "stopped")
        assert "its process died" not in self.server.log  # which would be held against its requests
        self.far.run("cluster", "join", HEAD)  # it has kept the token, and the model
        eventually(lambda: self.worker_on(self.far).get("state") == "ready")
        assert self.server.log.count("sending the model") == 1

    def a_link_is_cut_under_load(self):
        with self.load():
            eventually(lambda: self.is_busy(self.near) and self.is_busy(self.far))
            self.near.plug(False)
            eventually(lambda: self.worker_on(self.near).get("state") != "ready")

    def another_release_is_refused_until_it_is_mended_and_gpus_get_a_worker_each(self):
        package = self.odd.home / "treadle"
        shutil.copytree(Path(treadle.__file__).parent, package)
        source = (package / "__init__.py").read_text()
        (package / "__init__.py").write_text(source.replace(treadle.__version__, "0.0.1"))
        self.odd.treadle = Cards([64 << 20] * 2).command(self.odd.home)
        self.odd.mount(self.parts[0].parent)
        self.odd.run(*self.join)
        error = eventually(lambda: self.worker_on(self.odd).get("error"))
        assert re.search(rf"10.77.0.4 has Treadle 0.0.1 .* the daemon {treadle.__version__} ", error), error
        (package / "__init__.py").write_text(source)

        def cards():
            return sorted(run["name"] for worker in self.server.workers() for run in worker["placement"])

        eventually(lambda: cards()[:2] == ["Card 0", "Card 1"])
        assert self.server.log.count(f"to {self.odd.ip}") == 1

    def a_daemon_whose_gpus_are_taken_says_so_and_withdraws_its_demand(self):
        flags = "--ray-address", HEAD, "--device", "cuda", *RESERVE, "--workers", "3:4", "--port", 0
        daemon = self.head.spawn("serve", *self.serve, *flags)
        assert eventually(lambda: self.demand() or daemon.poll()) == [{"GPU": 1}] * 3
        output = daemon.communicate()[0]
        assert "room for 2 of 3 workers" in output
        assert "GPUs on 10.77.0.4, which Ray has given to others" in output.splitlines()[-1], output
        assert (daemon.returncode, self.demand()) == (1, [])

    def the_node_that_was_cut_off_is_given_up(self):
        eventually(lambda: not self.worker_on(self.near) and not self.near.processes(ACTOR))
        self.near.plug(True)

    def plugged_in_again_it_has_returned_by_itself(self):
        eventually(lambda: self.worker_on(self.near).get("state") == "ready")

    def a_node_whose_folder_is_cleaned_away_returns_by_itself(self):
        folder = Path(json.loads(self.near.token_file.with_name("node.json").read_text())["ray_folder"])
        old_pid = self.worker_on(self.near)["pid"]
        shutil.rmtree(folder)
        eventually(lambda: (worker := self.worker_on(self.near)).get("state") == "ready" and worker["pid"] != old_pid)
        assert folder.stat().st_mode & 0o777 == 0o700

    def a_killed_daemon_leaves_no_worker(self):
        assert len(self.actors()) == 4
        self.server.stop(signal.SIGKILL)
        eventually(lambda: not self.actors(), 20)

    def the_head_is_lost(self):
        self.server.wait_until_ready()
        assert len(self.actors()) == 1
        self.head.processes("gcs_server")[0].kill()
        assert self.server.post(COMP, STORY).status in (200, 503)
        assert self.server.process.wait(30) == 1
        assert "has not answered" in self.server.log.splitlines()[-1]
        eventually(lambda: not self.actors(), 40)

    def stopping_leaves_nothing(self):
        self.near.token_file.with_name("node.json").write_text('{"version": 1, "ro')
        for stop in [machine.spawn("cluster", "stop") for machine in self.machines]:
            assert stop.wait() == 0
        assert ([process for machine in self.machines for process in machine.processes()], list(TEMP.iterdir())) == (
            [],
            [],
        )

    def actors(self):
        return [process for machine in self.machines for process in machine.processes(ACTOR)]

    def demand(self):
        """What an autoscaler would read."""
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=self.token)
        enable_ray_tls(ClusterToken(self.token, "the head's token"))
        from ray._raylet import GcsClient

        return json.loads(GcsClient(address=HEAD).internal_kv_get(b"autoscaler_resource_request", None) or "[]")


if __name__ == "__main__":
    Story(Path(sys.argv[1])).tell()
