"""The table of architectures: how each differs from a plain llama, in ways that its GGUF files do not fully state.

A new architecture that needs no new operation is one more entry in `ARCHITECTURES`.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from treadle.kernels.backend import Activation
from treadle.kernels.tensors import MAX_EXPERTS, MAX_EXPERTS_PER_TOKEN
from treadle.workers.models.keys import ArchitectureKeys
from treadle.workers.protocol.errors import ModelError

EVERY_LAYER = 0  # as a `sliding_window_period`: no layer has full attention
DEFAULT_ROPE_BASE = 10_000.0


@dataclass(frozen=True, slots=True)
class Architecture:
    """What all models of one architecture have in common. For the numbers, 0 is off.

    Biases and experts are not here, since any architecture has them if its file does.
    """

    # "neox" pairs each value with the one half a head away, and "norm" with its neighbour.
    rope_style: Literal["norm", "neox"] = "neox"
    no_rope_period: int = 0  # the last layer of each period has no RoPE
    context_includes_rope_scale: bool = False  # its context_length already counts its RoPE scale
    has_qk_norms: bool = False
    has_post_norms: bool = False  # on what attention and the feed-forward block add to the residual
    activation: Activation = "silu"
    scales_embedding: bool = False  # by the square root of the hidden size
    # The model with this many layers (Gemma's 27B) scales attention by hidden_size / heads, and not by head_dim.
    hidden_size_scale_layers: int = 0

    # The last layer of each period has full attention. None ignores the file's window, unless it gives a pattern too.
    sliding_window_period: int | None = None
    sliding_window_rope_base: float = 0.0  # the layers with a window use this RoPE base, unscaled

    # Defaults, for a file that does not give these values.
    sliding_window_tokens: int = 0
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0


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
        activation="gelu",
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
        activation="gelu",
        scales_embedding=True,
        hidden_size_scale_layers=62,
        sliding_window_period=6,
        sliding_window_rope_base=10_000.0,
    ),
}


@dataclass(frozen=True, slots=True)
class ModelTraits:
    """One model's optional features, from its file's keys and its architecture's defaults. For numbers, 0 is off."""

    sliding_windows: tuple[int, ...] = ()  # in tokens, for each layer; or empty
    sliding_window_rope_base: float = 0.0
    attention_scale: float = 0.0  # instead of 1 / sqrt(head_dim)
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    experts: int = 0
    used_experts: int = 0  # by each token


def read_traits(keys: ArchitectureKeys, layer_count: int, hidden_size_per_head: float) -> ModelTraits:
    """Read a model's traits. Raises ModelError for a feature that is not supported."""
    family = ARCHITECTURES[keys.architecture]
    if not keys.file.flag(keys.full_name("attention.causal"), True):
        raise ModelError(f"{keys.file.path}: attention that is not causal is not supported")
    experts = _expert_count(keys, family)
    sliding_window_rope_base = _sliding_window_rope_base(keys, family)
    sliding_windows = _sliding_windows(keys, family, layer_count)

    attention_scale = keys.non_negative("attention.scale")
    if not attention_scale:
        attention_scale = hidden_size_per_head**-0.5 if layer_count == family.hidden_size_scale_layers else 0
    attention_softcap = family.attention_softcap
    if attention_softcap:  # An architecture with no default soft cap ignores the key.
        attention_softcap = keys.non_negative("attn_logit_softcapping", attention_softcap)
    return ModelTraits(
        sliding_windows=sliding_windows,
        sliding_window_rope_base=sliding_window_rope_base,
        attention_scale=attention_scale,
        attention_softcap=attention_softcap,
        logit_softcap=keys.non_negative("final_logit_softcapping", family.logit_softcap),
        experts=experts,
        used_experts=keys.integer("expert_used_count", maximum=min(experts, MAX_EXPERTS_PER_TOKEN)) if experts else 0,
    )


def _expert_count(keys: ArchitectureKeys, family: Architecture) -> int:
    experts = keys.integer("expert_count", default=0, minimum=0, maximum=MAX_EXPERTS)
    if experts and keys.non_negative("expert_weights_scale") not in (0, 1):
        raise ModelError(f"{keys.file.path}: {keys.full_name('expert_weights_scale')} is not supported")
    if experts and family.has_post_norms:
        raise ModelError(f"{keys.file.path}: experts are not supported in a {keys.architecture} model")
    return experts


def _sliding_window_rope_base(keys: ArchitectureKeys, family: Architecture) -> float:
    """Return the RoPE base of the layers with a window, or 0 if they use the other layers' RoPE and its scaling."""
    base = keys.non_negative("rope.freq_base_swa", family.sliding_window_rope_base)
    if not family.sliding_window_rope_base and base == keys.non_negative("rope.freq_base", DEFAULT_ROPE_BASE):
        return 0
    return base


def _sliding_windows(keys: ArchitectureKeys, family: Architecture, layer_count: int) -> tuple[int, ...]:
    """Return each layer's window in tokens. The file's pattern is either a period, or a flag for each layer."""
    pattern_name = "attention.sliding_window_pattern"
    if family.sliding_window_period is None and not keys.has(pattern_name):
        return ()
    window = keys.integer("attention.sliding_window", default=family.sliding_window_tokens, minimum=0, maximum=2**63)
    pattern_key = keys.full_name(pattern_name)
    pattern = keys.file.metadata.get(pattern_key)
    if isinstance(pattern, np.ndarray):
        if len(pattern) != layer_count:
            raise ModelError(f"{keys.file.path}: {pattern_key} has {len(pattern)} values for {layer_count} layers")
        return tuple(window if has_window else 0 for has_window in pattern.tolist())
    period = keys.integer(pattern_name, default=family.sliding_window_period, minimum=0)
    if period == EVERY_LAYER:
        return (window,) * layer_count
    return tuple(0 if (layer + 1) % period == 0 else window for layer in range(layer_count))
