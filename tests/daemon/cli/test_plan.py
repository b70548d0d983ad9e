"""`treadle plan` takes what `treadle serve` takes, and every command names a model in the same way."""

import json
import shlex
import sys

import pytest

from tests.support.command_lines import settings_of
from treadle.daemon.cli.app import run
from treadle.daemon.settings.flags.model import ModelFlags

GIB = 2**30


@pytest.fixture
def treadle(monkeypatch, capsys):
    """A function from a command line to its exit status, its output and its errors."""

    def output(line):
        monkeypatch.setattr(sys, "argv", ["treadle", *shlex.split(line)])
        return run(), *capsys.readouterr()

    return output


@pytest.fixture
def plan(treadle, tiny_file):
    def report(flags):
        status, printed, errors = treadle(f"plan --json -m {tiny_file} {flags}")
        assert status == 0, errors
        return json.loads(printed)

    return report


@pytest.mark.parametrize(
    "flags",
    [
        "--host 0.0.0.0 --port 9 --api-key sesame -a name --workers 1:1 --in-process --log-format json",
        "--temp 0.5 --top-k 3 --chat-template chatml --no-speculation --embeddings -n 9",
        "-fa on --jinja --mlock --ctx_size=256 -t4",  # llama-server's spellings
        "--ray-address auto",
    ],
)
def test_a_command_line_of_serve_is_planned(plan, flags):
    settings = settings_of(f"-m a {flags} -t 4 -c 256 -np 3")
    report = plan(f"{flags} -t 4 -c 256 -np 3")
    assert (report["pool_tokens"], report["slots"]) == (settings.pool_tokens, settings.slots) == (256, 3)
    assert report["workers"][0]["threads"] == 4


def test_the_config_file_and_the_variables_count_as_they_do_for_serve(plan, tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text("ctx-size = 512\nparallel = 2\nbatch-size = 16\nport = 1")
    monkeypatch.setenv("TREADLE_PARALLEL", "5")
    report = plan(f"--config {tmp_path}/c.toml -b 32")
    assert (report["pool_tokens"], report["slots"], report["batch_tokens"]) == (512, 5, 32)


def test_the_device_flags_shape_the_plan(plan):
    assert plan("--gpu-memory 1GiB --device cpu")["gpu_layers"] == 0
    shared = plan("--gpu-memory 1GiB --gpus-per-worker 2 -ts 1,1")
    assert [run["free_bytes"] for run in shared["placement"]] == [GIB, GIB]
    assert plan("--gpu-memory 1MiB --device cuda")["problem"].endswith("use --device auto")
    assert plan("--gpu-memory 1MiB --device auto")["fits"]


@pytest.mark.parametrize("sizes", ["--request-ctx 32768", "-c 32768 --request-ctx 32768", "-c 32768"])
def test_advice_works_when_it_is_added_to_the_command_line(plan, sizes):
    flags = f"{sizes} -np 4 --gpu-memory 30MiB --gpu-reserve 0 -ngl all"
    remedies = plan(flags)["problem"].rpartition(": use ")[2].split(", or ")
    assert len(remedies) > 1
    assert all(plan(f"{flags} {remedy}")["fits"] for remedy in remedies)


@pytest.mark.parametrize("command", ["plan", "inspect", "rope -c 64", "perplexity -f absent"])
def test_each_command_takes_every_flag_that_names_a_model(treadle, command):
    status, _, errors = treadle(f"{command} -m a --override-kv a=int:1 -hff b.gguf")
    assert status == 2 and "--hf-file: it needs -hf" in errors


@pytest.mark.parametrize("command", ["chat", "bench", "rope --trained-ctx 64 -c 128"])
def test_a_flag_that_qualifies_a_model_needs_one(treadle, command):
    url = "" if command.startswith("rope") else "--url unused://"
    status, _, errors = treadle(f"{command} {url} --offline")
    assert status == 2 and "--offline needs a model" in errors


def test_a_commands_own_daemon_is_given_the_same_model():
    flags = ModelFlags(hf_repo="a/b", hf_file="c.gguf", override_kv=["x=int:1", "y=str:a b"])
    settings = settings_of(shlex.join(flags.serve_arguments()))
    assert (settings.hf_repo, settings.overrides) == ("a/b:c.gguf", (("x", 1), ("y", "a b")))


def test_inspect_takes_one_model(treadle):
    for line in ("inspect", "inspect a -m b", "inspect a -hf b/c"):
        status, _, errors = treadle(line)
        assert status == 2 and "name one model" in errors
