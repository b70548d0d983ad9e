"""Real daemons and commands on emulated GPUs."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.daemon.calls import COMP, STORY, whole_text
from tests.support.cards import Cards
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE, eventually, serving, starting

pytestmark = pytest.mark.tier2  # Each test starts whole commands.

MIB = 2**20
SMALL = "-np", 2, "-b", 16, "-t", 1, "--gpu-reserve", "1MiB"
BRIEF = STORY | {"max_tokens": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("gpus") / "tiny.gguf", context=32768)


def output(*words, command=TREADLE):
    return subprocess.run([*command, *map(str, words)], capture_output=True, text=True)


def names(worker):
    return [run["name"] for run in worker["placement"]]


def test_ray_gives_each_worker_a_visible_gpu_and_its_replacement_the_same(model, tmp_path):
    command = Cards([0, 50 * MIB, 0, 58 * MIB]).command(tmp_path, visible="3,1")
    with serving("-m", model, *SMALL, command=command) as server:
        smaller, larger = sorted(server.workers(), key=names)
        assert (names(smaller), names(larger)) == (["Card 1"], ["Card 3"])
        context = smaller["request_tokens"]
        assert 4096 < context == 16 * smaller["total_pages"] < larger["request_tokens"]
        assert server.get("/props").json["default_generation_settings"]["n_ctx"] == context
        assert f"{context:,} tokens a request" in server.log
        assert server.post(COMP, BRIEF | {"prompt": [5] * context}).status == 400
        assert "WARNING" not in server.log

        expected = whole_text(server, COMP, BRIEF)
        os.kill(larger["pid"], signal.SIGKILL)
        eventually(lambda: "is ready" in server.log)
        assert names(server.workers()[larger["id"]]) == ["Card 3"]
        assert whole_text(server, COMP, BRIEF) == expected


def test_a_workers_gpus_keep_their_order_though_the_machine_has_another_makers_gpu_too(model, tmp_path):
    intel_library = "from types import SimpleNamespace\nSyclContext = lambda _: SimpleNamespace(device_count=1)"
    (tmp_path / "dpctl.py").write_text(intel_library)
    command = Cards([32 * MIB] * 5).command(tmp_path, visible="4,2,0,3")
    with serving("-m", model, *SMALL, "-c", 64, "-ts", "1,1", command=command) as server:
        assert sorted(map(names, server.workers())) == [["Card 0", "Card 3"], ["Card 4", "Card 2"]]


def test_an_unwritable_home_does_not_keep_cupy_from_starting():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUPY_")}
    counting = [sys.executable, "-m", "treadle.daemon.system.gpus", "count"]
    printed = subprocess.check_output(counting, env=environment | {"HOME": "/proc/nobody"}, text=True)
    assert printed.startswith("[0") or "NVIDIA driver" in printed or "sees no GPU" in printed


def test_workers_in_the_daemons_process_share_out_the_gpus_too(model, tmp_path):
    flags = "--in-process", "--device", "cuda", "-ts", "1,1", "-c", 64, "-ctk", "q8_0", "-ctv", "q8_0"
    with serving("-m", model, *SMALL, *flags, command=Cards([32 * MIB] * 4).command(tmp_path)) as server:
        assert list(map(names, server.workers())) == [["Card 0", "Card 1"], ["Card 2", "Card 3"]]
        assert "layers   1 on Card 0" in server.log
        assert server.ask(COMP, BRIEF)["usage"]["completion_tokens"] == 4


def test_wrong_kernels_stop_cuda_and_send_auto_to_the_cpu(model, tmp_path):
    command = Cards([32 * MIB], is_faulty=True).command(tmp_path)
    with starting("-m", model, "--in-process", "--device", "cuda", command=command) as server:
        assert server.process.wait(60) == 1
        assert "failed their self-test" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log
    with serving("-m", model, "--in-process", "-t", 1, command=command) as server:
        (worker,) = server.workers()
        assert (worker["device"], worker["slots"]) == ("cpu", 16)
        assert f"WARNING from worker 0: {worker['warning']}" in server.log
        server.ask(COMP, BRIEF)


def test_a_quantised_cache_is_served_on_the_cpu_and_gives_nearly_the_same_logprobs(model, tiny_server):
    body = STORY | {"max_tokens": 1, "logprobs": 1}
    with serving("-m", model, "--in-process", "--device", "cpu", "-ctk", "q8_0", "-ctv", "q8_0") as server:
        quantised, exact = (daemon.ask(COMP, body)["choices"][0]["logprobs"] for daemon in (server, tiny_server))
    assert quantised["tokens"] == exact["tokens"]
    assert 0 < abs(quantised["token_logprobs"][0] - exact["token_logprobs"][0]) < 0.05


def test_plan_gives_its_parts_as_json_and_its_reasons_in_words(model):
    flags = "plan", "-m", model, "-c", 32768, "--gpu-memory", "63MiB", "--gpu-reserve", 0
    report = json.loads(output(*flags, "--json").stdout)
    assert (report["version"], report["gpu_layers"], report["total_layers"], report["fits"]) == (1, 1, 2, True)
    assert report["parts"]["pool_bytes"] == 32768 * 2 * 2 * 32 * 2  # K and V, two heads filled out to 32 F16 values
    assert sum(report["parts"].values()) == report["gpu_bytes"] <= 63 * MIB
    words = output(*flags, "-ngl", "all").stdout
    assert "2 of 2 layers in GPU memory" in words
    assert "It would not start" in words


def test_plan_asks_the_machines_gpu_what_is_free(model, tmp_path):
    printed = output("plan", "-m", model, "--json", command=Cards([900 * MIB]).command(tmp_path)).stdout
    assert [run["free_bytes"] for run in json.loads(printed)["placement"]] == [900 * MIB]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpu-memory", "8"], "--gpu-memory"),
        (["--gpu-reserve", "-1GiB"], "--gpu-reserve"),
        (["-ngl", "most"], "-ngl"),
        (["-ts", "1,nan"], "--tensor-split"),
        (["-ctv", "q4_0"], "f16 or q8_0"),
        (["--request-ctx", "99999999"], "the limit"),
    ],
)
def test_plan_refuses_a_mistaken_flag_in_one_line(model, flags, words):
    result = output("plan", "-m", model, *flags)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert words in line


def test_doctor_is_content_without_a_gpu_and_names_a_faulty_one(tmp_path):
    content = output("doctor", command=("env", "CUDA_VISIBLE_DEVICES=", *TREADLE))
    assert (content.returncode, content.stderr) == (0, "")
    assert "portable: self-test passed" in content.stdout
    worried = output("doctor", command=Cards([32 * MIB], architecture=70).command(tmp_path))
    assert worried.returncode == 1
    assert "PROBLEM: Card 0 is sm_70" in worried.stdout
