"""Other ways in which files store the same model: fused tensors, early layouts, Ollama's names, and spare blocks.

Each must give the logits of the plain file, which test_transformer.py holds to transformers.
"""

import gguf
import numpy as np
import pytest

from tests.support.architectures import CONFIGS, TOKENS, converted, write_without_torch
from tests.support.checkpoints import write_json, write_safetensors
from tests.support.engines import start_engine
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.gguf.ollama import with_standard_names
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError

SPARE = np.zeros(4, np.float32)


class Rewritten:
    """A tiny F32 model's keys and tensors, to be changed and written again."""

    def __init__(self, folder, name):
        write_without_torch(folder, CONFIGS[name])
        self.original = converted(folder)
        file = open_gguf(self.original)
        self.keys = dict(file.metadata)
        self.tensors = {name: file.read(name).view("f4").reshape(info.shape) for name, info in file.tensors.items()}

    def layers_with(self, name):
        return [full.removesuffix(name) for full in self.tensors if full.endswith(f".{name}")]

    def rename(self, old, new):
        self.keys = {key.replace(old, new): value for key, value in self.keys.items()}
        self.tensors = {name.replace(old, new): values for name, values in self.tensors.items()}

    def fuse(self, names, fused_name, axis=0):
        for layer in self.layers_with(names[-1]):
            self.tensors[layer + fused_name] = np.concatenate([self.tensors.pop(layer + name) for name in names], axis)

    def write(self):
        path = self.original.with_name("rewritten.gguf")
        keys = dict(self.keys)
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
        for key, value in keys.items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(values))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def logits_of(path):
    model = start_engine(path, threads=1, slots=1, pool_tokens=96, request_tokens=96).model
    model.add_lone_sequence(TOKENS[:80], 0, outputs=16)
    model.forward()
    return model.backend.read(model.logits)


def fused_qkv(model):
    model.fuse(["attn_q.weight", "attn_k.weight", "attn_v.weight"], "attn_qkv.weight")


def fused_experts(model):
    model.fuse(["ffn_gate_exps.weight", "ffn_up_exps.weight"], "ffn_gate_up_exps.weight", axis=1)


def early_delta_net(model):
    for layer in model.layers_with("attn_gate.weight"):
        parts = (
            *np.split(model.tensors.pop(layer + "attn_qkv.weight"), [64, 128]),
            model.tensors.pop(layer + "attn_gate.weight"),
        )
        model.tensors[layer + "ssm_in.weight"] = np.hstack([part.reshape(2, -1, 64) for part in parts]).reshape(-1, 64)


def early_latent_attention(model):
    for layer in model.layers_with("attn_k_b.weight"):
        keys, values = (model.tensors.pop(f"{layer}attn_{kind}_b.weight") for kind in "kv")
        model.tensors[layer + "attn_kv_b.weight"] = np.hstack([keys.swapaxes(1, 2), values]).reshape(-1, 32)
    for name in ("key", "value"):
        model.keys[f"deepseek2.attention.{name}_length"] = model.keys.pop(f"deepseek2.attention.{name}_length_mla")


def with_a_drafting_block(model):
    model.keys |= {"qwen35.block_count": 9, "qwen35.nextn_predict_layers": 1}
    model.keys["qwen35.attention.recurrent_layers"] = [*model.keys["qwen35.attention.recurrent_layers"].tolist(), False]
    model.tensors |= {"blk.8.nextn.eh_proj.weight": SPARE, "blk.8.attn_norm.weight": SPARE}


def ollamas_qwen35(model):
    model.rename("ssm_dt.bias", "ssm_dt")
    del model.keys["qwen35.attention.recurrent_layers"]
    model.keys |= {"qwen35.attention.head_count_kv": [0, 0, 0, 2] * 2, "qwen35.rope.dimension_sections": [3, 3, 2]}
    model.tensors |= {"v.blk.0.attn_q.weight": SPARE, "mtp.fc.weight": SPARE}


def ollamas_gemma3(model):
    model.rename("rope.freq_base_swa", "rope.local.base")
    model.rename("rope.freq_base", "rope.global.freq_base")
    model.rename("rope.local.base", "rope.local.freq_base")
    del model.keys["gemma3.attention.layer_norm_rms_epsilon"]
    model.keys["tokenizer.ggml.tokens"] = [*model.keys["tokenizer.ggml.tokens"], "<image_soft_token>"]


