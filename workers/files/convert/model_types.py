"""How each of transformers' model types differs from Llama, and what GGUF calls it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

_SCALINGS = ("linear", "yarn")


@dataclass(frozen=True, slots=True)
class ModelType:
    architecture: str  # GGUF's name
    # What transformers assumes for a key that config.json leaves out, where that is not what it assumes for Llama.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Settings that GGUF has no key for, with the value that the architecture's files imply.
    implied: Mapping[str, Any] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # settings that transformers reads for similar types, and not for this one
    scalings: tuple[str, ...] = _SCALINGS
    # Which layers have the sliding window. "switched" is those that the config picks, if use_sliding_window is set.
    windows: Literal["none", "all", "switched", "periodic"] = "none"
    rotates_neighbours: bool = False  # where transformers rotates value i of a head with value i + half
    biases: tuple[str, ...] = ()  # the matrices that always have one
    optional_biases: tuple[str, ...] = ()  # and those that have one with attention_bias
    head_norms: bool = False
    fused: bool = False  # Q, K and V are one matrix, and gate and up another
    partial_rope: bool = False
    gemma: bool = False  # norms after each block too, all stored less 1; soft caps; a scale for attention
    experts: bool = False
    sections: tuple[int, ...] = ()  # M-RoPE's, unless the config has its own
    multimodal: bool = False  # only the text side is converted


_QKV = ("attn_q", "attn_k", "attn_v")
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA_IMPLIED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}

_LLAMA = ModelType("llama", scalings=(*_SCALINGS, "llama3", "longrope"), rotates_neighbours=True)
_QWEN2_VL = ModelType(
    "qwen2vl",
    _QWEN | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80},
    windows="switched",
    biases=_QKV,
    sections=(16, 24, 24),
    multimodal=True,
)
_GEMMA3 = ModelType(
    "gemma3",
    _GEMMA
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    _GEMMA_IMPLIED | {"attn_logit_softcapping": None},
    windows="periodic",
    head_norms=True,
    gemma=True,
)

MODEL_TYPES = {
    "llama": replace(_LLAMA, optional_biases=(*_QKV, "attn_output")),
    "mistral": replace(_LLAMA, defaults={"max_position_embeddings": 131072, "sliding_window": 4096}, windows="all"),
    "mixtral": replace(
        _LLAMA,
        defaults={"max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
        ignored=("layer_types",),
        windows="all",
        experts=True,
    ),
    "qwen2": ModelType("qwen2", _QWEN, windows="switched", biases=_QKV),
    "qwen3": ModelType("qwen3", _QWEN | {"head_dim": 128}, windows="switched", head_norms=True),
    "qwen3_moe": ModelType(
        "qwen3moe",
        _QWEN | {"num_experts_per_tok": 8, "norm_topk_prob": False},
        {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "use_sliding_window": False},
        head_norms=True,
        experts=True,
    ),
    "gemma2": ModelType(
        "gemma2",
        _GEMMA
        | {"max_position_embeddings": 8192, "sliding_window_pattern": 2}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _GEMMA_IMPLIED | {"tie_word_embeddings": True},
        windows="periodic",
        gemma=True,
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, ignored=("final_logit_softcapping",), multimodal=True),
    "phi3": ModelType(
        "phi3",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        ignored=("layer_types",),
        scalings=("longrope",),
        windows="all",
        fused=True,
        partial_rope=True,
    ),
    "smollm3": ModelType(
        "smollm3",
        {"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
        {"no_rope_layer_interval": 4, "use_sliding_window": False},
        rotates_neighbours=True,
    ),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": ModelType(
        "qwen3vl",
        {"max_position_embeddings": 128000, "rope_theta": 5e5, "head_dim": 128},
        head_norms=True,
        sections=(24, 20, 20),
        multimodal=True,
    ),
}
