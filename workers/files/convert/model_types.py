"""How each of transformers' model types differs from Llama, and what GGUF calls it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

_COMMON_ROPE_SCALINGS = ("linear", "yarn")


@dataclass(frozen=True, slots=True)
class HfModelType:
    """How to convert the checkpoints of one `model_type`."""

    architecture: str  # GGUF's name
    # What transformers assumes for a key that config.json leaves out, where that is not what it assumes for Llama.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Settings that GGUF has no key for, with the value that the architecture's files imply.
    implied: Mapping[str, Any] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # settings that transformers reads for similar types, and not for this one
    rope_scalings: tuple[str, ...] = _COMMON_ROPE_SCALINGS
    # Which layers have the sliding window. "optional" is the layers that the config picks, if use_sliding_window is
    # set. "periodic" is all but every nth.
    sliding_window_layers: Literal["none", "all", "optional", "periodic"] = "none"
    # The GGUF file rotates neighbouring values of a head, where transformers rotates value i with value i + half.
    has_interleaved_rope: bool = False
    biases: tuple[str, ...] = ()  # the matrices that always have a bias
    optional_biases: tuple[str, ...] = ()  # the matrices that have a bias if attention_bias is set
    has_qk_norm: bool = False
    has_fused_projections: bool = False  # Q, K and V are one matrix, and gate and up another
    allows_partial_rope: bool = False
    is_gemma: bool = False  # norms after each block too; all norms stored minus 1; soft caps; its own attention scale
    has_experts: bool = False
    mrope_sections: tuple[int, ...] = ()  # the default for M-RoPE's mrope_section; empty without M-RoPE
    is_multimodal: bool = False  # only the text side is converted


_QKV = ("attn_q", "attn_k", "attn_v")
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA_DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA_IMPLIED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}

_LLAMA = HfModelType("llama", rope_scalings=(*_COMMON_ROPE_SCALINGS, "llama3", "longrope"), has_interleaved_rope=True)
_QWEN2_VL = HfModelType(
    "qwen2vl",
    defaults=_QWEN_DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80},
    sliding_window_layers="optional",
    biases=_QKV,
    mrope_sections=(16, 24, 24),
    is_multimodal=True,
)
_GEMMA3 = HfModelType(
    "gemma3",
    defaults=_GEMMA_DEFAULTS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    implied=_GEMMA_IMPLIED | {"attn_logit_softcapping": None},
    sliding_window_layers="periodic",
    has_qk_norm=True,
    is_gemma=True,
)

MODEL_TYPES = {
    "llama": replace(_LLAMA, optional_biases=(*_QKV, "attn_output")),
    "mistral": replace(
        _LLAMA, defaults={"max_position_embeddings": 131072, "sliding_window": 4096}, sliding_window_layers="all"
    ),
    "mixtral": replace(
        _LLAMA,
        defaults={"max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
        ignored=("layer_types",),
        sliding_window_layers="all",
        has_experts=True,
    ),
    "qwen2": HfModelType("qwen2", defaults=_QWEN_DEFAULTS, sliding_window_layers="optional", biases=_QKV),
    "qwen3": HfModelType(
        "qwen3", defaults=_QWEN_DEFAULTS | {"head_dim": 128}, sliding_window_layers="optional", has_qk_norm=True
    ),
    "qwen3_moe": HfModelType(
        "qwen3moe",
        defaults=_QWEN_DEFAULTS | {"num_experts_per_tok": 8, "norm_topk_prob": False},
        implied={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "use_sliding_window": False},
        has_qk_norm=True,
        has_experts=True,
    ),
    "gemma2": HfModelType(
        "gemma2",
        defaults=_GEMMA_DEFAULTS
        | {"max_position_embeddings": 8192, "sliding_window_pattern": 2}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        implied=_GEMMA_IMPLIED | {"tie_word_embeddings": True},
        sliding_window_layers="periodic",
        is_gemma=True,
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, ignored=("final_logit_softcapping",), is_multimodal=True),
    "phi3": HfModelType(
        "phi3",
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        ignored=("layer_types",),
        rope_scalings=("longrope",),
        sliding_window_layers="all",
        has_fused_projections=True,
        allows_partial_rope=True,
    ),
    "smollm3": HfModelType(
        "smollm3",
        defaults={"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
        implied={"no_rope_layer_interval": 4, "use_sliding_window": False},
        has_interleaved_rope=True,
    ),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": HfModelType(
        "qwen3vl",
        defaults={"max_position_embeddings": 128000, "rope_theta": 5e5, "head_dim": 128},
        has_qk_norm=True,
        mrope_sections=(24, 20, 20),
        is_multimodal=True,
    ),
}
