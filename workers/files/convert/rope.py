"""A checkpoint's RoPE settings as GGUF's keys, and as the tensors of factors that stand for some scalings."""

from collections.abc import Callable
from math import log, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.convert.config import MAX_TOKENS, Config, inexpressible, positive, size
from treadle.workers.files.convert.model_types import ModelType

Converted = tuple[dict[str, Any], dict[str, NDArray[Any]]]  # keys without `ARCH.rope.`, and tensors

_ORIGINAL = "original_max_position_embeddings"
_SHARED = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section")
# Dynamic scaling does nothing within the stated context.
_UNSCALED = ("default", "dynamic", "mrope")


def rope_settings(config: Config, kind: ModelType, head_size: int) -> Converted:
    # transformers 5 gathers everything in rope_parameters, with a set for each type of layer in Gemma 3.
    stated = config.get("rope_parameters", {})
    own = stated.get("full_attention", stated)
    if added := config.get("rope_scaling"):  # It replaces the scaling there, whichever way each spells its type.
        own = {key: own[key] for key in _NOT_SCALING if key in own} | added
    rope = {key: config[key] for key in _SHARED if key in config} | {k: v for k, v in own.items() if v is not None}
    rope[_ORIGINAL] = config.get(_ORIGINAL, rope.get(_ORIGINAL, rope.get("max_position_embeddings")))

    share = positive(rope, "partial_rotary_factor", 1)
    if share > 1 or (share < 1 and not kind.partial_rope):
        raise inexpressible(kind, f"partial_rotary_factor = {share:g}")
    dims = int(head_size * share)
    keys: dict[str, Any] = {"freq_base": positive(rope, "rope_theta", 10000), "dimension_count": dims}
    if "rope_local_base_freq" in kind.defaults:
        local = stated.get("sliding_attention") or {}
        if _scaling(local) not in _UNSCALED:
            raise inexpressible(kind, "RoPE scaling in sliding_attention layers")
        keys["freq_base_swa"] = positive(local, "rope_theta", positive(config, "rope_local_base_freq"))
    if kind.sections:
        sections = list(rope.get("mrope_section", kind.sections))
        if (
            len(sections) != 3
            or any(type(each) is not int or each < 0 for each in sections)
            or 2 * sum(sections) != dims
        ):
            raise ValueError(f"mrope_section should be three integers that add up to {dims // 2}")
        keys["dimension_sections"] = [*sections, 0]

    name = _scaling(rope)
    if "longrope" in kind.scalings and name in ("su", "yarn") and "long_factor" in rope:  # its first names
        name = "longrope"
    if name in _UNSCALED:
        return keys, {}
    if name not in kind.scalings:
        raise inexpressible(kind, f"the RoPE scaling {name!r:.80}", f"only {', '.join(kind.scalings)}")
    scaling, tensors = _SCALINGS[name](rope, keys["freq_base"], dims)
    return keys | {f"scaling.{key}": value for key, value in scaling.items()}, tensors


def _scaling(rope: Config) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _linear(rope: Config, base: float, dims: int) -> Converted:
    return {"type": "linear", "factor": positive(rope, "factor")}, {}


def _yarn(rope: Config, base: float, dims: int) -> Converted:
    original, factor = _stretch(rope)
    if factor < 1 or not rope.get("truncate", True):
        raise ValueError("GGUF cannot express YaRN with a factor below 1 or with truncate = false")
    keys: dict[str, Any] = {"type": "yarn", "factor": factor, "original_context_length": original}
    keys |= {f"yarn_{name}": positive(rope, name) for name in ("beta_fast", "beta_slow") if rope.get(name)}

    def gain(strength: float = 1) -> float:
        return 1 + 0.1 * strength * log(factor)

    # GGUF's attn_factor multiplies YaRN's own gain, which transformers' settings replace.
    if "attention_factor" in rope:
        keys["attn_factor"] = positive(rope, "attention_factor") / gain()
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        keys["attn_factor"] = gain(positive(rope, "mscale")) / gain(positive(rope, "mscale_all_dim")) / gain()
    return keys, {}


def _llama3(rope: Config, base: float, dims: int) -> Converted:
    # Pairs that turn often within the trained context are left alone, and the slowest are slowed by the factor.
    original, factor = _stretch(rope)
    turns = original / (2 * np.pi * base ** (np.arange(0, dims, 2) / dims))
    kept = np.interp(turns, [positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")], [0.0, 1.0])
    return {}, {"rope_freqs.weight": (1 / (kept + (1 - kept) / factor)).astype(np.float32)}


def _longrope(rope: Config, base: float, dims: int) -> Converted:
    original, factor = _stretch(rope)
    tensors = {}
    for name in ("long", "short"):
        factors = tensors[f"rope_factors_{name}.weight"] = np.array(rope[f"{name}_factor"], np.float32)
        if factors.shape != (dims // 2,) or not (factors > 0).all():
            raise ValueError(f"{name}_factor should be {dims // 2} numbers above 0")
    gain = positive(rope, "attention_factor", sqrt(1 + log(max(factor, 1)) / log(max(original, 2))))
    return {"type": "longrope", "original_context_length": original, "attn_factor": gain}, tensors


def _stretch(rope: Config) -> tuple[int, float]:
    """The context before scaling, and how many times longer it is made."""
    original = size(rope, _ORIGINAL, limit=MAX_TOKENS)
    return original, positive(rope, "factor", rope.get("max_position_embeddings", original) / original)


_SCALINGS: dict[str, Callable[[Config, float, int], Converted]] = {
    "linear": _linear,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}
