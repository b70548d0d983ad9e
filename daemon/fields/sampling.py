"""The request fields that set sampling parameters. Most are generated from the declarations in `SamplingParams`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator, create_model

from treadle.daemon.fields.json_body import Json, with_whole_characters
from treadle.daemon.fields.logit_bias import TokenBias, bias_as_json, read_logit_bias, read_token_bans
from treadle.daemon.fields.model import Merged, Neutral, RequestFields, spelt
from treadle.daemon.fields.sampler_order import read_kobold_order, read_sampler_names
from treadle.daemon.fields.types import flag, integer, number, read_strings, strings
from treadle.workers.protocol.sampling_params import SAMPLING_PARAMS, SamplingParams

MAX_BREAKERS = 128
MAX_BREAKER_CHARACTERS = 64
MAX_PHRASES = 4096
MAX_PHRASE_CHARACTERS = 256
RANDOM_SEED = -1

# Spellings that only front ends use.
_FRONT_END_ALIASES = {"ignore_eos": ("use_default_badwordsids",), "repeat_last_n": ("repetition_penalty_range",)}
# For each parameter with several spellings, the values that switch it off.
_IS_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    "seed": lambda seed: seed == RANDOM_SEED,
    "top_n_sigma": lambda deviations: deviations <= 0,
    "typical_p": lambda mass: mass >= 1,
    "tfs_z": lambda share: share >= 1,
    "mirostat": lambda version: version == 0,
    "repeat_penalty": lambda penalty: penalty == 1,
    "repeat_last_n": lambda tokens: tokens == 0,
    "cfg_scale": lambda scale: scale == 1,
    "ignore_eos": lambda ignores: not ignores,
}


@dataclass(frozen=True, slots=True)
class SamplingOverrides:
    """The sampling parameters that a request, the server's flags or a model's file sets. The rest are left alone.

    Biases are apart from `params`, since they may name text, which takes a tokenizer to resolve.
    """

    params: Mapping[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`, with checked values
    logit_bias: tuple[TokenBias, ...] = ()
    token_bans: tuple[TokenBias, ...] = ()
    more_banned_strings: tuple[str, ...] = ()  # these join `banned_strings`, and do not replace them
    negative_prompt: str | None = None


class _OtherSamplingFields(RequestFields):
    """The sampling fields that do not simply set the parameter of their name."""

    logit_bias: Annotated[tuple[TokenBias, ...], PlainValidator(read_logit_bias)] = ()
    sampler_order: Annotated[tuple[str, ...] | None, PlainValidator(read_kobold_order)] = None
    banned_tokens: Annotated[
        tuple[str, ...], strings(MAX_PHRASES, MAX_PHRASE_CHARACTERS), spelt("banned_tokens", "bad_words"), Merged
    ] = ()
    custom_token_bans: Annotated[tuple[TokenBias, ...], PlainValidator(read_token_bans)] = ()
    negative_prompt: str | None = None

    def overrides(self) -> SamplingOverrides:
        params = {name: getattr(self, name) for name in self.model_fields_set & _PLAIN_PARAMS}
        if self.sampler_order:
            params.setdefault("samplers", self.sampler_order)
        return SamplingOverrides(
            params, self.logit_bias, self.custom_token_bans, self.banned_tokens, self.negative_prompt
        )


def describe_sampling(sampling: SamplingParams) -> Json:
    """The parameters as a request would give them."""
    biases = tuple(bias_as_json(token, bias) for token, bias in sampling.logit_bias)
    return {name: getattr(sampling, name) for name in SAMPLING_PARAMS} | {"logit_bias": biases}


def param_annotation(name: str) -> list[Any]:
    """The pydantic annotations that read one field of `SamplingParams`, under any spelling."""
    info = SAMPLING_PARAMS[name]
    default = getattr(SamplingParams(), name)
    if name == "seed":
        return [integer(-(2**63), 2**64 - 1), AfterValidator(_unsigned_seed)]
    if name == "samplers":
        return [PlainValidator(read_sampler_names)]
    if name == "dry_sequence_breakers":
        return [PlainValidator(_read_breakers)]
    if name == "banned_strings":
        return [strings(MAX_PHRASES, MAX_PHRASE_CHARACTERS)]
    if isinstance(default, bool):
        return [flag()]
    return [integer(info.low, info.high) if isinstance(default, int) else number(info.low, info.high)]


def _param_field(name: str) -> Any:
    """The definition of a parameter's field, for `create_model`. It has no default: the server's flags come first."""
    annotations = param_annotation(name)
    if aliases := SAMPLING_PARAMS[name].aliases + _FRONT_END_ALIASES.get(name, ()):
        annotations += [spelt(name, *aliases), Neutral(_IS_NEUTRAL[name])]
    return Annotated[Any, *annotations], None


def _unsigned_seed(seed: int) -> int:
    """OpenAI's seeds are signed. llama-server's are 32 bits unsigned, so it reports its -1 as 2**32 - 1."""
    return RANDOM_SEED if seed in (RANDOM_SEED, 2**32 - 1) else seed % 2**64


def _read_breakers(value: Any) -> tuple[str, ...]:
    is_list_in_string = isinstance(value, str) and (value == "[]" or value.startswith('["'))  # as SillyTavern sends
    if is_list_in_string:
        try:
            value = with_whole_characters(json.loads(value))
        except (ValueError, RecursionError):
            raise ValueError("must be a list of strings") from None
    return read_strings(value, MAX_BREAKERS, MAX_BREAKER_CHARACTERS)


_PLAIN_PARAMS = SAMPLING_PARAMS.keys() - {"logit_bias"}
_PARAM_FIELDS: dict[str, Any] = {name: _param_field(name) for name in SAMPLING_PARAMS if name in _PLAIN_PARAMS}

SamplingFields = create_model("SamplingFields", __base__=_OtherSamplingFields, **_PARAM_FIELDS)
