"""The table of architectures: how each differs from a plain llama, in ways that its GGUF files do not fully state.

A new architecture is one more entry in `ARCHITECTURES`, and a module in families/ if no field describes it.
"""

from dataclasses import replace

from treadle.workers.models.families import deepseek2, gemma4, lfm2, qwen35, standard
from treadle.workers.models.families.architecture import EVERY_LAYER, Architecture

_QWEN35 = Architecture(
    read_layer=qwen35.read_layer,
    read_mtp_layer=standard.read_layer,
    ffn_norm_name="post_attention_norm",
    has_qk_norms=True,
    has_attention_gate=True,
    tiles_key_heads=True,
)
_LFM2 = Architecture(read_layer=lfm2.read_layer, output_norm_name="token_embd_norm", has_qk_norms=True)
_GRANITE = Architecture(rope_style="norm", has_scale_keys=True)

# M-RoPE gives a text token the same position on every axis, so for text the vision models use plain RoPE.
ARCHITECTURES = {
    "llama": Architecture(rope_style="norm", sliding_window_period=EVERY_LAYER),
    "smollm3": Architecture(rope_style="norm", no_rope_period=4),
    "qwen2": Architecture(),
    "qwen2vl": Architecture(),
    "qwen3": Architecture(has_qk_norms=True, ranks_by_yes_and_no=True),
    "qwen3vl": Architecture(has_qk_norms=True),
    "qwen3moe": Architecture(has_qk_norms=True),
    "phi3": Architecture(sliding_window_period=EVERY_LAYER),
    "gemma2": Architecture(
        has_post_norms=True,
        gating="gelu",
        scales_embedding=True,
        hidden_size_scale_layers=46,
        sliding_window_period=2,
        sliding_window_tokens=4096,
        attention_softcap=50.0,
        logit_softcap=30.0,
    ),
    "gemma3": Architecture(
        context_includes_rope_scale=True,
        has_qk_norms=True,
        has_post_norms=True,
        gating="gelu",
        scales_embedding=True,
        hidden_size_scale_layers=62,
        sliding_window_period=6,
        sliding_window_rope_base=10_000.0,
    ),
    "gemma4": Architecture(
        read_layer=gemma4.read_layer,
        gating="gelu",
        scales_embedding=True,
        sliding_window_period=6,
        sliding_window_rope_base=10_000.0,
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3next": replace(_QWEN35, tiles_key_heads=False),
    "gpt-oss": Architecture(
        ffn_norm_name="post_attention_norm", has_attention_sinks=True, gating="clamped_swiglu", sliding_window_period=2
    ),
    "mistral3": Architecture(rope_style="norm", has_query_temperature=True, sliding_window_period=EVERY_LAYER),
    "glm4moe": Architecture(
        read_mtp_layer=standard.read_layer,
        ffn_norm_name="post_attention_norm",
        has_qk_norms=None,
        renormalises_experts=False,
    ),
    "deepseek2": Architecture(
        read_layer=deepseek2.read_layer,
        read_mtp_layer=deepseek2.read_layer,
        rope_style="norm",
        renormalises_experts=False,
    ),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "bert": Architecture(is_encoder=True, has_rope=False, has_gated_feed_forward=False),
    "nomic-bert": Architecture(is_encoder=True),
}
