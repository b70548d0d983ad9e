import struct

import gguf
import numpy as np
import pytest
import tokenizers

from tests.support.checkpoints import CONFIG, write_checkpoint, write_json, write_safetensors
from tests.support.models import CHATML, shared_data
from tests.support.texts import awkward_texts
from treadle.workers.files.convert import converter
from treadle.workers.files.convert.converter import convert
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.tokenizer import Tokenizer

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def converted(folder, quant="F32"):
    convert(folder, folder / "out.gguf", quant, lambda label, done, total: None)
    return open_gguf(folder / "out.gguf")


def refusal(folder):
    with pytest.raises(ModelError) as caught:
        converted(folder)
    assert "\n" not in str(caught.value)
    assert not list(folder.glob("out.gguf*"))
    return str(caught.value)


@pytest.mark.parametrize(("dtype", "shards"), [("F32", 1), ("F16", 1), ("BF16", 3)])
def test_every_weight_arrives_under_its_standard_name(tmp_path, monkeypatch, dtype, shards):
    monkeypatch.setattr(converter, "_CHUNK_VALUES", 1500)
    weights = write_checkpoint(tmp_path, dtype=dtype, shards=shards)
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(converted(tmp_path).path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    assert len(written) == len(weights)
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight[
                [head + row // 2 + 8 * (row % 2) for head in range(0, len(weight), 16) for row in range(16)]
            ]
        np.testing.assert_array_equal(written[names.get_name(name, [".weight"])], weight)


@pytest.mark.parametrize(
    ("quant", "error"), [("F16", 0), ("bf16", 0), ("Q8_0", 0.25 / 127), ("Q5_0", 0.26 / 16), ("Q4_0", 0.26 / 8)]
)
def test_quantised_weights_are_within_a_step_of_the_originals(tmp_path, quant, error):
    weights = write_checkpoint(tmp_path, intermediate_size=40)
    file = converted(tmp_path, quant)
    values = gguf.quants.dequantize(file.read("blk.1.ffn_up.weight"), gguf.GGMLQuantizationType[quant.upper()])
    np.testing.assert_allclose(values, weights["model.layers.1.mlp.up_proj.weight"].ravel(), rtol=0, atol=error)
    types = [
        file.tensors[f"{name}.weight"].type for name in ("blk.1.ffn_up", "output_norm", "output", "blk.1.ffn_down")
    ]
    assert types == [quant.upper(), "F32", *(["Q8_0", "F16"] if quant[0] == "Q" else [quant.upper()] * 2)]


def test_settings_become_the_standard_keys(tmp_path):
    weights = write_checkpoint(tmp_path, tie_word_embeddings=True, rope_scaling={"type": "linear", "factor": 2})
    tied = weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
    write_safetensors(tmp_path / "model.safetensors", tied, "F32")
    file = converted(tmp_path)
    assert "output.weight" not in file.tensors
    assert file.text("tokenizer.chat_template") == CHATML
    assert [file.integer(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot")] == [1, 2, 0]
    assert [file.integer(f"llama.{key}") for key in ("context_length", "attention.head_count_kv")] == [256, 2]
    assert [file.metadata[f"llama.rope.{key}"] for key in ("freq_base", "scaling.type", "scaling.factor")] == [
        50000,
        "linear",
        2,
    ]


@pytest.mark.tier2
def test_llama3_frequency_factors_agree_with_transformers(tmp_path):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    write_checkpoint(tmp_path, rope_scaling=LLAMA3)
    config = LlamaConfig.from_pretrained(tmp_path)
    for _ in ("as written before transformers 5", "as written now"):
        factors = converted(tmp_path).read("rope_freqs.weight").view(np.float32)
        frequencies = 50000.0 ** -(np.arange(8) / 8) / factors
        np.testing.assert_allclose(frequencies, LlamaRotaryEmbedding(config).inv_freq.numpy(), rtol=1e-5)
        assert 1 < factors[1] < 8
        config.save_pretrained(tmp_path)


def test_a_byte_level_tokenizer_gives_the_same_ids_after_conversion(tmp_path):
    write_checkpoint(tmp_path)
    file, original = converted(tmp_path), tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.from_file(file)
    assert (file.text("tokenizer.ggml.pre"), tokenizer.vocabulary.size) == ("smollm", 390)
    for text in [*awkward_texts(100), "<|im_start|>user<think> the cat"]:
        assert tokenizer.encode(text, add_special=True, parse_special=True) == original.encode(text).ids


def test_llama3s_tokenizer_is_recognised_and_adds_bos(tmp_path):
    write_checkpoint(tmp_path)
    original = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pattern = tokenizers.Regex(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
        r"\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    steps = tokenizers.pre_tokenizers
    original.pre_tokenizer = steps.Sequence([steps.Split(pattern, "isolated"), steps.ByteLevel(False, use_regex=False)])
    original.model.ignore_merges = True
    original.post_processor = tokenizers.processors.TemplateProcessing("B $A", special_tokens=[("B", 1)])
    original.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("newer")
    file = converted(tmp_path)
    assert (file.text("tokenizer.ggml.pre"), file.flag("tokenizer.ggml.add_bos_token")) == ("llama-bpe", True)
    assert file.text("tokenizer.chat_template") == "newer"


def message(number, body):
    return bytes([number << 3 | 2, len(body)]) + body


@pytest.mark.parametrize("form", ["tokenizer.model", "tokenizer.json"])
def test_llama2s_tokenizer_survives_conversion_from_either_form(tmp_path, form):
    source = open_gguf(shared_data("vocabularies") / "llama-spm.gguf")
    tokens, scores, kinds = (source.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    write_checkpoint(tmp_path, vocab_size=32000, hidden_size=32, eos_token_id=2)
    (tmp_path / "tokenizer.json").unlink()
    write_json(tmp_path / "tokenizer_config.json", {"add_bos_token": True})
    if form == "tokenizer.model":
        pieces = [
            message(1, message(1, text.encode()) + struct.pack("<BfBB", 2 << 3 | 5, score, 3 << 3, kind))
            for text, score, kind in zip(tokens, scores, kinds, strict=True)
        ]
        (tmp_path / form).write_bytes(b"".join(pieces) + message(2, bytes([3 << 3, 2])))
    else:
        ids = {text: id for id, text in enumerate(tokens)}
        pairs = [
            (text[:n], text[n:]) for text in tokens for n in range(len(text)) if {text[:n], text[n:]} <= ids.keys()
        ]
        pairs.sort(key=lambda pair: -scores[ids["".join(pair)]])
        original = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, unk_token="<unk>", byte_fallback=True))
        steps = tokenizers.normalizers
        original.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])  # as Llama 2 publishes it
        original.post_processor = tokenizers.processors.TemplateProcessing("B $A", special_tokens=[("B", 1)])
        original.add_special_tokens(tokens[:3])
        original.save(str(tmp_path / form))
    ours, theirs = Tokenizer.from_file(converted(tmp_path)), Tokenizer.from_file(source)
    assert ours.vocabulary.pieces == theirs.vocabulary.pieces
    for text in awkward_texts(200):
        assert (
            len({tuple(tokenizer.encode(text, add_special=True, parse_special=True)) for tokenizer in (ours, theirs)})
            == 1
        )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mpnet"}, "'mpnet' cannot be converted"),
        ({"hidden_size": None}, "lacks the key hidden_size"),
        ({"vocab_size": 10**12}, "vocab_size should be"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "'proportional'"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"num_hidden_layers": 1}, "has the weight 'model.layers.1"),
        ({"intermediate_size": 32}, "has the shape (96, 64)"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, changes, cause):
    write_checkpoint(tmp_path)
    write_json(tmp_path / "config.json", CONFIG | changes)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short: it should have"),
        ("model.safetensors", lambda data: b"<html></html>", "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b"[64]", b"[65]"), "does not match its shape"),
        ("model.safetensors", lambda data: data[:100], "cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "'I32'"),
        ("model.safetensors", lambda data: data.replace(b'"shape"', b'"shope"'), "malformed"),
        ("config.json", lambda data: data[:-1], "config.json cannot be read as JSON"),
        ("tokenizer.json", lambda data: data.replace(b'"Digits"', b'"Punctuation"'), "pre_tokenizer"),
        ("tokenizer.json", lambda data: data.replace(b'"BPE"', b'"WordLevel"'), "only byte-level BPE"),
    ],
)
def test_damaged_and_unsupported_files_are_refused(tmp_path, name, damage, cause):
    write_checkpoint(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("normalizer", "cause"),
    [(message(2, b"rules"), "precompiled_charsmap"), (bytes([4 << 3, 1]), "remove_extra_whitespaces")],
)
def test_a_sentencepiece_model_that_rewrites_text_is_refused(tmp_path, normalizer, cause):
    write_checkpoint(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(message(2, bytes([3 << 3, 2])) + message(3, normalizer))
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    "data", [message(1, message(1, b"the"))[:-1], message(1, message(1, b"\xff")), message(1, b""), b"<html></html>"]
)
def test_a_damaged_sentencepiece_model_is_refused(tmp_path, data):
    write_checkpoint(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(message(2, bytes([3 << 3, 2])) + data)
    assert "cut short or is not a SentencePiece model" in refusal(tmp_path)


def test_an_interrupted_conversion_leaves_nothing(tmp_path):
    write_checkpoint(tmp_path / "in")

    def interrupt(label, done, total):
        assert not (tmp_path / "out.gguf").exists()
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path / "in", tmp_path / "out.gguf", "Q8_0", interrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
