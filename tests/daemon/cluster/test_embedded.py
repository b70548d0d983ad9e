"""The embedded Ray: workers that die, and daemons that end."""

import fcntl
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.daemon.calls import COMP, STORY, text_of, whole_text
from tests.support.poison import POISONS, poisonable_command
from tests.support.server import TREADLE, eventually, serving, starting

LONG = STORY | {"temperature": 1, "seed": 3, "max_tokens": 4000, "ignore_eos": True, "stop": "e\0\0\0"}
ENDLESS = LONG | {"max_tokens": -1}


def named(server, name):
    return [process for process in server.processes() if process.name() == name]


def with_own_tmpfs(folder, size):
    """The command for a daemon that has a mount namespace of its own, with a small file system at this folder."""
    script = f'mount -t tmpfs -o size={size} none "{folder}" && exec "$@"'
    return "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *TREADLE


def assert_nothing_is_left(server):
    assert (server.processes(), list(server.temp.iterdir())) == ([], [])
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def server(tiny_file):
    with serving("-m", tiny_file, "-t", 1) as server:
        yield server


@pytest.fixture(scope="module")
def poisonable(tiny_file, tmp_path_factory):
    with serving("-m", tiny_file, "-t", 1, command=poisonable_command(tmp_path_factory.mktemp("poison"))) as server:
        yield server


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.tier2)], ids=["killed", "frozen"]
)
def test_a_stream_outlives_its_only_worker_and_gives_the_undisturbed_text(server, signal_number):
    expected, (worker,) = whole_text(server, COMP, LONG), server.workers()
    victim = psutil.Process(worker["pid"])
    assert victim in server.processes()
    with server.stream(COMP, LONG) as stream:
        first = next(stream)
        victim.send_signal(signal_number)
        eventually(lambda: server.health() == 503)
        assert "".join(map(text_of, [first, *stream])) == expected
    (replacement,) = server.workers()
    assert (server.health(), replacement["restarts"]) == (200, worker["restarts"] + 1)
    assert 0 < replacement["generated_tokens"] < LONG["max_tokens"]
    eventually(lambda: victim not in server.processes())


@pytest.mark.parametrize("poison", ["crash", "error", "hang"])
@pytest.mark.tier2
def test_a_request_that_kills_two_workers_fails_by_itself(poisonable, poison):
    server, restarts = poisonable, poisonable.workers()[0]["restarts"]
    expected = whole_text(server, COMP, LONG)
    with server.stream(COMP, LONG) as stream:
        first = [next(stream) for _ in range(4)]
        answer = server.post(COMP, {"prompt": [5, POISONS[poison]]})
        assert "".join(map(text_of, [*first, *stream])) == expected
    assert answer.status == 500
    assert "2 workers died" in answer.json["error"]["message"]
    assert ("a step has hung" in answer.json["error"]["message"]) == (poison == "hang")
    eventually(lambda: server.health() == 200)
    assert server.workers()[0]["restarts"] == restarts + 2


@pytest.mark.tier2
def test_a_worker_that_a_frame_fails_to_reach_is_replaced(poisonable):
    answer = poisonable.post(COMP, {"prompt": [5, POISONS["unsendable"]]})
    assert answer.status == 500
    assert "a frame could not be sent to it: MemoryError: no room for the frame" in answer.json["error"]["message"]
    assert poisonable.post(COMP, STORY).status == 200


def assert_large_frames_arrive_both_ways(server):
    stops = [f"{index:1024}" for index in range(256)]
    reply = server.ask(COMP, LONG | {"stop": stops, "logprobs": 128, "max_tokens": 500})
    assert len(reply["choices"][0]["logprobs"]["top_logprobs"]) == 500


def test_large_frames_arrive_both_ways(server):
    assert_large_frames_arrive_both_ways(server)


def test_two_workers_share_the_requests_and_one_takes_over_from_the_other(tiny_file):
    with serving("-m", tiny_file, "--workers", 2, "-t", 1) as server:
        expected = whole_text(server, COMP, LONG)
        with server.stream(COMP, LONG) as one, server.stream(COMP, LONG) as other:
            firsts = next(one), next(other)
            workers = server.workers()
            assert [worker["busy_slots"] for worker in workers] == [1, 1]
            os.kill(workers[0]["pid"], signal.SIGKILL)
            for first, rest in zip(firsts, (one, other), strict=True):
                assert "".join(map(text_of, [first, *rest])) == expected
        assert server.workers()[1]["pid"] == workers[1]["pid"]


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing(tiny_file):
    with serving("-m", tiny_file, "-t", 1) as server, server.stream(COMP, ENDLESS) as stream:
        assert [path.stat().st_mode & 0o777 for path in server.temp.iterdir()] == [0o700]
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        *_, last = stream
        assert "shutting down" in last["error"]["message"]
        assert server.process.wait(30) == 0
        assert_nothing_is_left(server)


