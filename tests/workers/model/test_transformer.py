"""The forward pass against transformers, from a checkpoint that our own converter turned into GGUF."""

import numpy as np
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import start_engine
from treadle.kernels.choose import available_kernels
from treadle.workers.model.convert import convert

LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "plain": {},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA_3}},
}
TOKENS = np.random.default_rng(0).integers(0, 384, 200).tolist()


@pytest.fixture(scope="module", params=CONFIGS)
def model_and_logits(request, tmp_path_factory):
    import torch
    from transformers import DynamicCache, LlamaForCausalLM

    class HalfCache(DynamicCache):
        """Rounds K and V as our pages do."""

        def update(self, keys, values, *args, **kwargs):
            return super().update(keys.half().float(), values.half().float(), *args, **kwargs)

    folder = tmp_path_factory.mktemp("checkpoint")
    write_checkpoint(folder, **CONFIGS[request.param])
    convert(folder, folder / "model.gguf", "F32", lambda *_: None)
    with torch.no_grad():
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = model(torch.tensor([TOKENS]), past_key_values=HalfCache()).logits
    return folder / "model.gguf", logits[0].numpy()


@pytest.mark.tier2
@pytest.mark.parametrize("kernels", available_kernels())
def test_the_logits_at_every_position_agree_with_transformers(model_and_logits, kernels):
    path, expected = model_and_logits
    model, logits = start_engine(path, kernels=kernels, request_tokens=256).model, []
    for start in range(0, len(TOKENS), 25):
        model.batch.clear()
        model.batch.add(TOKENS[start : start + 25], start, range(13), outputs=25)
        model.forward()
        logits.append(model.backend.read(model.logits))
    assert expected.std() > 1
    np.testing.assert_allclose(np.concatenate(logits), expected, atol=2e-3)
