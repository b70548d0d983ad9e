"""Models and data for tests: a tiny random one, a small real one, and the public test files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest

from tests.support.weights import random_blocks

SMOL_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0 to 2, as in SmolLM2; byte b has the id 3 + b
TINY_VOCABULARY_SIZE = 384
_WORDS = (
    "ple as user assistant system Ġthe Ġand Ġof Ġto Ġa Ġin Ġis Ġit one Ġtwo Ġthree Ġfour Ġfive Ġsix Ġseven The Ġold "
    "Ġlight house Ġkeeper Name Ġfruit Ġcat Ġdog Hello Ġworld ing ed er Ġred Ġgreen Ġblue Ġwith Ġthat Ġwas Ġfor Ġyou"
)


def shared_data(name: str) -> Path:
    """A folder of public test files, under $TREADLE_TEST_DATA or else ../shared/data beside the checkout.

    They are not ours to ship, so a test that lacks them skips. In CI it fails instead, if the variable is set or
    ../shared exists: the files are then meant to be there.
    """
    named = os.environ.get("TREADLE_TEST_DATA")
    shared = Path(__file__).resolve().parents[2].parent / "shared"
    folder = (Path(named).resolve() if named else shared / "data") / name
    if not folder.is_dir():
        reason = f"the public test files are not in {folder}; TREADLE_TEST_DATA names the folder that holds {name}/"
        if os.environ.get("CI") and (named or shared.is_dir()):
            pytest.fail(reason)
        pytest.skip(reason)
    return folder


def smol_model(quant: str = "Q8_0") -> Path:
    """SmolLM2-135M-Instruct, downloaded and converted on first use."""
    from treadle.workers.files.sources.resolve import resolve_model

    return resolve_model(None, f"{SMOL_REPO}:{quant}", lambda label, done, total: None)


def tiny_vocabulary() -> tuple[list[str], list[str]]:
    """The tiny model's tokens and merges: the controls, every byte, and the prefixes of some common words."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    tokens = CONTROLS + [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    merges = []
    for word in _WORDS.split():
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens and len(tokens) < TINY_VOCABULARY_SIZE:
                tokens.append(word[:end])
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
    return tokens + [f"Ġw{token}" for token in range(len(tokens), TINY_VOCABULARY_SIZE)], merges


def write_tiny_model(
    path: Path,
    *,
    seed: int = 0,
    quant: str = "F16",
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    kv_heads: int = 2,
    inner: int = 128,
    context: int = 512,
    tied: bool = True,
    metadata: Mapping[str, Any] | None = None,
    tensors_per_part: int = 0,
    architecture: str = "llama",
    experts: int = 0,
) -> Path:
    """Write a random model of any architecture. `metadata` adds or replaces keys, and None removes one.

    A seed gives the same weights, before rounding, in every type that the gguf package can quantise to.
    Any other type gets random blocks.
    With `tensors_per_part` the model is split, and the first part's path is returned.
    """
    tokens, merges = tiny_vocabulary()
    keys = {
        "general.name": "tiny",
        "llama.context_length": context,
        "llama.embedding_length": width,
        "llama.block_count": layers,
        "llama.feed_forward_length": inner,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 10000.0,
        "llama.rope.dimension_count": width // heads,
        "llama.vocab_size": len(tokens),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in CONTROLS else 1 for token in tokens],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
        **({"llama.expert_count": experts, "llama.expert_used_count": 2} if experts else {}),
    }
    keys = {key.replace("llama.", f"{architecture}."): value for key, value in keys.items()} | dict(metadata or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", architecture), split_max_tensors=tensors_per_part)
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    quant_type = gguf.GGMLQuantizationType[quant]
    rng = np.random.default_rng(seed)
    blocks_rng = np.random.default_rng([seed, 1])  # apart, so that a seed gives the same norms in every type

    def matrix(name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        stack = [experts] if name.endswith("_exps") else []
        weight = rng.standard_normal((*stack, rows, columns), np.float32) * np.float32(gain / columns**0.5)
        try:
            blocks = gguf.quants.quantize(weight, quant_type)
        except NotImplementedError:
            blocks = random_blocks(blocks_rng, quant, weight.size // columns, columns).reshape(*stack, rows, -1)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=quant_type)

    def norm(name: str, size: int = width) -> None:
        writer.add_tensor(f"{name}.weight", rng.uniform(0.8, 1.2, size).astype(np.float32))

    def architecture_tensors(block: str) -> None:
        if architecture.startswith("qwen2"):
            for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True):
                writer.add_tensor(f"{block}.attn_{name}.bias", rng.standard_normal(width // heads * count, np.float32))
        if architecture.startswith(("qwen3", "gemma3")):
            norm(f"{block}.attn_q_norm", width // heads)
            norm(f"{block}.attn_k_norm", width // heads)
        if architecture.startswith("gemma"):
            norm(f"{block}.post_attention_norm")
            norm(f"{block}.post_ffw_norm")
        if experts:
            writer.add_tensor(f"{block}.ffn_gate_inp.weight", rng.standard_normal((experts, width), np.float32) / 8)

    suffix = "_exps" if experts else ""
    matrix("token_embd", len(tokens), width, 2.5)  # the gain of the last matrix is the spread of the logits
    for layer in range(layers):
        norm(f"blk.{layer}.attn_norm")
        matrix(f"blk.{layer}.attn_q", width, width, 1.5)
        matrix(f"blk.{layer}.attn_k", width // heads * kv_heads, width, 1.5)
        matrix(f"blk.{layer}.attn_v", width // heads * kv_heads, width)
        # The layers outweigh the embedding, or a tied model would only ever repeat its last token.
        matrix(f"blk.{layer}.attn_output", width, width, 2.0)
        norm(f"blk.{layer}.ffn_norm")
        matrix(f"blk.{layer}.ffn_gate{suffix}", inner, width)
        matrix(f"blk.{layer}.ffn_up{suffix}", inner, width)
        matrix(f"blk.{layer}.ffn_down{suffix}", width, inner, 2.0)
        architecture_tensors(f"blk.{layer}")
    norm("output_norm")
    if not tied:
        matrix("output", len(tokens), width, 2.5)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
