"""llama-server's and KoboldCpp's flags for RoPE and context shift, for every command that loads a model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError, one_of, print_note

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.workers.models.rope import RopeOptions

_flag = partial(FlagInfo, panel="RoPE")
_number_flag = partial(_flag, metavar="N")

ContextShiftFlag = Annotated[bool, _flag(help="When a context fills, drop some of its middle and go on.")]


@dataclass(frozen=True, slots=True)
class _RopeRange:
    """The values that a RoPE flag takes."""

    low: float
    high: float
    unset: float  # the value that llama-server takes to mean unset

    def check(self, value: float | None, flag: str) -> float | None:
        """The value, or None if it is unset."""
        if value is None or value == self.unset:
            return None
        if not self.low <= value <= self.high:
            raise InvalidSettingError(f"{value} is not from {self.low:g} to {self.high:g}", flag)
        return value


_FREQ_BASE = _RopeRange(1.001, 1e30, unset=0)
_FREQ_SCALE = _RopeRange(1e-6, 1e3, unset=0)
_CONTEXT_SCALE = _RopeRange(1e-3, 1e6, unset=0)
_ORIG_CTX = _RopeRange(1, 1 << 24, unset=0)
_EXT_FACTOR = _RopeRange(0, 1, unset=-1)
_ATTN_FACTOR = _RopeRange(1e-3, 1e3, unset=-1)
_BETA = _RopeRange(1e-3, 1e6, unset=-1)


@dataclass(frozen=True)
class RopeFlags:
    """How RoPE is scaled, in place of what the model's file says."""

    rope_scaling: Annotated[str | None, _flag(metavar="NAME", help="none, linear or yarn.")] = None
    rope_freq_base: Annotated[float | None, _number_flag(help="The base of the frequencies.")] = None
    rope_freq_scale: Annotated[
        float | None, _number_flag(help="Multiplies every frequency: 0.5 doubles the context.")
    ] = None
    rope_scale: Annotated[float | None, _number_flag(help="The inverse of --rope-freq-scale.")] = None
    yarn_orig_ctx: Annotated[float | None, _number_flag(help="The context that the model was trained for.")] = None
    yarn_ext_factor: Annotated[
        float | None, _number_flag(help="How much of YaRN's ramp to use: 0 is linear scaling.")
    ] = None
    yarn_attn_factor: Annotated[float | None, _number_flag(help="Multiplies Q and K.")] = None
    yarn_beta_fast: Annotated[float | None, _number_flag(help="Pairs with more turns than this are not scaled.")] = None
    yarn_beta_slow: Annotated[
        float | None, _number_flag(help="Pairs with fewer turns than this are scaled in full.")
    ] = None
    ropeconfig: Annotated[
        tuple[float, float] | None, _flag(metavar="SCALE BASE", help="KoboldCpp's form; a scale of 0 is unset.")
    ] = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        return replace(settings, rope=self.choices())

    def choices(self) -> "RopeOptions":
        """The checked values. Several flags can give the scale or the base, and they must agree."""
        from treadle.workers.models.rope import ROPE_SCALINGS, RopeOptions

        bases = [_FREQ_BASE.check(self.rope_freq_base, "--rope-freq-base")]
        scales = [_FREQ_SCALE.check(self.rope_freq_scale, "--rope-freq-scale")]
        if context_scale := _CONTEXT_SCALE.check(self.rope_scale, "--rope-scale"):
            scales.append(1 / context_scale)
        orig_tokens = _ORIG_CTX.check(self.yarn_orig_ctx, "--yarn-orig-ctx")
        ext_factor = _EXT_FACTOR.check(self.yarn_ext_factor, "--yarn-ext-factor")
        attn_factor = _ATTN_FACTOR.check(self.yarn_attn_factor, "--yarn-attn-factor")
        beta_fast = _BETA.check(self.yarn_beta_fast, "--yarn-beta-fast")
        beta_slow = _BETA.check(self.yarn_beta_slow, "--yarn-beta-slow")
        kobold_scale, kobold_base = self.ropeconfig or (0, 0)
        if kobold_scale:
            scales.append(_FREQ_SCALE.check(kobold_scale, "--ropeconfig"))
            bases.append(_FREQ_BASE.check(kobold_base, "--ropeconfig"))
        freq_scale = _agreed_value(scales, "scales")
        freq_base = _agreed_value(bases, "bases")

        if self.rope_scaling not in (None, *ROPE_SCALINGS):
            raise InvalidSettingError(f"it is {one_of(ROPE_SCALINGS)}, not {self.rope_scaling}", "--rope-scaling")
        if self.rope_scaling == "none" and freq_scale not in (None, 1):
            raise InvalidSettingError("none leaves no room for a scale", "--rope-scaling")
        return RopeOptions(
            self.rope_scaling,
            freq_base,
            freq_scale,
            orig_tokens=None if orig_tokens is None else int(orig_tokens),
            ext_factor=ext_factor,
            attn_factor=attn_factor,
            beta_fast=beta_fast,
            beta_slow=beta_slow,
        )


@dataclass(frozen=True)
class ContextShiftFlags:
    """What happens when a request's context is full."""

    context_shift: ContextShiftFlag = False
    keep: Annotated[int, _number_flag(min=-1, help="Tokens that a shift keeps; -1 is the prompt.")] = 0

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        if self.keep and not self.context_shift:
            print_note("--keep has no effect without --context-shift.")
        defaults = replace(settings.request_defaults, keep_tokens=self.keep)
        return replace(settings, context_shift=self.context_shift, request_defaults=defaults)


def _agreed_value(values: list[float | None], plural_noun: str) -> float | None:
    """The one value among these that is set, if any is."""
    distinct = {value for value in values if value is not None}
    if len(distinct) > 1:
        raise InvalidSettingError(f"the flags give RoPE two different {plural_noun}")
    return distinct.pop() if distinct else None
