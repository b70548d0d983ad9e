"""An MTP head, from a checkpoint through the converter to its drafts."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.adapters import Harness, packed_adapter, random_pairs, write_gguf_adapter
from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.drafts import start_drafting, write_part, write_with_mtp_head
from tests.support.engines import run, start_engine
from treadle.workers.drafts import model_drafter
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.protocol.adapters import ScaledAdapter
from treadle.workers.protocol.errors import ModelError
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
FEW_TOKENS = SamplingParams(temperature=1, seed=1, ignore_eos=True, logit_bias=((260, 32), (300, 31), (40, 30)))
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=45))
SETTINGS = {
    "qwen3_5_text": {"num_hidden_layers": 4, "rms_norm_eps": 1e-6},
    "glm4_moe": {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-6, "rope_theta": 1e5, "partial_rotary_factor": 0.5},
}


class PlainHead:
    """The head of Qwen 3.5 or of GLM, in NumPy, on the checkpoint's own weights."""

    def __init__(self, weights, config):
        self.weights = {name: values.astype(np.float64) for name, values in weights.items()}
        self.config = config
        self.is_qwen = config["model_type"].startswith("qwen")
        self.layer = "mtp.layers.0." if self.is_qwen else f"model.layers.{config['num_hidden_layers']}."

    def norm(self, x, name):
        scale = self.weights[f"{name}.weight"] + (1 if self.is_qwen else 0)
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def rotate(self, heads):
        """RoPE on the first half of each head of 32, [tokens, heads, 32]."""
        angles = np.arange(len(heads))[:, None, None] * 1e5 ** -(np.arange(8) / 8)
        turned = (heads[..., :8] + 1j * heads[..., 8:16]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, heads[..., 16:]], axis=-1)

    def attention(self, x):
        name = f"{self.layer}self_attn."
        q = self.linear(x, f"{name}q_proj").reshape(len(x), 4, -1)
        gates = 1 / (1 + np.exp(-q[..., 32:])) if self.is_qwen else 1
        k, v = (self.linear(x, f"{name}{part}_proj").reshape(len(x), 2, 32).repeat(2, axis=1) for part in "kv")
        q, k = self.rotate(self.norm(q[..., :32], f"{name}q_norm")), self.rotate(self.norm(k, f"{name}k_norm"))
        scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / 32**0.5))
        attended = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        return self.linear((attended * gates).reshape(len(x), -1), f"{name}o_proj")

    def gated(self, x, name):
        gate = self.linear(x, f"{name}.gate_proj")
        return self.linear(gate / (1 + np.exp(-gate)) * self.linear(x, f"{name}.up_proj"), f"{name}.down_proj")

    def feed_forward(self, x):
        name = f"{self.layer}mlp"
        if self.is_qwen:
            return self.gated(x, name)
        scores = 1 / (1 + np.exp(-self.linear(x, f"{name}.gate")))
        ranked = np.argsort(-scores - self.weights[f"{name}.gate.e_score_correction_bias"])
        chosen = ranked[: self.config["num_experts_per_tok"]]
        shares = scores[chosen] / scores[chosen].sum() * self.config["routed_scaling_factor"]
        routed = sum(share * self.gated(x, f"{name}.experts.{n}") for n, share in zip(chosen, shares, strict=True))
        return routed + self.gated(x, f"{name}.shared_experts")

    def __call__(self, hidden_states, next_tokens):
        """Return the last row's own hidden state, and its logits."""
        if self.is_qwen:
            names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
        else:
            names = [self.layer + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        embedded = self.weights["model.embed_tokens.weight"][next_tokens]
        x = self.linear(np.hstack([self.norm(embedded, names[0]), self.norm(hidden_states, names[1])]), names[2])
        x = (x + self.attention(self.norm(x, f"{self.layer}input_layernorm")))[-1]
        x = self.norm(x + self.feed_forward(self.norm(x, f"{self.layer}post_attention_layernorm")), names[3])
        return x, self.linear(x, "lm_head")


@pytest.fixture(scope="module", params=SETTINGS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    weights = write_with_mtp_head(folder, request.param, **SETTINGS[request.param])
    return converted(folder), PlainHead(weights, CONFIGS[request.param] | SETTINGS[request.param])


def hidden_states(transformer, tokens):
    transformer.add_lone_sequence(tokens, 0, outputs=1)
    transformer.forward()
    return np.concatenate([transformer.hidden_states([row]) for row in range(len(tokens))])


def record_logits(engine, monkeypatch):
    """Return a list that will get a lone request's tokens, its draft so far, and the head's logits after those."""
    recorded, sample = [], model_drafter.ModelDrafter._sample

    def recording(drafter, drafts):
        [draft], head = drafts, engine.speculator.draft_model
        recorded.append((draft.slot.sequences[0].tokens.copy(), draft.tokens.copy(), head.backend.read(head.logits)[0]))
        return sample(drafter, drafts)

    monkeypatch.setattr(model_drafter.ModelDrafter, "_sample", recording)
    return recorded


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_its_logits_are_those_of_a_plain_statement_for_each_token_of_each_draft(model, kernels, monkeypatch):
    path, plain_head = model
    engine = start_drafting(path, max_tokens=3, kernels=kernels, batch_tokens=20, request_tokens=128)
    recorded = record_logits(engine, monkeypatch)
    [event] = run(engine, EngineRequest(0, PROMPT, 24, FEW_TOKENS))
    assert engine.drafted_tokens > engine.accepted_tokens > 3
    assert {len(draft) for _, draft, _ in recorded} == {0, 1, 2}

    trunk = start_engine(path, kernels="reference", speculation=False, request_tokens=128).model
    all_states = hidden_states(trunk, PROMPT + event.tokens)
    for tokens, draft, logits in recorded:
        states, next_tokens = all_states[: len(tokens) - 1], tokens[1:]
        state, expected = plain_head(states, next_tokens)
        for token in draft:
            states, next_tokens = np.vstack([states, state]), [*next_tokens, token]
            state, expected = plain_head(states, next_tokens)
        assert np.abs(logits - expected).max() < 0.01 * expected.std()


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite"])
def test_it_changes_no_bit_in_a_crowd_with_preemption_rewinds_and_prompt_logprobs(tmp_path, name):
    write_with_mtp_head(tmp_path, name, **({"num_hidden_layers": 4} if "qwen" in name else {}))
    path = converted(tmp_path)
    samplings = FEW_TOKENS, GREEDY, replace(FEW_TOKENS, banned_strings=("plepleple",))
    requests = [
        EngineRequest(id, PROMPT[: 1 + 9 * id], 40, samplings[id % 3], logprobs=2, scores_prompt=id == 4)
        for id in range(6)
    ]
    sizes = {"slots": 3, "pool_tokens": 128, "request_tokens": 96, "threads": 1, "key_type": "q8_0"}
    engines = start_drafting(path, **sizes), start_engine(path, speculation=False, **sizes)
    got, expected = (
        [(event.tokens, event.logprobs, event.progress and event.progress.logprobs) for event in run(engine, *requests)]
        for engine in engines
    )
    assert got == expected
    assert engines[0].drafted_tokens > engines[0].accepted_tokens > 10
    assert engines[0].scheduler.preemptions


def test_a_context_shift_moves_the_hidden_states_with_the_rest(tmp_path):
    write_with_mtp_head(tmp_path, "glm4_moe")
    request = EngineRequest(0, PROMPT, 80, FEW_TOKENS, logprobs=1, keep_tokens=3)
    sizes = {"request_tokens": 64, "context_shift": True}
    engines = (
        start_drafting(converted(tmp_path), **sizes),
        start_engine(converted(tmp_path), speculation=False, **sizes),
    )
    [got], [expected] = (run(engine, request) for engine in engines)
    assert (got.tokens, got.logprobs, got.finish.shifted) == (expected.tokens, expected.logprobs, True)
    assert engines[0].accepted_tokens > 20


def test_it_changes_no_bit_of_a_request_with_an_adapter(model, tmp_path):
    path, plain_head = model
    architecture = "qwen35" if plain_head.is_qwen else "glm4moe"
    pairs = random_pairs(path, 0, names=["blk.0.ffn_up.weight", "output.weight"])
    adapter = packed_adapter(path, write_gguf_adapter(tmp_path / "lora.gguf", pairs, architecture=architecture))
    plain = EngineRequest(0, PROMPT, 30, FEW_TOKENS, logprobs=2)
    requests = plain, replace(plain, id=1, adapters=(ScaledAdapter(adapter),))
    sizes = {"request_tokens": 128, "adapter_bytes": 1 << 20}
    engines = start_drafting(path, **sizes), start_engine(path, speculation=False, **sizes)
    got, expected = ([event.logprobs for event in Harness(engine).run(*requests)] for engine in engines)
    assert got == expected
    assert got[0] != got[1]
    assert engines[0].accepted_tokens > 10


def test_a_head_beside_its_model_drafts_as_one_inside_it(model, tmp_path):
    path, plain_head = model
    prefix = f"blk.{plain_head.config['num_hidden_layers']}."
    trunk = write_part(path, tmp_path / "trunk.gguf", lambda name: not name.startswith(prefix))
    head = write_part(path, tmp_path / "head.gguf", lambda name: name.startswith(prefix) or "blk." not in name)
    assert start_engine(trunk, request_tokens=128).speculator.draft_model is None
    counts = []
    for engine in (start_drafting(path, request_tokens=128), start_drafting(trunk, head, request_tokens=128)):
        run(engine, EngineRequest(0, PROMPT, 30, FEW_TOKENS))
        counts.append((engine.drafted_tokens, engine.accepted_tokens))
    assert counts[0] == counts[1] > (10, 0)

    write_without_torch(tmp_path / "other", CONFIGS["llama"])
    with pytest.raises(ModelError, match=r"head\.gguf: the MTP head is for another model: its architecture is"):
        start_engine(converted(tmp_path / "other"), drafts=DraftOptions(str(head)), request_tokens=64)


def test_a_broken_head_inside_a_model_is_left_out_with_a_notice(model, tmp_path):
    broken = write_part(model[0], tmp_path / "broken.gguf", lambda name: "nextn.hnorm" not in name)
    spec = start_engine(broken, request_tokens=128).model.spec
    assert spec.draft is None
    assert spec.draft_notice.endswith("nextn.hnorm.weight is missing")


def test_a_checkpoint_without_a_head_is_converted_without_one(tmp_path):
    write_without_torch(tmp_path, CONFIGS["glm4_moe"] | {"num_nextn_predict_layers": 1})
    assert "glm4moe.nextn_predict_layers" not in open_gguf(converted(tmp_path)).metadata
