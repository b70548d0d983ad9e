"""The forward pass against transformers, from checkpoints that our own converter turned into GGUF."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.kernels.devices import open_named, wanted_devices
from tests.support.architectures import CONFIGS, CONTEXT, TOKENS, converted, write_random_model
from tests.support.checkpoints import write_tokenizer
from tests.support.engines import load_engine
from treadle.kernels.choose import available_kernels
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.convert.model_types import MODEL_TYPES
from treadle.workers.files.gguf.model_file import open_gguf

pytestmark = pytest.mark.tier2

ERROR = 2e-3
CUDA_ERROR = 3e-2  # where activations meet float weights as float16
CUDA = [
    pytest.param(name, marks=pytest.mark.skipif(device not in wanted_devices(), reason=f"no {device} to test on"))
    for name, device in (("shuffled", "emulator"), ("gpu", "gpu"))
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A function from a name to the GGUF file, transformers' model and its logits."""
    import torch
    from transformers import DynamicCache

    class HalfCache(DynamicCache):
        """Rounds K and V as our pages do."""

        def update(self, keys, values, *args, **kwargs):
            return super().update(keys.half().float(), values.half().float(), *args, **kwargs)

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        model = write_random_model(folder, CONFIGS[name])
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS]), cache=HalfCache(config=model.config)).logits
        return converted(folder), model, logits[0].numpy()

    return make


def our_logits(path, kernels, tokens=TOKENS):
    config = WorkerConfig(str(path), 16, CONTEXT, CONTEXT, 1)
    model, logits = load_engine(config, open_named(kernels, 1)).model, []
    for start in range(0, len(tokens), 20):
        model.add_lone_sequence(tokens[start : start + 20], start, outputs=20)
        model.forward()
        logits.append(model.backend.read(model.logits))
    return np.concatenate(logits)


def test_every_model_type_has_a_case():
    assert {config["model_type"] for config in CONFIGS.values()} == {
        name
        for name, model_type in MODEL_TYPES.items()
        if not model_type.is_encoder  # test_encoders_oracle.py has those
    }


@pytest.mark.parametrize("name", CONFIGS)
def test_the_logits_at_every_position_agree_with_transformers(made, name):
    path, _, expected = made(name)
    assert expected.std() > 1
    for kernels in available_kernels():
        np.testing.assert_allclose(our_logits(path, kernels), expected, atol=ERROR, err_msg=kernels)


@pytest.mark.parametrize("device", CUDA)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma2", "gemma3_text", "phi3"])
def test_the_cuda_kernels_agree_with_transformers(made, name, device):
    path, _, expected = made(name)
    np.testing.assert_allclose(our_logits(path, device, TOKENS[:40]), expected[:40], atol=CUDA_ERROR)


@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_own_names_give_the_same_file_as_the_published_ones(made, name, tmp_path):
    path, model, _ = made(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    write_tokenizer(tmp_path)
    assert converted(tmp_path).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gemma3_text", "phi3"])
def test_these_models_would_show_a_missed_bias_norm_or_factor(made, name, tmp_path):
    path, _, expected = made(name)
    for tensor in open_gguf(path).tensors.values():
        if len(tensor.shape) == 1 and not tensor.name.startswith(("blk.1", "rope_factors_short")):
            data = bytearray(path.read_bytes())
            np.frombuffer(data, "f4", tensor.shape[0], tensor.offset_bytes)[:] = "bias" not in tensor.name
            (tmp_path / "m.gguf").write_bytes(data)
            assert abs(our_logits(tmp_path / "m.gguf", "auto") - expected).max() > 3 * CUDA_ERROR, tensor.name


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("mistral", "llama.attention.sliding_window"),
        ("phi3", "phi3.attention.sliding_window"),
        ("phi3", "phi3.rope.scaling.attn_factor"),
        ("qwen3", "qwen3.rope.scaling.attn_factor"),
        ("qwen3-betas", "qwen3.rope.scaling.yarn_beta_fast"),
        ("gemma2", "gemma2.attn_logit_softcapping"),
        ("gemma2", "gemma2.final_logit_softcapping"),
        ("gemma2", "gemma2.attention.sliding_window"),
        ("gemma2-scale", "gemma2.attention.scale"),
        ("gemma3", "gemma3.rope.scaling.factor"),
        ("gemma3_text", "gemma3.rope.freq_base_swa"),
        ("gemma3_text", "gemma3.attention.sliding_window_pattern"),
    ],
)
def test_these_models_would_show_a_missed_key(made, name, key, monkeypatch):
    path, _, expected = made(name)
    file = open_gguf(path)
    without = replace(file, metadata={other: value for other, value in file.metadata.items() if other != key})
    monkeypatch.setattr("tests.support.engines.open_gguf_with_overrides", lambda *_: without)
    assert abs(our_logits(path, "auto") - expected).max() > 3 * CUDA_ERROR
