"""Adapters that are named on the hub, with a stand-in for it on loopback."""

import pytest

from tests.support.hub import REPO
from tests.workers.files.test_source import hub as hub
from treadle.workers.adapters.sources import resolve_adapter
from treadle.workers.protocol.errors import ModelError

PEFT_FILES = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"weights"}


def resolve(source):
    return resolve_adapter(source, lambda *_: None)


def test_a_repository_gives_its_peft_folder_or_the_gguf_file_that_is_named(hub):
    hub.files = PEFT_FILES | {"a.gguf": b"a", "b.gguf": b"b", "optimizer.pt": b"large"}
    assert {path.name: path.read_bytes() for path in resolve(REPO).iterdir()} == PEFT_FILES
    assert resolve(f"{REPO}:b.gguf").read_bytes() == b"b"
    hub.down = True
    assert (resolve(REPO) / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (PEFT_FILES | {"adapter_config.json": b'{"peft_type": "LORA", "use_dora": true}'}, "DoRA"),
        ({"adapter_config.json": b"{}", "adapter_model.bin": b"pickle"}, "pickle"),
        ({"a.gguf": b"a", "b.gguf": b"b"}, "add :FILE.gguf"),
    ],
)
def test_what_can_be_refused_is_refused_before_any_weights_are_downloaded(hub, files, words):
    hub.files = files
    with pytest.raises(ModelError, match=words):
        resolve(REPO)
    assert set(hub.downloads) <= {"adapter_config.json"}


@pytest.mark.parametrize("source", ["adapters/none.gguf", "/no/such", "none"])
def test_a_mistyped_path_is_not_taken_for_a_repository(hub, source):
    with pytest.raises(ModelError, match="does not exist"):
        resolve(source)