@pytest.mark.tier2
@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGINT, lambda server: server.health() == 503),
        (signal.SIGTERM, lambda server: named(server, "gcs_server")),
        (signal.SIGTERM, lambda server: named(server, "raylet")),
    ],
    ids=["listening", "head started", "node started"],
)
def test_signals_during_the_start_leave_nothing(tiny_file, number, moment):
    with starting("-m", tiny_file) as server:
        eventually(lambda: moment(server))
        server.process.send_signal(number)
        time.sleep(0.05)
        assert server.stop(number) == 0  # an impatient second one
        assert_nothing_is_left(server)


@pytest.mark.tier2
def test_a_killed_daemon_leaves_nothing_either(tiny_file):
    with serving("-m", tiny_file) as server:
        server.stop(signal.SIGKILL)
        eventually(lambda: not server.processes() and "treadle: the daemon was killed" in server.log, seconds=30)
        assert_nothing_is_left(server)


@pytest.mark.tier2
def test_losing_rays_head_ends_the_requests_and_the_daemon(tiny_file):
    with serving("-m", tiny_file, "-t", 1) as server, ThreadPoolExecutor(1) as client:
        answer = client.submit(server.post, COMP, ENDLESS)
        eventually(server.busy_slots)
        named(server, "gcs_server")[0].kill()
        assert answer.result(15).status == 503
        assert server.process.wait(30) == 1
        assert "gcs_server" in server.log.splitlines()[-1]
        assert_nothing_is_left(server)


def test_a_burst_of_300_does_not_get_the_worker_taken_for_dead(server):
    (before,) = server.workers()
    with ThreadPoolExecutor(300) as clients:
        statuses = set(clients.map(lambda _: server.post(COMP, STORY | {"max_tokens": 4}).status, range(300)))
    (after,) = server.workers()
    assert (statuses, after["pid"], after["state"], server.busy_slots()) == ({200}, before["pid"], "ready", 0)


@pytest.mark.tier2
def test_a_containers_64_mib_of_shared_memory_are_enough(tiny_file, server):
    with serving("-m", tiny_file, "-t", 1, command=with_own_tmpfs("/dev/shm", "64m")) as contained:
        assert whole_text(contained, COMP, STORY) == whole_text(server, COMP, STORY)


@pytest.mark.tier2
def test_losing_rays_head_before_any_request_ends_the_daemon_too(tiny_file):
    with serving("-m", tiny_file, "-t", 1) as server:
        named(server, "gcs_server")[0].kill()
        with suppress(ConnectionError):  # it has gone already
            assert server.post(COMP, STORY).status in (200, 503)
        assert server.process.wait(30) == 1
        assert_nothing_is_left(server)


@pytest.mark.tier2
def test_large_frames_still_arrive_once_shared_memory_is_full(tiny_file):
    with serving("-m", tiny_file, "-t", 1, command=with_own_tmpfs("/dev/shm", "96m")) as server:
        own_shm = Path(f"/proc/{server.process.pid}/root/dev/shm")
        assert own_shm.stat().st_dev != Path("/dev/shm").stat().st_dev
        (own_shm / "filler").write_bytes(bytes(shutil.disk_usage(own_shm).free))
        assert_large_frames_arrive_both_ways(server)
        assert server.workers()[0]["restarts"] == 0


@pytest.mark.tier2
def test_without_rays_folder_the_daemon_serves_until_it_needs_a_worker_and_then_says_why_it_exits(tiny_file):
    with serving("-m", tiny_file, "-t", 1) as server:
        (folder,) = server.temp.iterdir()
        descriptor = os.open(folder, os.O_RDONLY)
        with pytest.raises(BlockingIOError):  # as systemd-tmpfiles tries, before it cleans a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(descriptor)
        shutil.rmtree(folder)
        eventually(lambda: "has been removed" in server.log)
        assert server.post(COMP, STORY).status == 200
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        assert server.process.wait(30) == 1
        assert "has been removed, and Ray can start no worker" in server.log.splitlines()[-1]
        assert_nothing_is_left(server)


@pytest.mark.tier2
def test_a_start_that_fails_for_a_full_temporary_folder_names_it(tiny_file):
    with starting("-m", tiny_file, "-t", 1, command=with_own_tmpfs("$TMPDIR", "16k")) as server:
        assert server.process.wait(150) == 1
        assert f"{server.temp} is full" in server.log.splitlines()[-1]


@pytest.mark.tier2
def test_a_low_ulimit_is_named_even_if_native_code_aborts_for_it(tiny_file):
    with starting("-m", tiny_file, command=("sh", "-c", 'ulimit -v 512000 && exec "$@"', "sh", *TREADLE)) as server:
        assert server.process.wait(150) != 0
        assert "`ulimit -v` allows each process only 500 MiB" in server.log
