"""The sampling parameters of a request. Request fields, flags and the console's form are all made from this list."""

from dataclasses import dataclass, field, fields
from typing import Any

DEFAULT_ORDER = (
    "top_k",
    "penalties",
    "dry",
    "top_n_sigma",
    "top_a",
    "tfs_z",
    "typ_p",
    "top_p",
    "min_p",
    "xtc",
    "temperature",
    "adaptive_p",
)


@dataclass(frozen=True, slots=True)
class SamplingParamInfo:
    """The description of one field of `SamplingParams`, for help texts and for checking a value."""

    help: str
    low: float | None = None  # Both bounds are inclusive.
    high: float | None = None
    aliases: tuple[str, ...] = ()  # other servers' names for it


def _param(
    default: Any, help: str, *, low: float | None = None, high: float | None = None, aliases: tuple[str, ...] = ()
) -> Any:
    """A dataclass field that carries its `SamplingParamInfo`."""
    return field(default=default, metadata={"info": SamplingParamInfo(help, low, high, aliases)})


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How a request's tokens are chosen. Each parameter is declared here once, with its default, range and aliases."""

    seed: int = _param(0, "Fixes every random choice", low=0, high=2**64 - 1, aliases=("sampler_seed",))
    samplers: tuple[str, ...] = _param(DEFAULT_ORDER, "The stages to run, in order")
    temperature: float = _param(0.8, "Divides the logits; 0 or less is greedy")
    dynatemp_range: float = _param(0.0, "How far the temperature follows the entropy, either way; 0 is off")
    dynatemp_exponent: float = _param(1.0, "The power of the entropy that it follows", low=0, high=1e3)
    smoothing_factor: float = _param(0.0, "Bends the logits into a parabola below the best; 0 is off", low=0, high=1e3)
    smoothing_curve: float = _param(1.0, "Above 1, makes that a cubic", low=0, high=1e3)
    top_k: int = _param(128, "Keep this many tokens; 0 or less is off")
    top_p: float = _param(0.95, "Keep the likeliest tokens that hold this mass; 1 is off", low=0, high=1)
    min_p: float = _param(0.05, "Keep tokens with this share of the top probability; 0 is off", low=0, high=1)
    top_a: float = _param(0.0, "Keep tokens with this share of the top probability's square; 0 is off")
    top_n_sigma: float = _param(
        -1.0, "Keep logits within this many deviations of the best; 0 or less is off", aliases=("nsigma",)
    )
    typical_p: float = _param(
        1.0, "Keep the most typical tokens that hold this mass; 1 is off", low=0, aliases=("typical",)
    )
    tfs_z: float = _param(1.0, "Tail-free: the share of the curvature to keep; 1 is off", low=0, aliases=("tfs",))
    xtc_probability: float = _param(0.0, "The chance of dropping the likeliest tokens; 0 is off", low=0, high=1)
    xtc_threshold: float = _param(
        0.1, "The probability from which a token is among them; above 0.5 is off", low=0, high=1
    )
    min_keep: int = _param(0, "The fewest tokens that top-p, min-p, typical, tail-free and XTC leave", low=0)
    mirostat: int = _param(
        0, "Mirostat 1 or 2 in place of the cuts; 0 is off", low=0, high=2, aliases=("mirostat_mode",)
    )
    mirostat_tau: float = _param(5.0, "The surprise that it aims at, in bits", low=0, high=1e3)
    mirostat_eta: float = _param(0.1, "Its learning rate", low=0, high=1e3)
    adaptive_target: float = _param(-1.0, "Adaptive-p: the probability to aim at; below 0 is off", high=1)
    adaptive_decay: float = _param(0.9, "How much of its running average it keeps at each token", low=0, high=1)
    repeat_penalty: float = _param(
        1.0,
        "Divides the logits of recent tokens; 1 is off",
        low=1e-3,
        high=1e3,
        aliases=("repetition_penalty", "rep_pen"),
    )
    repeat_last_n: int = _param(
        64, "Tokens that the penalties look back; 0 is off, -1 is all", low=-1, aliases=("rep_pen_range",)
    )
    rep_pen_slope: float = _param(1.0, "The share of that penalty for the older half of those; 0 and 1 are off")
    presence_penalty: float = _param(0.0, "Subtracted from each recent token's logit", low=-1e3, high=1e3)
    frequency_penalty: float = _param(0.0, "Subtracted for each recent use of a token", low=-1e3, high=1e3)
    dry_multiplier: float = _param(0.0, "Penalty for extending a repeated run; 0 is off", low=0, high=1e3)
    dry_base: float = _param(1.75, "Its growth with each further token; below 1 is off", low=0, high=1e3)
    dry_allowed_length: int = _param(2, "The shortest run that is penalised", low=0)
    dry_penalty_last_n: int = _param(-1, "Tokens that DRY looks back; 0 is off, -1 is all", low=-1)
    dry_sequence_breakers: tuple[str, ...] = _param(("\n", ":", '"', "*"), "Strings that end a run")
    logit_bias: tuple[tuple[int, float], ...] = _param((), "Added to logits: distinct ids; -inf bans one")
    banned_strings: tuple[str, ...] = _param((), "Phrases never to write, in any letter case")
    cfg_scale: float = _param(
        1.0, "Guidance away from the negative prompt; 1 is off", low=0, high=1e3, aliases=("guidance_scale",)
    )
    ignore_eos: bool = _param(False, "Ban every token that ends a generation", aliases=("ban_eos_token",))


SAMPLING_PARAMS: dict[str, SamplingParamInfo] = {param.name: param.metadata["info"] for param in fields(SamplingParams)}
