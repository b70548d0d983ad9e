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
    honoured: tuple[str, ...] = ()  # settings that are converted for this type, and that most types refuse
    renames: tuple[tuple[str, str], ...] = ()  # patterns in the names of its weights, and Llama's words for them
    ffn_norm_name: str = "ffn_norm"  # in the GGUF file
    output_norm_name: str = "output_norm"
    norm_addend: float = 0  # 1 if its norms are stored minus 1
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
    is_gemma: bool = False  # norms after each block too; soft caps; its own attention scale
    has_experts: bool = False
    has_fused_experts: bool = False  # Its experts are always stacked, and each one's gate and up are read together.
    mrope_sections: tuple[int, ...] = ()  # the default for M-RoPE's mrope_section; empty without M-RoPE
    is_multimodal: bool = False  # projector.py converts its vision tower, if anything does
    text_types: tuple[str, ...] = ()  # It only wraps a language model, which has one of these types.
    is_encoder: bool = False  # families/bert.py converts it, and reads only `implied`, `renames` and the next field
    offsets_positions: bool = False  # Its first position's embedding follows that of its padding token's id.


_QKV = ("attn_q", "attn_k", "attn_v")
_ATTENTION = (*_QKV, "attn_output")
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

_BERT = HfModelType(
    "bert",
    is_encoder=True,
    implied={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
    renames=((r"^(bert|roberta|nomic_bert)\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias")),
)
_NOMIC_BERT = replace(
    _BERT,
    architecture="nomic-bert",
    implied={"hidden_act": "silu", "activation_function": "swiglu", "rotary_emb_fraction": 1, "moe_every_n_layers": 0}
    | dict.fromkeys(["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"], False),
)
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
    norm_addend=1,
    is_gemma=True,
)
_GEMMA4 = HfModelType(
    "gemma4",
    defaults={
        **_GEMMA_DEFAULTS,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "rope_local_base_freq": 1e4,
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    implied={"hidden_activation": "gelu_pytorch_tanh", "rope_scaling": None},
    honoured=("per_layer_config",),
    rope_scalings=("proportional",),
    sliding_window_layers="periodic",
    has_fused_experts=True,
)
_GEMMA4_UNIFIED = replace(
    _GEMMA4,
    defaults={**_GEMMA4.defaults, "max_position_embeddings": 262144, "sliding_window": 1024},
    ignored=("hidden_size_per_layer_input", "enable_moe_block"),
)
_QWEN35 = HfModelType(
    "qwen35",
    defaults={
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    ignored=("sliding_window",),
    ffn_norm_name="post_attention_norm",
    norm_addend=1,
    has_qk_norm=True,
    allows_partial_rope=True,
    mrope_sections=(11, 11, 10),
)
_QWEN35_MOE = replace(_QWEN35, architecture="qwen35moe", has_experts=True)
_V3_ROUTING = {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
_LATENT_DEFAULTS = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64}
_DEEPSEEK_V3 = HfModelType(
    "deepseek2",
    defaults=_LATENT_DEFAULTS
    | _V3_ROUTING
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
    | {"max_position_embeddings": 4096},
    implied={"rope_interleave": True, "sliding_window": None},
    ignored=("mlp_layer_types",),
    has_experts=True,
)
_LFM2 = HfModelType(
    "lfm2",
    defaults={"max_position_embeddings": 128000, "rope_theta": 1e6, "norm_eps": 1e-5, "tie_word_embeddings": True}
    | {"conv_L_cache": 3, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    implied={"conv_bias": False},
    ignored=("sliding_window",),
    renames=(
        (r"\.operator_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.([qk])_layernorm\.", r".\1_norm."),
        (r"\.self_attn\.out_proj\.", ".self_attn.o_proj."),
        (r"\.feed_forward\.", ".mlp."),
        (r"^(model\.)?embedding_norm\.", "model.norm."),
    ),
    output_norm_name="token_embd_norm",
    has_qk_norm=True,
)
_GRANITE = HfModelType("granite", has_interleaved_rope=True, optional_biases=_ATTENTION)
_GRANITE_MOE = replace(
    _GRANITE,
    architecture="granitemoe",
    defaults={"num_experts_per_tok": 2},
    renames=(
        (r"\.mlp\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight", ".mlp.experts.down_proj"),
        (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
    ),
    has_experts=True,
)

MODEL_TYPES = {
    "llama": replace(_LLAMA, honoured=("mlp_bias",), optional_biases=_ATTENTION),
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
        norm_addend=1,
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
    "qwen3_5_text": _QWEN35,
    "qwen3_5": replace(_QWEN35, is_multimodal=True),
    "qwen3_5_moe_text": _QWEN35_MOE,
    "qwen3_5_moe": replace(_QWEN35_MOE, is_multimodal=True),
    "qwen3_next": replace(
        _QWEN35_MOE,
        architecture="qwen3next",
        implied={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        mrope_sections=(),
    ),
    "gemma4_text": _GEMMA4,
    "gemma4": replace(_GEMMA4, is_multimodal=True),
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "gemma4_unified": replace(_GEMMA4_UNIFIED, is_multimodal=True),
    "gpt_oss": HfModelType(
        "gpt-oss",
        defaults={
            "max_position_embeddings": 131072,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "num_experts_per_tok": 4,
            "sliding_window": 128,
            "sliding_window_pattern": 2,
            "rope_theta": 150000.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        implied={"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        sliding_window_layers="periodic",
        biases=_ATTENTION,
        has_experts=True,
        has_fused_experts=True,
    ),
    "ministral3": HfModelType(
        "mistral3",
        defaults={"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5},
        ignored=("layer_types",),
        sliding_window_layers="all",
        has_interleaved_rope=True,
    ),
    "mistral3": HfModelType("mistral3", is_multimodal=True, text_types=("mistral", "ministral3")),
    **dict.fromkeys(["idefics3", "smolvlm"], HfModelType("llama", is_multimodal=True, text_types=("llama",))),
    "glm4_moe": HfModelType(
        "glm4moe",
        defaults=_V3_ROUTING
        | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
        | {"routed_scaling_factor": 1.0, "use_qk_norm": False},
        ignored=("mlp_layer_types",),
        ffn_norm_name="post_attention_norm",
        optional_biases=_QKV,
        allows_partial_rope=True,
        has_experts=True,
    ),
    "deepseek_v2": replace(
        _DEEPSEEK_V3,
        defaults=_LATENT_DEFAULTS
        | {"n_shared_experts": 2, "routed_scaling_factor": 1.0, "first_k_dense_replace": 0, "topk_method": "greedy"},
        implied={"norm_topk_prob": False, "sliding_window": None},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe_lite": replace(
        _DEEPSEEK_V3,
        defaults=_LATENT_DEFAULTS
        | _V3_ROUTING
        | {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "routed_scaling_factor": 1.8},
        ignored=("first_k_dense_replace",),
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        architecture="lfm2moe",
        defaults={**_LFM2.defaults, "num_dense_layers": 2, "num_experts_per_tok": 4},
        implied={"conv_bias": False, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
        has_experts=True,
    ),
    "granite": replace(_GRANITE, honoured=("mlp_bias",)),
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": replace(_GRANITE_MOE, defaults={"num_experts_per_tok": 2, "shared_intermediate_size": 0}),
    "granitemoehybrid": replace(_GRANITE, defaults={"num_local_experts": 8, "shared_intermediate_size": 1024}),
    "bert": _BERT,
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], replace(_BERT, offsets_positions=True)),
    "nomic_bert": _NOMIC_BERT,
}
