"""Stopping the daemon, and replacing its workers, without failing a request."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.daemon.calls import COMP, streamed_text, text_of, whole_text
from tests.support.server import TREADLE, eventually, serving, starting

LONG = {"prompt": "Once", "ignore_eos": True, "max_tokens": 1500, "seed": 1}
ENDLESS = LONG | {"max_tokens": 30_000}


def counters(server):
    lines = server.get("/metrics").raw.decode().splitlines()
    return {line.split()[0]: float(line.split()[1]) for line in lines if "_total " in line and line[0] != "#"}


@pytest.mark.tier2
def test_rays_workers_are_replaced_under_load_and_then_outlive_a_sigterm_to_every_process(tiny_file):
    with serving("-m", tiny_file, "--workers", 2, "-t", 1) as server, ThreadPoolExecutor(3) as clients:
        expected, done = whole_text(server, COMP, LONG), threading.Event()

        def load(ask):
            texts = []
            while not done.is_set():
                texts.append(ask(server, COMP, LONG))
            return set(texts)

        loads = [clients.submit(load, ask) for ask in (streamed_text, streamed_text, whole_text)]
        try:
            pids, seen = {worker["pid"] for worker in server.workers()}, [counters(server)]
            with server.sending("POST", "/workers/replace", {"drain_timeout": 0}):
                eventually(lambda: "worker 0 is to be replaced" in server.log)
            while "every worker has been replaced" not in server.log:  # though its caller has left
                assert server.health() == 200
                seen.append(counters(server))
                done.wait(0.2)
        finally:
            done.set()
        assert [load.result() for load in loads] == [{expected}] * 3
        assert [(worker["state"], worker["pid"] in pids) for worker in server.workers()] == [("ready", False)] * 2
        eventually(lambda: pids.isdisjoint(process.pid for process in server.processes()), 30)
        seen.append(counters(server))
        assert all(values == sorted(values) for values in ([sample[name] for sample in seen] for name in seen[0]))
        assert seen[-1]["treadle_worker_restarts_total"] == 2

        with server.stream(COMP, LONG) as stream:
            first = next(stream)
            for process in server.processes():  # as systemd does to a cgroup
                process.terminate()
            assert "".join(map(text_of, [first, *stream])) == expected
        assert server.process.wait(30) == 0
        assert "is lost" not in server.log
        assert not server.processes()


def test_a_drain_refuses_new_calls_finishes_queued_ones_and_ends_with_them(tiny_file):
    with serving("-m", tiny_file, "--in-process", "-np", 1, "-t", 1, "--drain-timeout", 600) as server:
        with server.stream(COMP, ENDLESS | {"genkey": "k"}) as running, server.stream(COMP, LONG) as queued:
            server.process.terminate()
            eventually(lambda: server.health() == 503)
            assert [server.get(path).status for path in ("/readyz", "/livez", "/metrics")] == [503, 200, 200]
            refused = server.post(COMP, LONG)
            assert (refused.status, refused.headers["Retry-After"], refused.headers["Connection"]) == (
                503,
                "1",
                "close",
            )
            server.ask("/api/extra/abort", {"genkey": "k"})
            assert [list(stream)[-1]["choices"][0]["finish_reason"] for stream in (running, queued)] == [
                "stop",
                "length",
            ]
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(("seconds", "signals"), [(0.2, 1), (600, 2)], ids=["the deadline", "a second signal"])
def test_what_outlasts_a_drain_ends_with_an_error(tiny_file, seconds, signals):
    with serving("-m", tiny_file, "--in-process", "-t", 1, "--drain-timeout", seconds) as server:
        with server.stream(COMP, ENDLESS) as stream:
            server.process.terminate()
            if signals == 2:
                eventually(lambda: "draining" in server.log)
                server.process.terminate()
            assert "shutting down" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(30) == 0
        assert "status=503" in server.log


@pytest.fixture(scope="module")
def pair(tiny_file, tmp_path_factory):
    (model := tmp_path_factory.mktemp("pair") / "m.gguf").symlink_to(tiny_file)
    with serving("-m", model, "--in-process", "--workers", 2, "-t", 1, "--log-prompts") as server:
        server.model = model
        yield server


def test_a_call_for_as_many_answers_as_there_are_slots_is_served_while_a_worker_is_away(pair):
    body = {"prompt": "Once", "max_tokens": 2, "n": pair.get("/props").json["total_slots"]}
    pair.ask("/workers/1/drain", {})
    answer = pair.post(COMP, body)
    pair.ask("/workers/1/resume", {})
    assert answer.status == 200, answer.raw
    assert len(answer.json["choices"]) == body["n"]


def test_a_worker_is_drained_resumed_and_replaced(pair):
    assert pair.ask("/workers/0/drain", None)["state"] == "drained"
    assert whole_text(pair, COMP, LONG | {"max_tokens": 20})
    before = pair.workers()
    assert [worker["state"] for worker in pair.ask("/workers/replace", None)] == ["drained", "ready"]
    assert pair.ask("/workers/0/resume", None)["state"] == "ready"
    assert pair.ask("/workers/1/replace", None)["restarts"] == before[1]["restarts"] + 2
    assert [pair.post(f"/workers/{id}/drain", None).status for id in (2, "x")] == [404, 404]
    assert pair.post("/workers/0/drain", {"drain_timeout": -1}).status == 400


def test_replacing_stops_at_a_worker_that_does_not_come_back(pair, tiny_file):
    restarts = pair.workers()[1]["restarts"]
    pair.model.unlink()
    for _ in range(2):  # the second call must not take the sound one either
        answer = pair.post("/workers/replace", None)
        assert answer.status == 500
        assert "worker 0 is not ready" in answer.json["error"]["message"]
        assert (pair.workers()[1]["state"], pair.workers()[1]["restarts"]) == ("ready", restarts)
    pair.model.symlink_to(tiny_file)
    eventually(lambda: pair.post("/workers/0/resume", None).status == 200)


@pytest.mark.parametrize("header", [{"Origin": "http://localhost:3000"}, {"X-Forwarded-For": "192.0.2.1"}])
def test_without_keys_no_page_or_proxy_may_control_workers(pair, header):
    assert pair.post("/workers/0/drain", None, header).status == 403
    assert pair.workers()[0]["state"] == "ready"


def test_a_users_text_cannot_forge_a_plain_line(pair):
    pair.get("/x%0AFORGED%1B[2J")
    pair.ask(COMP, {"prompt": "mine\r\nFORGED\u2028FORGED\x85FORGED", "max_tokens": 1, "\nFORGED": 1})
    eventually(lambda: 'text="mine\\r\\nFORGED' in pair.log)
    assert "\x1b" not in pair.log
    assert not any(line.startswith("FORGED") for line in pair.log.splitlines())


def test_a_stderr_that_nobody_reads_loses_lines_and_nothing_else(tiny_file, tmp_path):
    os.mkfifo(pipe := tmp_path / "stderr")
    imports = "from treadle.daemon import cli; from treadle.daemon.system import logs"
    script = f"{imports}; logs.MAX_BACKLOG_BYTES = 4096; cli.main()"
    command = "sh", "-c", f'exec "$@" 2<>{pipe}', "sh", sys.executable, "-c", script
    with starting("-m", tiny_file, "--in-process", command=command) as server:
        eventually(lambda: server.health() == 200)
        while not counters(server)["treadle_log_dropped_lines_total"]:
            for _ in range(100):
                server.request("GET", "/" + "x" * 100, headers={"X-Request-Id": "x" * 128})
        assert whole_text(server, COMP, LONG | {"max_tokens": 20})
        assert server.stop(signal.SIGTERM) == 0


def test_a_supervisors_low_limit_on_open_files_is_raised(tiny_file):
    command = "sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh", *TREADLE
    with starting("-m", tiny_file, "--in-process", command=command) as server:
        eventually(server.health)
        with ExitStack() as stack:
            held = [stack.enter_context(server.sending("GET", "/livez")) for _ in range(300)]
            assert {connection.getresponse().status for connection in held} == {200}
