"""The RoPE calculator: what the formulas give for a context, and what a setting is good for. No model is loaded."""

from dataclasses import dataclass
from typing import Any

from treadle.workers.models.rope import AUTOMATIC, RopeChoices, RopeSettings, resolve
from treadle.workers.models.rope_scaling import Stretch, stretches


@dataclass(frozen=True, slots=True)
class Subject:
    """A model, as far as RoPE goes."""

    declared: RopeChoices
    context_tokens: int
    dims: int
    has_factors: bool = False  # its file brings a factor for each frequency, as Llama 3.1's does
    architecture: str = "ARCHITECTURE"  # which begins its keys in a GGUF file

    def settings(self, flags: RopeChoices, tokens: int = 0) -> RopeSettings:
        return resolve(flags, self.declared, self.context_tokens, self.dims, tokens)

    @property
    def own(self) -> Stretch:
        own = self.settings(RopeChoices())
        return Stretch("own", own.freq_base, own.freq_scale, own.scaling == "yarn")

    def formulas(self, tokens: int) -> list[Stretch]:
        own = self.settings(RopeChoices())
        return stretches(own.freq_base, self.dims, own.context_tokens, tokens, own.freq_scale, own.scaling == "yarn")

    def choices(self, stretch: Stretch) -> RopeChoices:
        """The flags that give a stretch. Its scale counts from the context that the model has without one."""
        own = self.settings(RopeChoices())
        unscaled_tokens = own.orig_tokens if own.ext_factor else round(own.context_tokens * own.freq_scale)
        is_yarn = stretch.is_yarn and stretch.freq_scale != 1
        return RopeChoices("yarn" if is_yarn else "linear", stretch.freq_base, stretch.freq_scale, unscaled_tokens)


def describe(subject: Subject, stretch: Stretch, tokens: int) -> dict[str, Any]:
    """A setting, with the flags that give it on each server. KoboldCpp has none for YaRN."""
    base, scale = f"{stretch.freq_base:.7g}", f"{stretch.freq_scale:.7g}"
    choices = subject.choices(stretch)
    is_yarn = choices.scaling == "yarn"
    flags = f"--rope-freq-base {base} --rope-freq-scale {scale}"
    if is_yarn:
        flags += f" --rope-scaling yarn --yarn-orig-ctx {choices.orig_tokens}"
    elif stretch.freq_scale != 1 or subject.own.is_yarn:
        flags += " --rope-scaling linear"
    # llama-server caps a slot at the file's context, and of the stretches only YaRN raises that cap.
    is_capped = tokens > subject.context_tokens and not is_yarn
    uncap = f" --override-kv {subject.architecture}.context_length=int:{tokens}" * is_capped
    return {
        "name": stretch.name,
        "freq_base": stretch.freq_base,
        "freq_scale": stretch.freq_scale,
        "yarn": is_yarn,
        "flags": {
            "treadle": f"--request-ctx {tokens} {flags}",
            "llama-server": f"-c {tokens} {flags}{uncap}",
            "koboldcpp": None if is_yarn else f"--contextsize {tokens} --ropeconfig {scale} {base}",
        },
    }


def advise(subject: Subject, tokens: int | None, given: RopeChoices) -> dict[str, Any]:
    own = subject.settings(RopeChoices())
    report: dict[str, Any] = {
        "trained_ctx": own.context_tokens,
        "base": own.freq_base,
        "scale": own.freq_scale,
        "head_dim": subject.dims,
        "ctx": tokens,
        "methods": [describe(subject, each, tokens) for each in subject.formulas(tokens)] if tokens else [],
        "recommended": None,
        "advice": [],
    }
    if own.freq_scale != 1:
        report["advice"].append(
            f"The model was tuned with a {own.scaling} scale of {own.freq_scale:g}, which Treadle applies by itself. "
            "The settings here include it."
        )
    if subject.has_factors:
        report["advice"].append("Its file has a factor for each frequency. They stay in force under any setting.")
    if tokens:
        report["recommended"], words = _recommendation(own, tokens)
        report["advice"].append(words)
    if given != RopeChoices():
        report["setting_ctx"] = covered = subject.settings(given).context_tokens
        verdict = "" if not tokens else ", which is enough" if covered >= 0.99 * tokens else f", short of {tokens:,}"
        report["advice"].append(f"The setting that you gave is good for about {covered:,} tokens{verdict}.")
    return report


def _recommendation(own: RopeSettings, tokens: int) -> tuple[str | None, str]:
    if tokens <= own.context_tokens:
        return (
            None,
            f"The model already covers {own.context_tokens:,} tokens. Give no RoPE flag: it would cost quality.",
        )
    times = tokens / own.context_tokens
    if own.freq_scale != 1:
        name, why = own.scaling, "since the model already knows that kind of scaling"
    else:
        name, why = AUTOMATIC, "which needs no fine-tuning"
    words = f"For {times:.3g} times the model's context, start with {name}, {why}."
    if times > 4:
        words += " Few models stay coherent beyond 4 times their context without fine-tuning."
    return name, f"{words} --tune measures the best setting."
