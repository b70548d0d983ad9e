"""Features of other servers that Treadle lacks. Ignoring one would give an answer that looks right and is not.

Front ends send all of them with every request, so each is accepted at the values that switch it off.
"""

from collections.abc import Callable
from typing import Any

from treadle.daemon.api.fields import BadValueError, Field, Reader, anything, flag, integer, number, text


def lacking(name: str, feature: str, read: Reader = anything, off: Callable[[Any], bool] | None = None) -> Field:
    """By default a feature is off at any empty value: 0, false, "", [] or {}."""

    def refuse(value: Any) -> None:
        value = read(value)
        if not (off(value) if off else not value):
            raise BadValueError(f"asks for {feature}, which Treadle does not support")

    return Field(name, refuse)


def _each(names: str, feature: str, read: Reader = anything, off: Callable[[Any], bool] | None = None) -> list[Field]:
    # Not aliases: one spelling that is off must not hide another that is on.
    return [lacking(name, feature, read, off) for name in names.split()]


LACKING = (
    *_each("n n_cmpl best_of", "several answers", integer(1), lambda count: count == 1),
    *_each("tools functions", "tool calls"),
    *_each("tool_choice function_call", "tool calls", off=lambda choice: choice in ("none", "auto", "")),
    lacking("grammar", "a grammar"),
    lacking("json_schema", "structured output"),
    lacking("response_format", "structured output", off=lambda form: form in ({}, {"type": "text"})),
    lacking("echo", "the prompt to be echoed", flag),
    lacking("suffix", "infill", text),
    lacking("modalities", "output other than text", off=lambda kinds: kinds in ([], ["text"])),
    *_each("audio image_data images", "images or audio"),
    lacking("chat_template_kwargs", "template variables"),
    lacking("continue_final_message", "a message to be continued", flag),
    lacking("lora", "an adapter"),
    *_each("mirostat mirostat_mode", "Mirostat sampling", integer()),
    *_each("typical_p typical", "typical sampling", number(), lambda mass: mass >= 1),
    *_each("tfs tfs_z", "tail-free sampling", number(), lambda mass: mass >= 1),
    lacking("top_a", "top-a sampling", number(), lambda share: share <= 0),
    *_each("top_n_sigma nsigma", "top-n-sigma sampling", number(), lambda sigmas: sigmas <= 0),
    lacking("xtc_probability", "XTC sampling", number(), lambda chance: chance <= 0),
    lacking("dynatemp_range", "dynamic temperature", number(), lambda spread: spread <= 0),
    lacking("smoothing_factor", "smoothing", number(), lambda factor: factor <= 0),
    lacking("adaptive_target", "adaptive-p sampling", number(), lambda target: target < 0),
    lacking("min_keep", "a least number of candidates", integer(), lambda count: count <= 1),
    lacking("min_tokens", "a least number of tokens", integer(), lambda count: count <= 0),
    lacking("guidance_scale", "guidance", number(), lambda scale: scale == 1),
    *_each("banned_tokens banned_strings custom_token_bans", "bans other than logit_bias"),
    lacking("post_sampling_probs", "probabilities after sampling", flag),
    lacking("n_indent", "a least indentation", integer(), lambda columns: columns <= 0),
    lacking("t_max_predict_ms", "a time limit", number(), lambda milliseconds: milliseconds <= 0),
    lacking("response_fields", "a choice of reply fields"),
)
