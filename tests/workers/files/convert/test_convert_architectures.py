"""What the converter writes and refuses for each model type. test_transformer.py checks that the results are right."""

import copy
import random
import re
import tracemalloc

import gguf
import numpy as np
import pytest
import tokenizers

from tests.support.architectures import CONFIGS, converted, write_without_torch
from tests.support.checkpoints import write_json
from treadle.workers.files.convert import converter
from treadle.workers.files.convert.layout import read_layout
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.tokenizer import Tokenizer


def layout_of(folder, settings):
    write_json(folder / "config.json", settings)
    return read_layout(folder)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_tensor_has_a_name_that_the_gguf_package_lists_for_its_architecture(tmp_path, name):
    layout = layout_of(tmp_path, CONFIGS[name])
    [architecture] = [
        member for member, text in gguf.MODEL_ARCH_NAMES.items() if text == layout.model_type.architecture
    ]
    known = {gguf.TENSOR_NAMES[tensor].format(bid=n) for tensor in gguf.MODEL_TENSORS[architecture] for n in range(8)}
    assert {
        re.sub(r"\.(weight|bias|scale)$", "", name)
        for name in (*layout.computed_tensors, *(tensor.name for tensor in layout.tensors))
    } <= known


def test_experts_are_stacked_a_few_rows_at_a_time_and_their_router_stays_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(converter, "_CHUNK_VALUES", 4096)
    weights = write_without_torch(tmp_path, CONFIGS["qwen3_moe"] | {"num_experts": 64, "moe_intermediate_size": 128})
    tracemalloc.start()
    try:
        path = converted(tmp_path, "F16")
        assert tracemalloc.get_traced_memory()[1] < 64 * 128 * 64 * 2  # less than one stack
    finally:
        tracemalloc.stop()
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    stack = [weights[f"model.layers.1.mlp.experts.{number}.down_proj.weight"] for number in range(64)]
    np.testing.assert_array_equal(written["blk.1.ffn_down_exps.weight"], np.array(stack, "f2"))
    np.testing.assert_array_equal(written["blk.1.ffn_gate_inp.weight"], weights["model.layers.1.mlp.gate.weight"])


def test_a_published_gemma3_config_leaves_most_to_the_defaults(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    layout = layout_of(tmp_path, {"model_type": "gemma3", "text_config": text})
    expected = {"vocab_size": 262208, "context_length": 131072, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    expected |= {"attention.head_count": 8, "attention.head_count_kv": 4, "attention.key_length": 256}
    assert {key: layout.metadata[key] for key in expected} == expected
    assert layout.tensors[-1].name == "output_norm.weight"


def test_a_null_window_is_none_and_an_absent_one_is_the_default(tmp_path):
    absent = {key: value for key, value in CONFIGS["mistral"].items() if key != "sliding_window"}
    assert layout_of(tmp_path, absent).metadata["attention.sliding_window"] == 4096
    assert "attention.sliding_window" not in layout_of(tmp_path, absent | {"sliding_window": None}).metadata


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen2", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 0.5}}, "factor below 1"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen2", {"rope_scaling": CONFIGS["llama-llama3"]["rope_scaling"]}, "'llama3'"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "sliding_attention"),
        ("phi3", {"partial_rotary_factor": 1.0}, "long_factor"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layer_interval"),
        ("smollm3", {"no_rope_layers": [1] * 5}, "no_rope_layers"),
        ("smollm3", {"sliding_window": 8, "layer_types": ["sliding_attention"] * 5}, "layer_types"),
        ("qwen3_next", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "model_type"),
        ("qwen2_vl", {"rope_scaling": {"mrope_section": [1, 1, 1]}}, "mrope_section"),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises(ModelError, match=rf"config\.json: .*{cause}"):
        layout_of(tmp_path, CONFIGS[name] | changes)


def test_a_wild_config_is_read_or_refused_in_one_line(tmp_path):
    rng, refused = random.Random(0), 0
    wild = [None, 0, -1, 1, 3, 10**400, 1e-320, float("nan"), True, "a\nb", [], [[]], [1, 2, 3], {}, {"type": []}]
    for _ in range(600):
        place = settings = copy.deepcopy(rng.choice(list(CONFIGS.values())))
        while isinstance(place[key := rng.choice(list(place))], dict) and rng.random() < 0.8:
            place = place[key]
        place[rng.choice([key, key, key, "rope_parameters", "layer_types", "text_config"])] = rng.choice(wild)
        try:
            layout_of(tmp_path, settings)
        except ModelError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 0 < refused < 600


def test_a_tokenizer_like_gemmas_keeps_its_ids_and_its_runs_of_spaces(tmp_path):
    write_without_torch(tmp_path, CONFIGS["gemma2"])
    tokens = ["<pad>", "<bos>", "<eos>", "<unk>", "<end_of_turn>", "<unused0>", "▁▁", "\n", "▁", "a", "b", "▁a", "ab"]
    ids = {text: id for id, text in enumerate(tokens + [f"<0x{byte:02X}>" for byte in range(256)])}
    merges = [("▁", "▁"), ("▁", "a"), ("a", "b")]
    original = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    original.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    original.add_special_tokens(tokens[:5])
    original.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in tokens[5:8]])
    original.post_processor = tokenizers.processors.TemplateProcessing("B $A E", special_tokens=[("B", 1), ("E", 2)])
    original.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {})
    write_json(tmp_path / "chat_template.json", {"chat_template": "the processor's"})
    file = open_gguf(converted(tmp_path))
    tokenizer, text = Tokenizer.from_file(file), "ab a  b\né<end_of_turn>a<unused0>"
    assert tokenizer.encode(text, add_special=True, parse_special=True) == original.encode(text).ids
    assert tokenizer.decode(original.encode(text).ids, special=False) == "ab a  b\néa"
    assert file.text("tokenizer.chat_template") == "the processor's"


@pytest.mark.parametrize(
    ("family", "pattern", "behaviour"),
    [
        (
            "qwen2",
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
            r"\s+(?!\S)|\s+",
            "isolated",
        ),
        (
            "gpt-4o",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
            r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            "removed",
        ),
    ],
)
def test_qwens_and_phi4s_tokenizers_are_recognised_with_their_markup(tmp_path, family, pattern, behaviour):
    write_without_torch(tmp_path, CONFIGS["qwen2"])
    original, steps = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(pattern), behaviour, invert=behaviour == "removed")
    original.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(False, use_regex=False)])
    original.add_tokens(["<|fim_pad|>", "<tool_call>"])
    original.save(str(tmp_path / "tokenizer.json"))
    file = open_gguf(converted(tmp_path))
    assert file.text("tokenizer.ggml.pre") == family
    assert file.numbers("tokenizer.ggml.token_type")[384:388].tolist() == [4, 3, 4, 5]
