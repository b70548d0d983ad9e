"""The table of architectures: how each differs from a plain llama, which its file does not say or says in part."""

from dataclasses import dataclass

import numpy as np

from treadle.kernels.backend import MAX_EXPERTS, MAX_USED_EXPERTS, Activation
from treadle.workers.models.keys import Keys
from treadle.workers.protocol.errors import ModelError

EVERY_LAYER = 0  # as a period of windows


@dataclass(frozen=True, slots=True)
class Architecture:
    """Biases and experts are not here, since any architecture has them if its file does."""

    halves: bool = True  # RoPE pairs each value with the one half a head away, and not with its neighbour
    qk_norms: bool = False
    post_norms: bool = False  # on what attention and the feed-forward block add to the residual
    activation: Activation = "silu"
    scales_embedding: bool = False  # by the root of the width
    window_period: int | None = None  # the last layer of each period sees everything. None ignores a window's key
    window: int = 0  # this and the two caps are for a file that gives none
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    window_rope_base: float = 0.0  # layers with a window turn by this base, unscaled
    states_scaled_context: bool = False  # its context_length already counts its RoPE scale
    unturned_period: int = 0  # the last layer of each period has no RoPE
    wide_scale_layers: int = 0  # the model of this depth scales attention by width / heads, not by the head's size


# M-RoPE gives a text token the same position in every stream, so for text it is plain RoPE.
ARCHITECTURES = {
    "llama": Architecture(halves=False, window_period=EVERY_LAYER),
    "smollm3": Architecture(halves=False, unturned_period=4),
    "qwen2": Architecture(),
    "qwen2vl": Architecture(),
    "qwen3": Architecture(qk_norms=True),
    "qwen3vl": Architecture(qk_norms=True),
    "qwen3moe": Architecture(qk_norms=True),
    "phi3": Architecture(window_period=EVERY_LAYER),
    "gemma2": Architecture(
        post_norms=True,
        activation="gelu",
        scales_embedding=True,
        window_period=2,
        window=4096,
        attention_cap=50.0,
        logit_cap=30.0,
        wide_scale_layers=46,
    ),
    "gemma3": Architecture(
        qk_norms=True,
        post_norms=True,
        activation="gelu",
        scales_embedding=True,
        window_period=6,
        window_rope_base=10_000.0,
        states_scaled_context=True,
        wide_scale_layers=62,
    ),
}


@dataclass(frozen=True, slots=True)
class Traits:
    """What one file's keys make of its architecture. For the numbers, 0 is off."""

    windows: tuple[int, ...] = ()  # for each layer, or empty
    window_rope_base: float = 0.0
    attention_scale: float = 0.0  # in place of the head's size to the power of -1/2
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    experts: int = 0
    used_experts: int = 0


def read_traits(keys: Keys, layers: int, width_per_head: float) -> Traits:
    row = ARCHITECTURES[keys.prefix]
    if not keys.file.flag(f"{keys.prefix}.attention.causal", True):
        raise ModelError(f"{keys.file.path}: attention that is not causal is not supported")
    experts = keys.count("expert_count", 0, MAX_EXPERTS, least=0)
    if experts and keys.unless_zero("expert_weights_scale") not in (0, 1):
        raise ModelError(f"{keys.file.path}: {keys.prefix}.expert_weights_scale is not supported")
    if experts and row.post_norms:
        raise ModelError(f"{keys.file.path}: experts are not supported in a {keys.prefix} model")
    window_rope_base = keys.unless_zero("rope.freq_base_swa", row.window_rope_base)
    if not row.window_rope_base and window_rope_base == keys.unless_zero("rope.freq_base", 10_000.0):
        window_rope_base = 0  # Such layers follow the others, through any scaling too.
    wide_scale = width_per_head**-0.5 if layers == row.wide_scale_layers else 0
    return Traits(
        windows=_windows(keys, row, layers),
        window_rope_base=window_rope_base,
        attention_scale=keys.unless_zero("attention.scale") or wide_scale,
        attention_cap=keys.unless_zero("attn_logit_softcapping", row.attention_cap) if row.attention_cap else 0,
        logit_cap=keys.unless_zero("final_logit_softcapping", row.logit_cap),
        experts=experts,
        used_experts=experts and keys.count("expert_used_count", most=min(experts, MAX_USED_EXPERTS)),
    )


def _windows(keys: Keys, row: Architecture, layers: int) -> tuple[int, ...]:
    name = "attention.sliding_window_pattern"
    if row.window_period is None and not keys.has(name):
        return ()
    window = keys.count("attention.sliding_window", row.window, 2**63, least=0)
    pattern = keys.file.metadata.get(f"{keys.prefix}.{name}")
    if isinstance(pattern, np.ndarray):
        if len(pattern) != layers:
            raise ModelError(f"{keys.file.path}: {keys.prefix}.{name} has {len(pattern)} values for {layers} layers")
        return tuple(window if has_window else 0 for has_window in pattern.tolist())
    period = keys.count(name, row.window_period, least=0)
    return tuple(window if period == EVERY_LAYER or (layer + 1) % period else 0 for layer in range(layers))
