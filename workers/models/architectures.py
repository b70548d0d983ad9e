"""The table of architectures: how each differs from a plain llama, in ways that its GGUF files do not fully state.

A new architecture that needs no new operation is one more entry in `ARCHITECTURES`.
"""

from treadle.workers.models.families.architecture import EVERY_LAYER, Architecture

# M-RoPE gives a text token the same position on every axis, so for text the vision models use plain RoPE.
ARCHITECTURES = {
    "llama": Architecture(rope_style="norm", sliding_window_period=EVERY_LAYER),
    "smollm3": Architecture(rope_style="norm", no_rope_period=4),
    "qwen2": Architecture(),
    "qwen2vl": Architecture(),
    "qwen3": Architecture(has_qk_norms=True),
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
}
