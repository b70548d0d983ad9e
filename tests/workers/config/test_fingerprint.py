"""What a deployment's fingerprint follows, what it does not, and how a worker proves it."""

import os
import shutil
from dataclasses import replace

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.models import write_tiny_model
from treadle.workers.config.fingerprint import take_fingerprint
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.gguf.overrides import open_gguf_with_overrides
from treadle.workers.files.sources import weights_digest
from treadle.workers.files.sources.resolve import resolve_model
from treadle.workers.models.rope import RopeOptions
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError
from treadle.workers.runtime.startup import open_engine


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    return write_tiny_model(tmp_path / "m.gguf")


def fingerprint_of(path, **settings):
    config = WorkerConfig(str(path), **settings)
    file = open_gguf_with_overrides(path, config.overrides)
    return take_fingerprint(file, ModelSpec.from_file(file, config.rope, config.request_tokens), config)


def deployed(path):
    return WorkerConfig(str(path), 1, 64, fingerprint=fingerprint_of(path))


def start(config, progress=lambda _: None):
    with open_engine(config, progress):
        pass


def flip_a_bit(path, offset_bytes):
    """In place, and with the time of the last write put back."""
    data, status = bytearray(path.read_bytes()), path.stat()
    data[offset_bytes] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_it_depends_on_no_path_name_or_split(model, tmp_path):
    others = [
        shutil.copy(model, tmp_path / "copy.gguf"),
        write_tiny_model(tmp_path / "named.gguf", metadata={"general.name": "other"}),
        write_tiny_model(tmp_path / "split.gguf", tensors_per_part=7),
    ]
    assert {fingerprint_of(path).digest for path in others} == {fingerprint_of(model).digest}


def test_a_checkpoint_has_the_same_one_in_any_folder(model, tmp_path):
    digests = set()
    for name in ("mine", "phi3-copy"):
        write_checkpoint(tmp_path / name)
        digests.add(fingerprint_of(resolve_model(str(tmp_path / name), None, lambda *_: None)).digest)
    assert len(digests) == 1


def test_it_follows_the_settings_that_change_logits_and_no_others(model):
    changing = [
        {},
        {"request_tokens": 2048},
        {"rope": RopeOptions(freq_scale=0.5)},
        {"key_type": "q8_0"},
        {"overrides": (("tokenizer.ggml.add_bos_token", True),)},
    ]
    assert len({fingerprint_of(model, **settings).digest for settings in changing}) == len(changing)
    idle = {"threads": 3, "slots": 2, "pool_tokens": 64, "request_tokens": 64, "rope": RopeOptions(freq_base=1e4)}
    assert fingerprint_of(model, **idle) == fingerprint_of(model)


def test_it_follows_the_last_bit_of_every_tensor(model, monkeypatch):
    monkeypatch.setattr(weights_digest, "BLOCK_BYTES", 5000)
    tensors, digests = open_gguf(model).tensors.values(), {fingerprint_of(model).digest}
    for tensor in tensors:
        flip_a_bit(model, tensor.offset_bytes + tensor.size_bytes - 1)
        digests.add(fingerprint_of(model).digest)
    assert len(digests) == len(tensors) + 1


def test_weights_are_hashed_again_only_once_their_file_is_touched(model, monkeypatch):
    config = deployed(model)
    with monkeypatch.context() as patch:
        patch.setattr(weights_digest, "_hash_tensors", lambda _: pytest.fail("a worker hashed the daemon's own file"))
        start(config)
    monkeypatch.setattr(weights_digest, "LEAST_REMEMBERED_BYTES", 0)
    first = fingerprint_of(model)
    with monkeypatch.context() as patch:
        patch.setattr(weights_digest, "_hash_tensors", lambda _: pytest.fail("the digest was not remembered"))
        assert fingerprint_of(model) == first
    flip_a_bit(model, open_gguf(model).tensors["output_norm.weight"].offset_bytes)
    assert fingerprint_of(model).digest != first.digest


def test_a_worker_takes_a_copy_elsewhere_and_refuses_other_weights_or_tokens(model, tmp_path):
    config = deployed(model)
    start(replace(config, model_path=str(shutil.copy(model, tmp_path / "copy.gguf"))))
    for change in ({"seed": 1}, {"metadata": {"tokenizer.ggml.eos_token_id": 0}}):
        write_tiny_model(tmp_path / "new.gguf", **change).replace(model)
        with pytest.raises(ModelError, match="no longer the model that the daemon started with"):
            start(config)


def test_a_worker_whose_file_is_replaced_while_it_loads_does_not_serve(model, tmp_path):
    other = write_tiny_model(tmp_path / "new.gguf", seed=1)
    with pytest.raises(ModelError, match="replaced or written to while it was being read"):
        start(deployed(model), lambda _: other.exists() and other.replace(model))