def ollamas_gemma4(model):
    model.rename("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    model.tensors |= {"a.conv1d.0.weight": SPARE, "mm.input_projection.weight": SPARE}


def ollamas_gpt_oss(model):
    del model.keys["gpt-oss.rope.scaling.type"], model.keys["gpt-oss.expert_feed_forward_length"]
    model.keys["general.architecture"] = "gptoss"
    model.rename("gpt-oss.", "gptoss.")
    model.rename("attn_output", "attn_out")
    model.rename("attn_sinks.weight", "attn_sinks")
    model.rename("post_attention_norm", "ffn_norm")


def ollamas_mistral3(model):
    model.rename("attention.temperature_scale", "rope.scaling_beta")
    model.rename("yarn_log_multiplier", "mscale_all_dim")


def ollamas_lfm2(model):
    model.rename("token_embd_norm", "output_norm")
    model.keys["lfm2.feed_forward_length"] = 12288


def ollamas_glm(model):
    del model.keys["deepseek2.expert_gating_func"]
    for name in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        model.keys[name], model.keys[f"{name}_mla"] = model.keys[f"{name}_mla"], model.keys[name]
    model.keys["general.architecture"] = "glm4moelite"
    model.rename("deepseek2.", "glm4moelite.")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen2", fused_qkv),  # whose biases stay apart
        ("qwen3_5", fused_qkv),
        ("gemma4_text", fused_qkv),
        ("qwen3_moe", fused_experts),
        ("qwen3_next", early_delta_net),
        ("deepseek_v2", early_latent_attention),
        ("qwen3_5_text", with_a_drafting_block),
        ("qwen3_5_text", ollamas_qwen35),
        ("gemma3_text", ollamas_gemma3),
        ("gemma4", ollamas_gemma4),
        ("gpt_oss", ollamas_gpt_oss),
        ("ministral3", ollamas_mistral3),
        ("lfm2", ollamas_lfm2),
        ("glm4_moe_lite", ollamas_glm),
    ],
)
def test_another_way_of_storing_a_model_gives_its_logits(tmp_path, name, change):
    model = Rewritten(tmp_path, name)
    change(model)
    expected = logits_of(model.original)
    assert expected.std() > 0.05
    # A matrix that must be transposed becomes F16.
    np.testing.assert_allclose(logits_of(model.write()), expected, atol=1e-4 if change is early_latent_attention else 0)


def test_an_output_bias_is_added_to_the_logits(tmp_path):
    model = Rewritten(tmp_path, "qwen2")
    bias = model.tensors["output.bias"] = np.linspace(-1, 1, 390, dtype=np.float32)
    np.testing.assert_allclose(logits_of(model.write()), logits_of(model.original) + bias, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_5", {"qwen35.ssm.state_size": 48}, "heads of 48"),
        ("qwen3_5", {"qwen35.ssm.conv_kernel": 9}, "conv_kernel is 9"),
        ("gemma4_text", {"gemma4.attention.shared_kv_layers": 4}, "none is of its kind"),
        ("gemma4_text", {"gemma4.attention.key_length": 640}, "key_length is 640"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 4}, "expert_gating_func is 4"),
        ("deepseek_v3", {"deepseek2.expert_group_count": 3}, "3 groups"),
        ("deepseek_v3", {"deepseek2.attention.value_length_mla": 40}, "multiples of 16"),
        ("lfm2", {"lfm2.attention.causal": False}, "not causal"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(tmp_path, name, changes, cause):
    model = Rewritten(tmp_path, name)
    model.keys |= changes
    with pytest.raises(ModelError, match=cause):
        ModelSpec.from_file(open_gguf(model.write()))


def test_a_checkpoints_mxfp4_experts_keep_their_values(tmp_path):
    weights = write_without_torch(tmp_path, CONFIGS["gpt_oss"] | {"num_hidden_layers": 1})
    write_json(
        tmp_path / "config.json",
        CONFIGS["gpt_oss"] | {"num_hidden_layers": 1, "quantization_config": {"quant_method": "mxfp4"}},
    )
    weights = {name: values for name, values in weights.items() if not name.endswith("_proj")}
    rng, expected = np.random.default_rng(0), {}
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])  # E2M1
    for name, (rows, columns) in {"gate_up_proj": (192, 64), "down_proj": (64, 96)}.items():
        codes = rng.integers(0, 16, (6, rows, columns // 32, 32), np.uint8)
        scales = rng.integers(120, 130, codes.shape[:3], np.uint8)
        weights[f"model.layers.0.mlp.experts.{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        weights[f"model.layers.0.mlp.experts.{name}_scales"] = scales
        expected[name] = (levels[codes] * 2.0 ** (scales[..., None] - 127.0)).reshape(6, rows, columns)
    write_safetensors(tmp_path / "model.safetensors", weights, "F32")
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(converted(tmp_path, "Q8_0")).tensors}
    gate_up = expected["gate_up_proj"]
    for name, values in {"gate": gate_up[:, 0::2], "up": gate_up[:, 1::2], "down": expected["down_proj"]}.items():
        tensor = written[f"blk.0.ffn_{name}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        np.testing.assert_array_equal(gguf.quants.dequantize(tensor.data, tensor.tensor_type), values)


@pytest.mark.parametrize(("architecture", "scaling"), [("mistral3", ""), ("mistral3", "default"), ("deepseek2", "")])
def test_ollamas_names_for_no_rope_scaling_mean_none(architecture, scaling):
    key = f"{architecture}.rope.scaling.type"
    assert key not in with_standard_names({"general.architecture": architecture, key: scaling}, {})[0]
    assert with_standard_names({"general.architecture": architecture, key: "yarn"}, {})[0][key] == "yarn"


@pytest.mark.parametrize(("last_token", "pretokenizer"), [("<|eot_id|>", "llama-bpe"), ("other", None)])
def test_ollamas_llama_3_gets_the_pretokenizer_that_it_does_not_name(last_token, pretokenizer):
    keys = {"general.architecture": "llama", "tokenizer.ggml.tokens": ["a"] * 128_009 + [last_token]}
    assert with_standard_names(keys, {})[0].get("tokenizer.ggml.pre") == pretokenizer


def test_ollamas_qwen_2_5_vl_is_read_as_qwen2vl():
    keys, _ = with_standard_names({"general.architecture": "qwen25vl", "qwen25vl.block_count": 3}, {})
    assert keys == {"general.architecture": "qwen2vl", "qwen2vl.block_count": 3}
