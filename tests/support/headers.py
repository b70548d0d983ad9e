"""Headers of models of real sizes, with no file behind them."""

from math import prod
from pathlib import Path

import gguf
import numpy as np

from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.files.gguf.model_file import ModelFile


def header_of(architecture, keys, shapes, format_of):
    """`keys` lack their prefix, and `shapes` are by tensor name. `format_of` gives each matrix's type from its name."""
    tensors = {}
    for name, shape in shapes.items():
        type_name = format_of(name) if len(shape) > 1 and "conv" not in name else "F32"
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
        tensors[name] = TensorInfo(name, type_name, shape, prod(shape) // block_weights * block_bytes, Path(), 0)
    metadata = {
        f"{architecture}.{key}": np.array(value) if isinstance(value, list) else value for key, value in keys.items()
    }
    metadata["general.architecture"] = architecture
    metadata["tokenizer.ggml.tokens"] = [""] * shapes["token_embd.weight"][0]
    return ModelFile(Path("header.gguf"), 0, metadata, tensors)


def llama_header(layers, width, inner, heads, kv_heads, vocab, context, format_of, tied, experts=0, rope_base=1e4):
    """With `experts`, a token uses two of them."""
    kv_width = width // heads * kv_heads
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    layer_shapes = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (kv_width, width)),
        **dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], (*stack, inner, width)),
        f"ffn_down{suffix}": (*stack, width, inner),
        **({"ffn_gate_inp": (experts, width)} if experts else {}),
    }
    shapes = {f"blk.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in layer_shapes.items()}
    shapes |= dict.fromkeys(["token_embd.weight"] if tied else ["token_embd.weight", "output.weight"], (vocab, width))
    shapes["output_norm.weight"] = (width,)
    keys = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": rope_base,
        **({"expert_count": experts, "expert_used_count": 2} if experts else {}),
    }
    return header_of("llama", keys, shapes, format_of)
