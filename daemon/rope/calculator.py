"""The RoPE calculator: what the formulas give for a context, and what a setting is good for. No model is loaded."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.workers.models.rope import RopeOptions, RopeSettings
from treadle.workers.models.rope_resolution import AUTOMATIC_METHOD, resolve_rope
from treadle.workers.models.rope_scaling import ContextExtension, context_extensions

MAX_COHERENT_FACTOR = 4  # times a model's context
ENOUGH_CONTEXT_SHARE = 0.99  # people round the numbers in a setting


@dataclass(frozen=True, slots=True)
class RopeModelInfo:
    """All that RoPE needs to know of a model."""

    declared: RopeOptions  # the options that the model's file declares
    context_tokens: int
    rotary_dim: int  # how many of a head's values are rotated
    has_freq_factors: bool = False  # its file brings a factor for each frequency, as Llama 3.1's does
    architecture: str = "ARCHITECTURE"  # the prefix of the model's keys in a GGUF file

    def settings(self, flags: RopeOptions, tokens: int = 0) -> RopeSettings:
        """The settings that the model would run with under these flags, if asked for a context of `tokens`."""
        return resolve_rope(flags, self.declared, self.context_tokens, self.rotary_dim, tokens)

    @property
    def native_settings(self) -> RopeSettings:
        """The settings that the model runs with when no flag is given."""
        return self.settings(RopeOptions())

    @property
    def native_scaling(self) -> ContextExtension:
        """`native_settings` in the form of a scaling method, so that it can be listed beside the other methods."""
        native = self.native_settings
        return ContextExtension("own", native.freq_base, native.freq_scale, native.scaling == "yarn")

    def scaling_methods(self, tokens: int) -> list[ContextExtension]:
        """What each scaling method gives for a context of `tokens`."""
        native = self.native_settings
        is_yarn = native.scaling == "yarn"
        return context_extensions(
            native.freq_base, self.rotary_dim, native.context_tokens, tokens, native.freq_scale, is_yarn
        )

    def flags_for(self, scaling: ContextExtension) -> RopeOptions:
        """The flags that give a scaling. The scale is relative to the model's context with no scaling at all."""
        native = self.native_settings
        unscaled_tokens = native.orig_tokens if native.ext_factor else round(native.context_tokens * native.freq_scale)
        is_yarn = scaling.is_yarn and scaling.freq_scale != 1
        return RopeOptions("yarn" if is_yarn else "linear", scaling.freq_base, scaling.freq_scale, unscaled_tokens)


class _Recommendation(NamedTuple):
    """The scaling method to start with, if any is needed, and why."""

    method: str | None
    advice: str


def describe_scaling(model: RopeModelInfo, scaling: ContextExtension, tokens: int) -> dict[str, Any]:
    """A scaling's entry in the report, with the flags that give it on each server. KoboldCpp has no flags for YaRN."""
    base = f"{scaling.freq_base:.7g}"
    scale = f"{scaling.freq_scale:.7g}"
    choices = model.flags_for(scaling)
    is_yarn = choices.scaling == "yarn"
    rope_flags = f"--rope-freq-base {base} --rope-freq-scale {scale}"
    if is_yarn:
        rope_flags += f" --rope-scaling yarn --yarn-orig-ctx {choices.orig_tokens}"
    elif scaling.freq_scale != 1 or model.native_scaling.is_yarn:
        rope_flags += " --rope-scaling linear"
    llama_server_flags = f"-c {tokens} {rope_flags}"
    # llama-server caps a slot at the file's context, and of the methods only YaRN raises that cap.
    if tokens > model.context_tokens and not is_yarn:
        llama_server_flags += f" --override-kv {model.architecture}.context_length=int:{tokens}"
    return {
        "name": scaling.name,
        "freq_base": scaling.freq_base,
        "freq_scale": scaling.freq_scale,
        "yarn": is_yarn,
        "flags": {
            "treadle": f"--request-ctx {tokens} {rope_flags}",
            "llama-server": llama_server_flags,
            "koboldcpp": None if is_yarn else f"--contextsize {tokens} --ropeconfig {scale} {base}",
        },
    }


def advise(model: RopeModelInfo, tokens: int | None, given: RopeOptions) -> dict[str, Any]:
    """The calculator's report: the methods for a context of `tokens`, one to start with, and a verdict on `given`."""
    native = model.native_settings
    advice: list[str] = []
    report: dict[str, Any] = {
        "trained_ctx": native.context_tokens,
        "base": native.freq_base,
        "scale": native.freq_scale,
        "head_dim": model.rotary_dim,
        "ctx": tokens,
        "methods": [],
        "recommended": None,
        "advice": advice,
    }
    if native.freq_scale != 1:
        advice.append(
            f"The model was tuned with a {native.scaling} scale of {native.freq_scale:g}, which Treadle applies by "
            "itself. The settings here include it."
        )
    if model.has_freq_factors:
        advice.append("Its file has a factor for each frequency. They stay in force under any setting.")
    if tokens:
        report["methods"] = [describe_scaling(model, scaling, tokens) for scaling in model.scaling_methods(tokens)]
        recommendation = _recommend(native, tokens)
        report["recommended"] = recommendation.method
        advice.append(recommendation.advice)
    if given != RopeOptions():
        covered_tokens = model.settings(given).context_tokens
        report["setting_ctx"] = covered_tokens
        advice.append(_judge_setting(covered_tokens, tokens))
    return report


def _recommend(native: RopeSettings, tokens: int) -> _Recommendation:
    if tokens <= native.context_tokens:
        advice = f"The model already covers {native.context_tokens:,} tokens. Give no RoPE flag: it would cost quality."
        return _Recommendation(None, advice)
    if native.freq_scale != 1:
        method = native.scaling
        reason = "since the model already knows that kind of scaling"
    else:
        method = AUTOMATIC_METHOD
        reason = "which needs no fine-tuning"
    factor = tokens / native.context_tokens
    advice = f"For {_in_words(factor)} the model's context, start with {method}, {reason}."
    if factor > MAX_COHERENT_FACTOR:
        advice += f" Few models stay coherent beyond {MAX_COHERENT_FACTOR} times their context without fine-tuning."
    return _Recommendation(method, f"{advice} --tune measures the best setting.")


def _in_words(factor: float) -> str:
    """A factor above 1, as the words that stand before "the model's context"."""
    if factor < 1.01:
        return "a little more than"
    return f"{factor:.3g} times" if factor < 100 else f"{factor:,.0f} times"


def _judge_setting(covered_tokens: int, wanted_tokens: int | None) -> str:
    verdict = f"The setting that you gave is good for about {covered_tokens:,} tokens"
    if not wanted_tokens:
        return f"{verdict}."
    if covered_tokens >= ENOUGH_CONTEXT_SHARE * wanted_tokens:
        return f"{verdict}, which is enough."
    return f"{verdict}, short of {wanted_tokens:,}."
