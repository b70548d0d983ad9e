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
    shapes = _shapes([layer_shapes] * layers, vocab, width, tied)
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


def _shapes(layer_shapes, vocab, width, tied):
    """A model's shapes, from each layer's by their names. A name with no suffix of its own gets ".weight"."""
    shapes = {"token_embd.weight": (vocab, width), "output_norm.weight": (width,)}
    if not tied:
        shapes["output.weight"] = (vocab, width)
    for layer, own in enumerate(layer_shapes):
        for name, shape in own.items():
            shapes[f"blk.{layer}.{name}" + ("" if name.endswith((".bias", "ssm_a")) else ".weight")] = shape
    return shapes


def _common_keys(layers, width, heads, kv_heads, head_dim):
    return {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _attention_shapes(width, q_size, kv_size):
    return {
        "attn_norm": (width,),
        "attn_q": (q_size, width),
        **dict.fromkeys(["attn_k", "attn_v"], (kv_size, width)),
        "attn_output": (width, q_size),
        "post_attention_norm": (width,),
    }


def _gated_shapes(width, inner, suffix="", *stack):
    into = dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], (*stack, inner, width))
    return into | {f"ffn_down{suffix}": (*stack, width, inner)}


def qwen35_header(layers, width, heads, kv_heads, value_heads, vocab, format_of, inner, experts=0):
    """Qwen 3.5's shape. With `experts`, a token uses eight, and the embeddings are not tied."""
    value_size = 128 * value_heads
    channels = 2 * 16 * 128 + value_size
    delta_net = {
        **dict.fromkeys(["attn_norm", "post_attention_norm"], (width,)),
        "attn_qkv": (channels, width),
        "attn_gate": (value_size, width),
        "ssm_conv1d": (channels, 4),
        **dict.fromkeys(["ssm_alpha", "ssm_beta"], (value_heads, width)),
        **dict.fromkeys(["ssm_a", "ssm_dt.bias"], (value_heads,)),
        "ssm_norm": (128,),
        "ssm_out": (width, value_size),
    }
    attention = _attention_shapes(width, 256 * heads, 256 * kv_heads) | {"attn_q": (512 * heads, width)}
    attention |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (256,))
    keys = _common_keys(layers, width, heads, kv_heads, 256) | {
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_size,
        "full_attention_interval": 4,
    }
    if experts:
        feed_forward = _gated_shapes(width, inner, "_exps", experts) | _gated_shapes(width, inner, "_shexp")
        feed_forward |= {"ffn_gate_inp": (experts, width), "ffn_gate_inp_shexp": (width,)}
        keys |= {"expert_count": experts, "expert_used_count": 8}
        keys |= dict.fromkeys(["expert_feed_forward_length", "expert_shared_feed_forward_length"], inner)
    else:
        feed_forward = _gated_shapes(width, inner)
        keys["feed_forward_length"] = inner
    layer_shapes = [(attention if layer % 4 == 3 else delta_net) | feed_forward for layer in range(layers)]
    shapes = _shapes(layer_shapes, vocab, width, tied=not experts)
    return header_of("qwen35moe" if experts else "qwen35", keys, shapes, format_of)


def gemma4_header(
    layers, period, width, inner, heads, kv_heads, window, vocab, format_of, shared_layers=0, per_layer_size=0
):
    """Gemma 4's dense shape. `kv_heads` is those of the layers with a window, and of the others."""
    has_window = [(layer + 1) % period != 0 for layer in range(layers)]
    widths = [inner * (2 if layer >= layers - shared_layers else 1) for layer in range(layers)]
    layer_kv_heads = [kv_heads[0] if windowed else kv_heads[1] for windowed in has_window]
    layer_shapes = []
    for windowed, own_width, own_kv_heads in zip(has_window, widths, layer_kv_heads, strict=True):
        head_dim = 256 if windowed else 512
        own = _attention_shapes(width, heads * head_dim, own_kv_heads * head_dim) | _gated_shapes(width, own_width)
        own |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_dim,))
        own |= {"ffn_norm": (width,), "post_ffw_norm": (width,), "layer_output_scale": (1,)}
        if per_layer_size:
            own |= {"inp_gate": (per_layer_size, width), "proj": (width, per_layer_size), "post_norm": (width,)}
        layer_shapes.append(own)
    shapes = _shapes(layer_shapes, vocab, width, tied=True) | {"rope_freqs.weight": (256,)}
    if per_layer_size:
        shapes["per_layer_token_embd.weight"] = (vocab, layers * per_layer_size)
        shapes["per_layer_model_proj.weight"] = (layers * per_layer_size, width)
        shapes["per_layer_proj_norm.weight"] = (per_layer_size,)
    keys = _common_keys(layers, width, heads, layer_kv_heads, 512) | {
        "feed_forward_length": widths,
        "embedding_length_per_layer_input": per_layer_size,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": has_window,
        "attention.shared_kv_layers": shared_layers,
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], 256),
        "rope.dimension_count": 512,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    return header_of("gemma4", keys, shapes, format_of)


def gpt_oss_header(layers, experts, vocab, format_of):
    width = 2880
    own = _attention_shapes(width, 64 * 64, 8 * 64) | _gated_shapes(width, width, "_exps", experts)
    own["ffn_gate_inp"] = (experts, width)
    own |= {f"{name}.bias": shape[:-1] for name, shape in own.items() if len(shape) > 1}
    own["attn_sinks"] = (64,)
    keys = _common_keys(layers, width, 64, 8, 64) | {
        **dict.fromkeys(["feed_forward_length", "expert_feed_forward_length"], width),
        "expert_count": experts,
        "expert_used_count": 4,
        "attention.sliding_window": 128,
        "rope.freq_base": 150_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    return header_of("gpt-oss", keys, _shapes([own] * layers, vocab, width, tied=False), format_of)
