"""A tiny random llama checkpoint in transformers' layout, written without torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.models import CHATML, CONTROLS, tiny_vocabulary

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 390,  # a few more rows than tokens, as is common
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": [2, 0],
}


def write_checkpoint(folder: Path, *, shards: int = 1, dtype: str = "F32", **config: Any) -> dict[str, NDArray[Any]]:
    """Write a checkpoint, and return its weights, whose values every `dtype` holds exactly."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | config
    write_json(folder / "config.json", config)
    write_tokenizer(folder)

    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    vocab_size = config["vocab_size"]
    block = {
        "input_layernorm": (hidden_size,),
        "self_attn.q_proj": (hidden_size, hidden_size),
        "self_attn.k_proj": (hidden_size // 2, hidden_size),
        "self_attn.v_proj": (hidden_size // 2, hidden_size),
        "self_attn.o_proj": (hidden_size, hidden_size),
        "post_attention_layernorm": (hidden_size,),
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
    }
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    shapes |= {
        "model.embed_tokens": (vocab_size, hidden_size),
        "model.norm": (hidden_size,),
        "lm_head": (vocab_size, hidden_size),
    }
    rng = np.random.default_rng(0)
    weights = {
        f"{name}.weight": (rng.integers(-64, 64, shape) / 256 + (1 if len(shape) == 1 else 0)).astype(np.float32)
        for name, shape in shapes.items()
    }
    weights = {name: (weight.view("u4") & 0xFFFF0000).view("f4") for name, weight in weights.items()}

    names = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    weight_map = {weight: names[index % shards] for index, weight in enumerate(weights)}
    for name in names:
        write_safetensors(folder / name, {key: weights[key] for key in weights if weight_map[key] == name}, dtype)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return weights


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))


def write_tokenizer(folder: Path) -> None:
    tokens, merges = tiny_vocabulary()
    tokenizer = Tokenizer(
        models.BPE({text: id for id, text in enumerate(tokens)}, [tuple(merge.split()) for merge in merges])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": {"content": "<|im_end|>"}, "chat_template": CHATML})


def write_safetensors(path: Path, weights: dict[str, NDArray[Any]], dtype: str) -> None:
    directory: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, weight in weights.items():
        is_bytes = weight.dtype == np.uint8
        if is_bytes:
            stored = weight
        else:
            stored = {"F32": weight, "F16": weight.astype("f2"), "BF16": (weight.view("u4") >> 16).astype("u2")}[dtype]
        directory[name] = {
            "dtype": "U8" if is_bytes else dtype,
            "shape": weight.shape,
            "data_offsets": [len(data), len(data) + stored.nbytes],
        }
        data += stored.tobytes()
    header = json.dumps(directory).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
