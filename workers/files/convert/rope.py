"""Converts a checkpoint's RoPE settings to GGUF's keys, and to the tensors of factors that stand for some scalings."""

from collections.abc import Callable
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.convert.config import (
    MAX_CONTEXT_TOKENS,
    HfConfig,
    inexpressible_error,
    read_positive,
    read_size,
)
from treadle.workers.files.convert.model_types import HfModelType
from treadle.workers.files.gguf import own_keys

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_TOP_LEVEL_SETTINGS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
_NON_SCALING_SETTINGS = ("rope_theta", "partial_rotary_factor", "mrope_section")
# Dynamic scaling does nothing within the stated context.
_UNSCALED_TYPES = ("default", "dynamic", "mrope")


class ConvertedRope(NamedTuple):
    """The GGUF keys and tensors that state a checkpoint's RoPE, or only its scaling."""

    # Without the architecture's prefix. A scaling's converter leaves out `rope.scaling.` too.
    keys: dict[str, Any]
    tensors: dict[str, NDArray[Any]]  # each [rotary_dim / 2]


def convert_rope(config: HfConfig, model_type: HfModelType, head_dim: int) -> ConvertedRope:
    """The keys and tensors that state the checkpoint's RoPE. It raises as the functions of config.py do."""
    rope = _gather_settings(config)
    scaling_type = _scaling_type(rope)
    # "proportional" RoPE spans the whole head, and stops its slower pairs.
    rotary_factor = 1 if scaling_type == "proportional" else read_positive(rope, "partial_rotary_factor", default=1)
    if rotary_factor > 1 or (rotary_factor < 1 and not model_type.allows_partial_rope):
        raise inexpressible_error(model_type, f"partial_rotary_factor = {rotary_factor:g}")
    rotary_dim = int(head_dim * rotary_factor)
    base = read_positive(rope, "rope_theta", default=10000)

    keys: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": rotary_dim}
    if "rope_local_base_freq" in model_type.defaults:
        keys["rope.freq_base_swa"] = _sliding_window_base(config, model_type)
    if model_type.mrope_sections:
        keys["rope.dimension_sections"] = _mrope_sections(rope, model_type, rotary_dim)
    if model_type.architecture == "mistral3":
        keys["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
        keys["rope.scaling.original_context_length"] = _original_context_and_factor(rope)[0]

    if "longrope" in model_type.rope_scalings and scaling_type in ("su", "yarn") and "long_factor" in rope:
        scaling_type = "longrope"  # "su" and "yarn" were LongRoPE's first names.
    if scaling_type in _UNSCALED_TYPES:
        return ConvertedRope(keys, {})
    if scaling_type not in model_type.rope_scalings:
        known = ", ".join(model_type.rope_scalings)
        raise inexpressible_error(model_type, f"the RoPE scaling {scaling_type!r:.80}", f"only {known}")
    scaling = _SCALING_CONVERTERS[scaling_type](rope, base, rotary_dim)
    keys |= {f"rope.scaling.{key}": value for key, value in scaling.keys.items()}
    if scaling_type == "yarn" and not rope.get("truncate", True):
        keys[own_keys.ROUNDS_YARN_RAMP] = False
    if scaling_type == "yarn" and rope.get("mscale_all_dim") and model_type.architecture in ("mistral3", "deepseek2"):
        keys |= _log_multiplier_keys(rope, model_type, keys.get("rope.scaling.attn_factor", 1.0))
    return ConvertedRope(keys, scaling.tensors)


def _log_multiplier_keys(rope: HfConfig, model_type: HfModelType, attn_factor: float) -> dict[str, Any]:
    """State `mscale_all_dim` by the key that these architectures' readers expect.

    They divide YaRN's gain by a term of their own when they see it, so `attn_factor` is raised by as much.
    """
    mscale_all_dim = read_positive(rope, "mscale_all_dim")
    is_deepseek = model_type.architecture == "deepseek2"
    divisor = 1 + 0.1 * (1 if is_deepseek else mscale_all_dim) * log(_original_context_and_factor(rope)[1])
    return {
        "rope.scaling.yarn_log_multiplier": mscale_all_dim / 10 if is_deepseek else mscale_all_dim,
        "rope.scaling.attn_factor": attn_factor * divisor,
    }


def _gather_settings(config: HfConfig) -> HfConfig:
    """The RoPE settings of the layers with full attention, from wherever config.json has them."""
    # transformers 5 gathers everything in rope_parameters, with a set for each type of layer in Gemma 3.
    all_parameters = config.get("rope_parameters", {})
    parameters = all_parameters.get("full_attention", all_parameters)
    if rope_scaling := config.get("rope_scaling"):  # It replaces rope_parameters' scaling, however each names its type.
        parameters = {key: parameters[key] for key in _NON_SCALING_SETTINGS if key in parameters} | rope_scaling
    rope = {key: config[key] for key in _TOP_LEVEL_SETTINGS if key in config}
    rope |= {key: value for key, value in parameters.items() if value is not None}
    if _ORIGINAL_CONTEXT in config:
        rope[_ORIGINAL_CONTEXT] = config[_ORIGINAL_CONTEXT]
    rope.setdefault(_ORIGINAL_CONTEXT, rope.get("max_position_embeddings"))
    return rope


def _sliding_window_base(config: HfConfig, model_type: HfModelType) -> float:
    """The frequency base of the layers with a sliding window, for a model in which they have their own."""
    parameters = config.get("rope_parameters", {}).get("sliding_attention") or {}
    if _scaling_type(parameters) not in _UNSCALED_TYPES:
        raise inexpressible_error(model_type, "RoPE scaling in sliding_attention layers")
    return read_positive(parameters, "rope_theta", default=read_positive(config, "rope_local_base_freq"))


def _mrope_sections(rope: HfConfig, model_type: HfModelType, rotary_dim: int) -> list[int]:
    """How many pairs M-RoPE rotates by time, height and width. GGUF has a fourth section, which is empty."""
    sections = list(rope.get("mrope_section", model_type.mrope_sections))
    are_counts = all(type(section) is int and section >= 0 for section in sections)
    if len(sections) != 3 or not are_counts or 2 * sum(sections) != rotary_dim:
        raise ValueError(f"mrope_section should be three integers that add up to {rotary_dim // 2}")
    return [*sections, 0]


def _scaling_type(rope: HfConfig) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _original_context_and_factor(rope: HfConfig) -> tuple[int, float]:
    """The context in tokens before scaling, and how many times longer it is made."""
    original_tokens = read_size(rope, _ORIGINAL_CONTEXT, limit=MAX_CONTEXT_TOKENS)
    scaled_tokens = rope.get("max_position_embeddings", original_tokens)
    return original_tokens, read_positive(rope, "factor", default=scaled_tokens / original_tokens)


def _convert_linear(rope: HfConfig, base: float, rotary_dim: int) -> ConvertedRope:
    return ConvertedRope({"type": "linear", "factor": read_positive(rope, "factor")}, {})


def _convert_yarn(rope: HfConfig, base: float, rotary_dim: int) -> ConvertedRope:
    original_tokens, factor = _original_context_and_factor(rope)
    if factor < 1:
        raise ValueError("GGUF cannot express YaRN with a factor below 1")
    keys: dict[str, Any] = {"type": "yarn", "factor": factor, "original_context_length": original_tokens}
    keys |= {f"yarn_{name}": read_positive(rope, name) for name in ("beta_fast", "beta_slow") if rope.get(name)}

    def gain(mscale: float = 1) -> float:
        return 1 + 0.1 * mscale * log(factor)

    # GGUF's attn_factor multiplies YaRN's own gain, which transformers' settings replace.
    if "attention_factor" in rope:
        keys["attn_factor"] = read_positive(rope, "attention_factor") / gain()
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = gain(read_positive(rope, "mscale")) / gain(read_positive(rope, "mscale_all_dim"))
        keys["attn_factor"] = attention_factor / gain()
    return ConvertedRope(keys, {})


def _convert_llama3(rope: HfConfig, base: float, rotary_dim: int) -> ConvertedRope:
    """Llama 3's scaling, as a divisor for each pair's frequency.

    Pairs that rotate often within the original context are left alone, and the slowest are slowed by the factor.
    """
    original_tokens, factor = _original_context_and_factor(rope)
    wavelengths = 2 * np.pi * base ** (np.arange(0, rotary_dim, 2) / rotary_dim)
    rotations = original_tokens / wavelengths
    blended_range = [read_positive(rope, "low_freq_factor"), read_positive(rope, "high_freq_factor")]
    unscaled_share = np.interp(rotations, blended_range, [0.0, 1.0])
    divisors = 1 / (unscaled_share + (1 - unscaled_share) / factor)
    return ConvertedRope({}, {"rope_freqs.weight": divisors.astype(np.float32)})


def _convert_longrope(rope: HfConfig, base: float, rotary_dim: int) -> ConvertedRope:
    original_tokens, factor = _original_context_and_factor(rope)
    tensors = {}
    for name in ("long", "short"):
        factors = np.array(rope[f"{name}_factor"], np.float32)
        if factors.shape != (rotary_dim // 2,) or not (factors > 0).all():
            raise ValueError(f"{name}_factor should be {rotary_dim // 2} numbers above 0")
        tensors[f"rope_factors_{name}.weight"] = factors
    default_gain = sqrt(1 + log(max(factor, 1)) / log(max(original_tokens, 2)))
    gain = read_positive(rope, "attention_factor", default=default_gain)
    return ConvertedRope({"type": "longrope", "original_context_length": original_tokens, "attn_factor": gain}, tensors)


def _convert_proportional(rope: HfConfig, base: float, rotary_dim: int) -> ConvertedRope:
    """Gemma 4's RoPE, as divisors so large that the slower pairs do not turn."""
    turning_pairs = int(read_positive(rope, "partial_rotary_factor", default=1) * rotary_dim // 2)
    factor = read_positive(rope, "factor", default=1)
    divisors = np.where(np.arange(rotary_dim // 2) < turning_pairs, factor, 1e30)
    return ConvertedRope({}, {"rope_freqs.weight": divisors.astype(np.float32)})


_SCALING_CONVERTERS: dict[str, Callable[[HfConfig, float, int], ConvertedRope]] = {
    "linear": _convert_linear,
    "yarn": _convert_yarn,
    "llama3": _convert_llama3,
    "longrope": _convert_longrope,
    "proportional": _convert_proportional,
}
