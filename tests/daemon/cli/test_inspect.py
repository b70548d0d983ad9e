"""`treadle inspect`."""

import subprocess
import sys

import gguf
import pytest

from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.models import CHATML, write_tiny_model
from tests.support.server import TREADLE, strict_json
from treadle.daemon.cli.app import run


@pytest.fixture
def inspect(monkeypatch, capsys):
    """A function from a file and flags to the exit status, the text and the JSON."""

    def output(*words):
        monkeypatch.setattr(sys, "argv", ["treadle", "inspect", *map(str, words)])
        return run(), capsys.readouterr().out

    def both(*words):
        (status, text), (again, data) = output(*words), output(*words, "--json")
        report = strict_json(data)
        assert (again, report["version"], report["servable"]) == (status, 1, status == 0)
        return status, text, report

    return both


def test_a_file_is_described_as_the_gguf_package_reads_it(inspect, tmp_path):
    write_without_torch(tmp_path, CONFIGS["qwen3_moe"] | {"rope_scaling": {"type": "linear", "factor": 2}})
    status, text, report = inspect(path := converted(tmp_path, "Q4_0"))
    tensors = gguf.GGUFReader(path).tensors
    assert (status, report["problems"], report["conversion"], report["bytes"]) == (0, [], None, path.stat().st_size)
    assert report["parameters"] == sum(tensor.n_elements for tensor in tensors)
    assert {entry["type"]: entry["share"] for entry in report["formats"]} == {
        name: sum(tensor.n_elements for tensor in tensors if tensor.tensor_type.name == name) / report["parameters"]
        for name in ("Q4_0", "Q8_0", "F32")
    }
    assert report["chat_template"] == {"source": CHATML, "problem": None}
    for words in ("qwen3moe, 2 layers", "8 experts, 3 for a token", "linear scaling, factor 2", "smollm", "<|im_end|>"):
        assert words in text
    assert text.endswith("It can be served.\n")


def test_the_cost_of_a_format_without_a_kernel_is_stated(inspect, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", quant="NVFP4", width=256, inner=256, layers=1)
    _, text, report = inspect(path)
    weights = sum(tensor.n_elements for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2)
    sizes = {"file_bytes": weights // 64 * 36, "memory_bytes": weights // 32 * 34}
    assert report["conversion"] == {"from": ["NVFP4"], "to": "Q8_0", **sizes}
    assert "NVFP4 to Q8_0" in text


def test_an_unsupported_file_is_described_with_every_reason(inspect, tmp_path):
    keys = {"general.architecture": "mamba", "mamba.context_length": 77, "mamba.rope.freq_base": float("nan")}
    status, text, report = inspect(write_tiny_model(tmp_path / "m.gguf", metadata=keys | {"tokenizer.ggml.pre": "odd"}))
    assert (status, report["architecture"], report["context_tokens"]) == (1, "mamba", 77)
    assert "'mamba' is not supported" in report["problems"][0] and "'odd'" in report["problems"][1]
    assert text.count("It cannot be served") == 2 and "F16" in text


def test_an_override_can_make_a_file_servable_and_an_idle_one_is_named(inspect, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "odd"})
    status, text, _ = inspect(path, "--override-kv", "tokenizer.ggml.pre=str:qwen2,llama.colour=str:red")
    assert status == 0 and "llama.colour has no effect" in text


def test_parts_are_listed_and_an_incomplete_set_is_still_described(inspect, tmp_path):
    write_tiny_model(tmp_path / "m.gguf", tensors_per_part=7)
    first, second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3))
    status, text, report = inspect(second)
    assert (status, report["parts"]) == (0, [first.name, second.name, third.name]) and "3 parts" in text
    third.unlink()
    status, text, report = inspect(second)
    assert (status, report["architecture"], report["parameters"]) == (1, "llama", None)
    assert f"{third} is missing" in text


@pytest.mark.parametrize(
    ("damage", "cause", "architecture"),
    [(lambda data: data[:-9], "cut short", "llama"), (lambda data: b"", "empty", None)],
)
def test_a_damaged_file_is_described_as_far_as_it_goes(inspect, tiny_file, tmp_path, damage, cause, architecture):
    (path := tmp_path / "m.gguf").write_bytes(damage(tiny_file.read_bytes()))
    status, text, report = inspect(path)
    assert (status, report["architecture"]) == (1, architecture) and cause in text


@pytest.mark.parametrize(("template", "words"), [(None, "--chat-template"), ("{% if %}", "it fails")])
def test_a_file_that_cannot_chat_is_servable_and_says_so(inspect, tmp_path, template, words):
    status, text, _ = inspect(write_tiny_model(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template}))
    assert status == 0 and words in text


def test_a_files_text_cannot_act_on_the_terminal(tmp_path, monkeypatch):
    name = "\x1b]0;title\x07\x9b2J\u202e[bold]{0}é\nIt can be served." + "x" * 5000
    path = write_tiny_model(tmp_path / "m.gguf", metadata={"general.name": name, "general.architecture": "\x1b[2J"})
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = subprocess.run([*TREADLE, "inspect", path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert r"\x1b]0;title\x07\x9b2J\u202e[bold]{0}\xe9\nIt can" in done.stdout
    assert all(line.isprintable() and len(line) < 1100 for line in done.stdout.split("\n"))
