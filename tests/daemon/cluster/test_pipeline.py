"""Workers of several stages, as threads and on the embedded Ray, and their plans."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.cards import Cards
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE, eventually, serving

BODY = {"prompt": list(range(3, 80)), "n_predict": 30, "seed": 1, "ignore_eos": True, "n_probs": 3}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("m") / "tiny.gguf", layers=6, context=4096)


def answer(server, **fields):
    return server.ask("/completion", BODY | fields)["completion_probabilities"]


def pids(server):
    [worker] = server.workers()
    return [stage["pid"] for stage in worker["stages"]]


def plan(tiny, *flags):
    done = subprocess.run([*TREADLE, "plan", "--json", "-m", tiny, *flags], capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else " ".join(done.stderr.split())


def test_pages_that_stages_have_saved_serve_another_split(tiny, tmp_path):
    flags = "-m", tiny, "--in-process", "--kv-cache-dir", tmp_path / "kv", "--pipeline-parallel-size"
    with serving(*flags, 3, "-ts", "1,3,2") as server:
        before = answer(server)
        [worker] = server.workers()
        assert [(stage["first_layer"], stage["layers"]) for stage in worker["stages"]] == [(0, 1), (1, 3), (4, 2)]
        assert [run["layers"] for run in worker["placement"]] == [6]
        assert server.ask("/workers/0/drain", {})["stages"] == []
    with serving(*flags, 2) as server:
        reply = server.ask("/completion", BODY)
        assert (reply["completion_probabilities"], reply["timings"]["cache_n"]) == (before, 64)


def test_plan_proposes_the_fewest_stages_for_a_model_that_fits_no_node(tiny):
    report = plan(tiny, "-c", "2600000", "--ram", "1GiB,300MiB,1.6GiB")  # Each layer's pool takes 317 MiB.
    assert [(run["node"], run["layers"]) for run in report["placement"]] == [("node 0", 2), ("node 2", 4)]
    assert "--pipeline-parallel-size 2" in report["reasons"][0]
    followed = plan(tiny, "-c", "2600000", "--ram", "1GiB,300MiB,1.6GiB", "--pipeline-parallel-size", "2")
    assert followed["fits"] and followed["placement"] == report["placement"]


def test_a_stage_of_several_gpus_is_refused(tiny):
    assert "has one GPU" in plan(tiny, "--pipeline-parallel-size", "2", "--gpus-per-worker", "2")


@pytest.mark.tier2
def test_a_stream_goes_on_with_the_same_bits_and_only_the_lost_stage_loads_again(tiny):
    with serving("-m", tiny, "--in-process", "-t", 1) as server:
        expected = answer(server, n_predict=500)
    with serving("-m", tiny, "--pipeline-parallel-size", 2, "-t", 1) as server:
        found = []
        with server.stream("/completion", BODY | {"n_predict": 500}) as stream:
            for victim in (0, 1):
                before = pids(server)
                streamed = len(found)
                while len(found) < streamed + 50:
                    found += next(stream)["completion_probabilities"]
                os.kill(before[victim], signal.SIGKILL)
                eventually(lambda: server.workers()[0]["restarts"] > victim and server.health() == 200)  # noqa: B023
                assert [new == old for new, old in zip(pids(server), before, strict=True)] == [victim != 0, victim != 1]
                assert server.workers()[0]["last_loss"]["cause"].startswith(f"stage {victim} on ")
            found += [entry for event in stream if not event["stop"] for entry in event["completion_probabilities"]]
        assert found == expected
        before = pids(server)
        server.ask("/workers/0/replace", {})
        assert set(before).isdisjoint(pids(server))
        eventually(lambda: not any(map(psutil.pid_exists, before)))


@pytest.mark.tier2
def test_stages_on_two_gpus_give_the_bits_of_one(tmp_path):
    tiny = write_tiny_model(tmp_path / "tiny.gguf")
    command = Cards([64 << 20, 80 << 20]).command(tmp_path)
    flags = "-m", tiny, "-c", 128, "-np", 1, "-b", 8, "--gpu-reserve", 0, "--no-speculation"
    short = {"prompt": list(range(3, 23)), "n_predict": 4}
    with serving(*flags, "--workers", 1, "--in-process", command=command) as server:
        expected = answer(server, **short)
    with serving(*flags, "--pipeline-parallel-size", 2, command=command) as server:
        assert answer(server, **short) == expected
        assert [run["name"] for run in server.workers()[0]["placement"]] == ["Card 0", "Card 1"]
