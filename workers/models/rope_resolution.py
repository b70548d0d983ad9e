"""The one place where RoPE's settings are decided: a flag, then the file, then the default."""

from dataclasses import fields, replace
from math import ceil, isfinite
from typing import Any

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.architectures import ARCHITECTURES
from treadle.workers.models.keys import ArchitectureKeys
from treadle.workers.models.rope import MAX_CONTEXT_TOKENS, ROPE_SCALINGS, RopeOptions, RopeSettings
from treadle.workers.models.rope_scaling import context_extensions, tokens_covered
from treadle.workers.protocol.errors import ModelError

AUTOMATIC_METHOD = "gradient"  # the method that extends the context of a model that has no RoPE scaling


def read_rope_options(file: ModelFile, architecture: str) -> RopeOptions:
    """Read the RoPE settings that a file declares. It need not be of an architecture that can be served."""

    def number(name: str, above: float = 0) -> float | None:
        key = f"{architecture}.rope.{name}"
        value = file.number(key, None)
        if value is not None and not (isfinite(value) and (value > above or value == 0)):
            raise ModelError(f"{file.path}: {key} is {value}, but must be above {above}")
        return value

    scaling = file.text(f"{architecture}.rope.scaling.type", None)
    if scaling not in (None, "longrope", *ROPE_SCALINGS):
        raise ModelError(f"{file.path}: the RoPE scaling {scaling!r} is not supported")
    # Converters write 0 for unset. Only for ext_factor is it a value.
    freq_base = number("freq_base", above=1) or None
    orig_tokens = number("scaling.original_context_length") or None
    ext_factor = number("scaling.yarn_ext_factor")
    attn_factor = number("scaling.attn_factor") or None
    beta_fast = number("scaling.yarn_beta_fast") or None
    beta_slow = number("scaling.yarn_beta_slow") or None
    factor = number("scaling.factor") or number("scale_linear")  # scale_linear is the old name.

    family = ARCHITECTURES.get(architecture)
    if factor and scaling != "none" and family and family.context_includes_rope_scale:
        scaled_tokens = ArchitectureKeys(file, architecture).integer("context_length", maximum=MAX_CONTEXT_TOKENS)
        orig_tokens = orig_tokens or scaled_tokens / factor
    return RopeOptions(
        scaling="none" if scaling == "longrope" else scaling,  # LongRoPE is all in its tensors of factors.
        freq_base=freq_base,
        freq_scale=1 / factor if factor else None,
        orig_tokens=ceil(orig_tokens) if orig_tokens else None,
        ext_factor=ext_factor,
        attn_factor=attn_factor,
        beta_fast=beta_fast,
        beta_slow=beta_slow,
    )


def resolve_rope(
    flags: RopeOptions, declared: RopeOptions, context_tokens: int, dims: int, wanted_tokens: int = 0
) -> RopeSettings:
    """Decide the settings, and the context that they give a request.

    `context_tokens` is the file's, and `dims` is how many of a head's values rotate. If the settings cover fewer than
    `wanted_tokens`, and no flag has fixed them, they are changed to cover that many.
    """
    settings = _merge(flags, declared, context_tokens)
    without_flags = _merge(RopeOptions(), declared, context_tokens)
    covered_tokens = _covered_tokens(settings, without_flags, context_tokens)
    if wanted_tokens > covered_tokens:
        settings = _extend(settings, flags, dims, covered_tokens, wanted_tokens)
    return replace(settings, context_tokens=min(max(covered_tokens, wanted_tokens), MAX_CONTEXT_TOKENS))


def _merge(flags: RopeOptions, declared: RopeOptions, context_tokens: int) -> RopeSettings:
    """Take each setting from the first source that gives it, and then make the scaling and its numbers agree."""
    by_precedence = {"flag": flags, "file": declared, "default": RopeSettings(orig_tokens=context_tokens)}
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for setting in fields(RopeOptions):
        for source, options in by_precedence.items():
            value = getattr(options, setting.name)
            if value is not None:
                values[setting.name] = value
                sources[setting.name] = source
                break

    # A scale given without a scaling type means linear scaling, and a flag's scale overrules a file's "none".
    scale_overrules_file = sources["scaling"] == "file" and sources["freq_scale"] == "flag"
    if values["scaling"] == "none" and (sources["scaling"] == "default" or scale_overrules_file):
        values["scaling"] = "none" if values["freq_scale"] == 1 else "linear"
        sources["scaling"] = sources["freq_scale"]

    # Any other "none" turns the scale off.
    if values["scaling"] == "none" and values["freq_scale"] != 1:
        values["freq_scale"] = 1.0
        sources["freq_scale"] = sources["scaling"]

    # ext_factor, unless given, is 1 for YaRN and else 0. A flag that turns YaRN off overrules a file's ext_factor.
    is_yarn = values["scaling"] == "yarn"
    scaling_overrules_file = sources["scaling"] == "flag" and sources["ext_factor"] == "file" and not is_yarn
    if sources["ext_factor"] == "default" or scaling_overrules_file:
        values["ext_factor"] = 1.0 if is_yarn else 0.0
        sources["ext_factor"] = "default"
    return RopeSettings(**values, sources=sources)


def _covered_tokens(settings: RopeSettings, without_flags: RopeSettings, context_tokens: int) -> int:
    """Return the context that `settings` are good for, in a model whose own settings are `without_flags`."""
    own_tokens = max(context_tokens, round(without_flags.orig_tokens / without_flags.freq_scale))
    if (
        settings.freq_base == without_flags.freq_base
        and settings.freq_scale == without_flags.freq_scale
        and settings.orig_tokens == without_flags.orig_tokens
    ):
        return own_tokens
    is_yarn = settings.ext_factor != 0
    unscaled_tokens = settings.orig_tokens if is_yarn else max(1, round(own_tokens * without_flags.freq_scale))
    return tokens_covered(without_flags.freq_base, unscaled_tokens, settings.freq_base, settings.freq_scale)


def _extend(
    settings: RopeSettings, flags: RopeOptions, dims: int, covered_tokens: int, wanted_tokens: int
) -> RopeSettings:
    """Change the base or the scale to cover `wanted_tokens`, unless a flag has fixed them. The note says which."""
    note = f"{wanted_tokens:,} tokens are more than the {covered_tokens:,} that the model and its settings cover"
    if flags.freq_base or flags.freq_scale or flags.scaling == "none":
        return replace(settings, note=f"{note}, so long requests may be incoherent")

    extensions = context_extensions(settings.freq_base, dims, covered_tokens, wanted_tokens, settings.freq_scale)
    by_method = {extension.name: extension for extension in extensions}
    if settings.scaling == "none":
        method = AUTOMATIC_METHOD
        reason = "as no flag gives a base or a scale"
        changed_setting = "freq_base"
        settings = replace(settings, freq_base=by_method[method].freq_base)
    else:
        method = settings.scaling
        reason = "which is the scaling in force"
        changed_setting = "freq_scale"
        settings = replace(settings, freq_scale=by_method[method].freq_scale)
    note += f", so it is stretched by the {method} rule, {reason}; `treadle rope --tune` measures a better one"
    return replace(settings, sources=settings.sources | {changed_setting: "automatic"}, note=note)
