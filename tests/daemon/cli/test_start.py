"""The command line, and starts that must fail cleanly."""

import os
import pty
import socket
import subprocess
from contextlib import suppress

import pytest

from tests.support.models import write_tiny_model
from tests.support.server import TREADLE, serving, starting
from treadle import __version__


def refusal(*flags, port=None):
    with starting(*flags, port=port) as server:
        assert server.process.wait(60) != 0
        assert (server.processes(), list(server.temp.iterdir())) == ([], [])
        *progress, line = server.log.splitlines()
    assert all(line.startswith("Loading") for line in progress)
    assert line.startswith("treadle: ")
    return line


def test_the_version_is_shown():
    assert subprocess.check_output([*TREADLE, "--version"], text=True) == f"treadle {__version__}\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "-m PATH or -hf REPO"),
        (["-m", "absent.gguf"], "absent.gguf"),
        (["-m", "a.gguf", "-np", "many"], "--parallel"),
        (["-m", "a.gguf", "--paralel", "2"], "--paralel"),
        (["-m", "a.gguf", "--kernels", "abacus"], "reference"),
        (["-m", "a.gguf", "--device", "tpu"], "auto, cpu or cuda"),
        (["-m", "a.gguf", "--device", "cpu", "-ngl", "9"], "-ngl needs a GPU"),
        (["-m", "a.gguf", "-ts", "1,1", "--gpus-per-worker", "3"], "--tensor-split"),
    ],
)
def test_a_mistaken_command_line_is_refused_in_one_line(flags, words):
    assert words in refusal(*flags)


def test_a_port_in_use_is_named(tiny_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: address already in use" in refusal("-m", tiny_file, port=port)


def test_a_cut_file_is_named(tiny_file, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(tiny_file.read_bytes()[:-4096])
    assert str(cut) in refusal("-m", cut)


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])  # found before Ray starts, and while
def test_an_unsupported_model_is_named(tmp_path, key):
    assert "madeup" in refusal("-m", write_tiny_model(tmp_path / "odd.gguf", metadata={key: "madeup"}))


def test_llama_servers_long_flags_and_its_words_for_the_default_are_taken(tiny_file):
    flags = "--alias bob,rob --parallel 3 --ctx-size 256 --threads -1 --batch-size 0 --kernels reference --workers 2"
    with serving("--model", tiny_file, "--in-process", *flags.split()) as server:
        props = server.get("/props").json
        assert (props["model_alias"], props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (
            "bob",
            6,
            256,
        )
        (listed,) = server.get("/v1/models").json["data"]
        assert (listed["id"], listed["aliases"]) == ("bob", ["bob", "rob"])
        assert server.get("/v1/models/rob").json == listed
        assert [worker["kernels"] for worker in server.workers()] == ["reference"] * 2
        assert f"Serving on {server.url}\n" in server.log
        assert "\x1b" not in server.log


def test_in_process_means_that_ray_is_not_even_imported(tiny_server):
    (process,) = tiny_server.processes()
    assert not any("_raylet" in mapping.path for mapping in process.memory_maps())


def test_a_terminal_gets_a_progress_bar_and_its_cursor_back(tiny_file):
    ours, theirs = pty.openpty()
    command = [*TREADLE, "serve", "-m", tiny_file, "--in-process", "--port", "0"]
    environment = {"TERM": "xterm", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    with subprocess.Popen(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # the terminal has closed
            while b"Serving on" not in shown:
                shown += os.read(ours, 4096)
        process.terminate()
    os.close(ours)
    assert b"Serving on" in shown
    assert shown.rfind(b"\x1b[?25h") >= shown.rfind(b"\x1b[?25l")


def test_the_cost_of_converting_a_format_is_shown_by_plan_and_at_the_start(tmp_path):
    path = write_tiny_model(tmp_path / "nvfp4.gguf", quant="NVFP4", width=256, inner=256, layers=1)
    planned = subprocess.check_output([*TREADLE, "plan", "-m", path, "-c", "64"], text=True)
    (notice,) = [line for line in planned.splitlines() if "NVFP4" in line and "Q8_0" in line]
    with serving("-m", path, "--in-process", "-c", 64, "-t", 1) as server:
        assert notice in server.log
