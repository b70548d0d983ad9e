"""`plan` and `inspect` see the header of the file that `serve` would load, and fetch and convert no weights."""

import json
import sys
import tempfile

import gguf
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.hub import REPO
from tests.support.models import write_tiny_model
from tests.workers.files.test_source import files_in, hub, resolve  # noqa: F401 (a fixture)
from treadle.daemon.cli.app import run
from treadle.workers.files.gguf.header import holds_gguf_header
from treadle.workers.files.sources import remote_headers
from treadle.workers.files.sources.preview import previewing
from treadle.workers.protocol.errors import ModelError


@pytest.fixture(autouse=True)
def small_reads(monkeypatch, tmp_path):
    """Even a tiny model's header then takes several reads. The stand-ins go where a test can see them."""
    monkeypatch.setattr(remote_headers, "_FIRST_READ_BYTES", 256)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))


@pytest.fixture
def command(monkeypatch, capsys):
    def status_and_json(*words):
        monkeypatch.setattr(sys, "argv", ["treadle", *map(str, words), "--json"])
        return run(), json.loads(capsys.readouterr().out)

    return status_and_json


def header_and_size(path):
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset], path.stat().st_size


def previewed(model=None, hf=None):
    with previewing() as preview:
        return header_and_size(preview.resolve(model, hf, lambda *report: None))


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_gguf_file_on_the_hub_is_read_only_as_far_as_its_header(hub, tmp_path, takes_ranges):  # noqa: F811
    path = write_tiny_model(tmp_path / "m.gguf")
    hub.files = {"sub/m-F16.gguf": path.read_bytes()}
    hub.takes_ranges = takes_ranges
    header, size_bytes = header_and_size(path)
    assert previewed(hf=REPO) == (header, size_bytes)
    assert not list(tmp_path.glob("hub/**/*.gguf")) and not list((tmp_path / "temporary").iterdir())
    if takes_ranges:
        assert hub.sent_bytes["sub/m-F16.gguf"] < 2 * len(header) < size_bytes / 4


def test_no_part_of_a_header_passes_for_the_whole(tmp_path):
    header, _ = header_and_size(write_tiny_model(tmp_path / "m.gguf"))
    end = len(header) - gguf.GGUF_DEFAULT_ALIGNMENT  # before any padding
    assert holds_gguf_header(header)
    assert not any(holds_gguf_header(header[:cut]) for cut in (*range(4, end, 211), *range(end - 64, end)))


@pytest.mark.parametrize(("suffix", "dtype", "shards"), [("", "BF16", 1), (":q4_0", "F32", 2)])
def test_a_checkpoints_header_is_that_of_its_conversion(hub, tmp_path, suffix, dtype, shards):  # noqa: F811
    write_checkpoint(folder := tmp_path / "tiny", dtype=dtype, shards=shards)
    hub.files = files_in(folder)
    remote, local = previewed(hf=REPO + suffix), previewed(f"{folder}{suffix}")
    assert not list(tmp_path.glob("cache/converted-*")) and not list(tmp_path.glob("hub/**/*.safetensors"))
    for name in (name for name in hub.files if name.endswith(".safetensors")):
        assert hub.sent_bytes[name] < 2 * (8 + int.from_bytes(hub.files[name][:8], "little"))
    assert remote == local == header_and_size(resolve(hf=REPO + suffix))


def test_a_downloaded_model_is_previewed_without_the_hub(hub, tmp_path):  # noqa: F811
    hub.files = {"m-F16.gguf": write_tiny_model(tmp_path / "m.gguf").read_bytes()}
    cached = resolve(hf=REPO)
    hub.down = True
    assert previewed(hf=REPO) == header_and_size(tmp_path / "m.gguf")
    assert cached.read_bytes() == hub.files["m-F16.gguf"]


def test_a_listed_name_cannot_leave_the_temporary_folder(hub):  # noqa: F811
    hub.files = {"../../../m-F16.gguf": b"GGUF"}
    with pytest.raises(ModelError, match="outside itself"):
        previewed(hf=REPO)


def test_inspect_and_plan_say_the_same_however_the_model_is_named(hub, tmp_path, command):  # noqa: F811
    path = write_tiny_model(tmp_path / "m-F16.gguf")
    hub.files = {path.name: path.read_bytes()}
    status, expected = command("inspect", path)
    assert command("inspect", "-m", path) == (status, expected) and status == 0
    for words in (["-hf", REPO], ["-hf", f"{REPO}:f16"], ["--hf-repo", REPO, "-hff", path.name]):
        assert command("inspect", *words) == (0, expected | {"path": f"{REPO}/{path.name}"})
    flags = "-c", 256, "-t", 1, "--gpu-memory", "1GiB"
    remote, local = (command("plan", *words, *flags)[1] for words in (["-hf", REPO], ["-m", path]))
    assert remote["placement"] == local["placement"]
    assert not list(tmp_path.glob("hub/**/*.gguf"))


def test_inspect_gives_a_verdict_on_what_the_hub_cannot_serve(hub, tmp_path, command):  # noqa: F811
    hub.files = {"m-F16.gguf": write_tiny_model(tmp_path / "m.gguf").read_bytes()[:-100]}
    status, report = command("inspect", "-hf", REPO)
    assert status == 1 and report["problems"][0].startswith(f"{REPO}/m-F16.gguf is cut short")
    write_checkpoint(tmp_path / "odd", model_type="unheard_of")
    hub.files = files_in(tmp_path / "odd")
    status, report = command("inspect", "-hf", REPO)
    assert status == 1 and "unheard_of" in report["problems"][0]
