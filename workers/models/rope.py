"""The one place where RoPE's settings are decided: a flag, then the file, then the architecture's default."""

from dataclasses import dataclass, field, fields
from math import ceil, floor, isfinite, log, pi
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.kernels.rope import STREAMS, Rope
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.architectures import ARCHITECTURES
from treadle.workers.models.keys import Keys
from treadle.workers.models.rope_scaling import stretches, tokens_covered
from treadle.workers.protocol.errors import ModelError

Mode = Literal["norm", "neox", "multi", "interleaved", "vision"]

SCALINGS = ("none", "linear", "yarn")
MAX_CONTEXT_TOKENS = 1 << 24
AUTOMATIC = "gradient"  # the stretch for a context that nothing else covers

_KEYS = {
    "freq_base": "freq_base",
    "orig_tokens": "scaling.original_context_length",
    "ext_factor": "scaling.yarn_ext_factor",
    "attn_factor": "scaling.attn_factor",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
}


@dataclass(frozen=True, slots=True)
class RopeChoices:
    """What flags or a file say. None is unset, which no number can be mistaken for."""

    scaling: str | None = None
    freq_base: float | None = None
    freq_scale: float | None = None
    orig_tokens: int | None = None
    ext_factor: float | None = None
    attn_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None


@dataclass(frozen=True, slots=True)
class RopeSettings:
    scaling: str = "none"
    freq_base: float = 10000.0
    freq_scale: float = 1.0
    orig_tokens: int = 0  # the context before any scale
    ext_factor: float = 0.0  # how much of YaRN's ramp is used
    attn_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    sources: dict[str, str] = field(default_factory=dict)  # for each of those: flag, file, default or automatic
    context_tokens: int = 0  # what a request may use
    note: str = ""  # why a setting was picked

    def rope(
        self, dims: int, positions: int, mode: Mode = "norm", sections: tuple[int, ...] = (), factors: ArrayLike = 1
    ) -> Rope:
        """`dims` values rotate, or for vision twice as many. `factors` divide each pair's frequency."""
        pairs = np.arange(dims if mode == "vision" else dims // 2)
        streams, exponents = _streams(mode, sections, pairs)
        raw = self.freq_base ** (-2 * exponents / dims) / np.asarray(factors, np.float64)
        unscaled, gain = np.zeros(len(pairs)), self.attn_factor
        if self.ext_factor:
            low, high = (
                max(0, floor(self._pair_turning(self.beta_fast, dims))),
                ceil(self._pair_turning(self.beta_slow, dims)),
            )
            unscaled = self.ext_factor * (1 - np.clip((pairs - low) / max(0.001, min(high, dims - 1) - low), 0, 1))
            gain *= 1 + 0.1 * log(1 / self.freq_scale)
        return Rope(raw * (unscaled + (1 - unscaled) * self.freq_scale), positions, mode != "norm", gain, streams)

    def _pair_turning(self, turns: float, dims: int) -> float:
        """The pair that makes this many turns over the original context."""
        return dims * log(self.orig_tokens / (2 * pi * turns)) / (2 * log(self.freq_base))


def _streams(
    mode: Mode, sections: tuple[int, ...], pairs: NDArray[Any]
) -> tuple[NDArray[np.int32] | None, NDArray[Any]]:
    """Each pair's stream of positions, and its number in the exponent."""
    if mode in ("norm", "neox"):
        return None, pairs
    sizes = np.pad(sections, (0, STREAMS - len(sections)))
    places = pairs % (sizes[:2].sum() if mode == "vision" else sizes.sum())
    if mode == "interleaved":
        return np.where(places < 3 * sizes[places % 3], places % 3, 3).astype(np.int32), pairs
    streams = np.searchsorted(sizes.cumsum(), places, side="right").astype(np.int32)
    return streams, places - sizes[0] * streams if mode == "vision" else pairs


def declared_by(file: ModelFile, architecture: str) -> RopeChoices:
    def number(name: str, least: float = 0) -> float | None:
        value = file.number(f"{architecture}.rope.{name}", None)
        if value is not None and not (isfinite(value) and (value > least or value == 0)):
            raise ModelError(f"{file.path}: {architecture}.rope.{name} is {value}, but must be above {least}")
        return value if name == _KEYS["ext_factor"] else value or None  # Converters write 0 for unset.

    scaling = file.text(f"{architecture}.rope.scaling.type", None)
    if scaling not in (None, "longrope", *SCALINGS):
        raise ModelError(f"{file.path}: the RoPE scaling {scaling!r} is not supported")
    values: dict[str, Any] = {name: number(key, 1 if name == "freq_base" else 0) for name, key in _KEYS.items()}
    factor = number("scaling.factor") or number("scale_linear")  # the second is the first's old name
    if factor and scaling != "none" and (row := ARCHITECTURES.get(architecture)) and row.states_scaled_context:
        scaled_tokens = Keys(file, architecture).count("context_length", most=MAX_CONTEXT_TOKENS)
        values["orig_tokens"] = values["orig_tokens"] or scaled_tokens / factor
    values["orig_tokens"] = values["orig_tokens"] and ceil(values["orig_tokens"])
    # LongRoPE is all in its tensors of factors.
    return RopeChoices("none" if scaling == "longrope" else scaling, freq_scale=factor and 1 / factor, **values)


def resolve(
    flags: RopeChoices, declared: RopeChoices, context_tokens: int, dims: int, wanted_tokens: int = 0
) -> RopeSettings:
    """`context_tokens` is the file's, and `wanted_tokens` what a request must be able to use."""
    values, sources = _merged(flags, declared, context_tokens)
    own, _ = _merged(RopeChoices(), declared, context_tokens)
    own_tokens = max(context_tokens, round(own["orig_tokens"] / own["freq_scale"]))
    unscaled_tokens = values["orig_tokens"] if values["ext_factor"] else max(1, round(own_tokens * own["freq_scale"]))
    covered = tokens_covered(own["freq_base"], unscaled_tokens, values["freq_base"], values["freq_scale"])
    if all(values[name] == own[name] for name in ("freq_base", "freq_scale", "orig_tokens")):
        covered = own_tokens

    note, is_scaled = "", values["scaling"] != "none"
    if wanted_tokens > covered:
        note = f"{wanted_tokens:,} tokens are more than the {covered:,} that the model and its settings cover"
        if flags.freq_base or flags.freq_scale or flags.scaling == "none":
            note += ", so long requests may be incoherent"
        else:
            name, changed = (values["scaling"], "freq_scale") if is_scaled else (AUTOMATIC, "freq_base")
            options = stretches(values["freq_base"], dims, covered, wanted_tokens, values["freq_scale"])
            values[changed] = next(getattr(each, changed) for each in options if each.name == name)
            sources[changed] = "automatic"
            why = "which is the scaling in force" if is_scaled else "as no flag gives a base or a scale"
            note += f", so it is stretched by the {name} rule, {why}; `treadle rope --tune` measures a better one"
    return RopeSettings(
        **values, sources=sources, context_tokens=min(max(covered, wanted_tokens), MAX_CONTEXT_TOKENS), note=note
    )


def _merged(flags: RopeChoices, declared: RopeChoices, context_tokens: int) -> tuple[dict[str, Any], dict[str, str]]:
    defaults, values, sources = RopeSettings(orig_tokens=context_tokens), {}, {}
    for name in (each.name for each in fields(RopeChoices)):
        candidates = zip(("flag", "file", "default"), (flags, declared, defaults), strict=True)
        sources[name], values[name] = next(
            (source, getattr(each, name)) for source, each in candidates if getattr(each, name) is not None
        )
    if values["scaling"] == "none" and (
        sources["scaling"] == "default" or sources["scaling"] != "flag" == sources["freq_scale"]
    ):
        values["scaling"] = "none" if values["freq_scale"] == 1 else "linear"  # A scale alone is a linear one.
        sources["scaling"] = sources["freq_scale"]
    if values["scaling"] == "none" and values["freq_scale"] != 1:
        values["freq_scale"], sources["freq_scale"] = 1.0, sources["scaling"]
    if sources["ext_factor"] == "default" or (
        sources["scaling"] == "flag" != sources["ext_factor"] and values["scaling"] != "yarn"
    ):
        values["ext_factor"], sources["ext_factor"] = float(values["scaling"] == "yarn"), "default"
    return values, sources
