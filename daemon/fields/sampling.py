"""Request fields to a `SamplingParams`. The table is made from the protocol's own declarations."""

import json
import math
import re
import secrets
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from treadle.daemon.fields.model import BadValueError, Field, Reader, flag, integer, number, strings, text
from treadle.daemon.fields.sampler_order import KOBOLD_ORDER, names
from treadle.daemon.http.body import MAX_NUMBER, Json, with_whole_characters
from treadle.daemon.http.errors import FieldError
from treadle.daemon.preprocessing.token_lists import control_ids
from treadle.workers.protocol.sampling_params import SAMPLING_PARAMS, SamplingParams
from treadle.workers.text.tokenizer import Tokenizer

MAX_BIASES = 4096
MAX_BIAS_CHARACTERS = 256
MAX_BREAKERS = 128
MAX_BREAKER_CHARACTERS = 64
MAX_PHRASES = 4096
MAX_PHRASE_CHARACTERS = 256
MAX_PHRASES_CHARACTERS = 1 << 17
RANDOM_SEED_BITS = 48  # few enough to come back intact from a JavaScript client
FRONT_END_ALIASES = {"ignore_eos": ("use_default_badwordsids",), "repeat_last_n": ("repetition_penalty_range",)}
# For each setting with several spellings, the values that switch it off. These yield to another spelling's value.
_IS_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    "seed": lambda seed: seed == -1,
    "top_n_sigma": lambda deviations: deviations <= 0,
    "typical_p": lambda mass: mass >= 1,
    "tfs_z": lambda share: share >= 1,
    "mirostat": lambda version: version == 0,
    "repeat_penalty": lambda penalty: penalty == 1,
    "repeat_last_n": lambda tokens: tokens == 0,
    "cfg_scale": lambda scale: scale == 1,
    "ignore_eos": lambda ignores: not ignores,
}


def _seed(value: Any) -> int:
    seed = integer(-(2**63), 2**64 - 1)(value)
    if seed in (-1, 2**32 - 1):  # llama-server's seeds are unsigned, so it reports its -1 as the second
        return -1
    return seed % 2**64  # OpenAI's seeds are signed


def _breakers(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and (value == "[]" or value.startswith('["')):  # SillyTavern's list in a string
        try:
            value = with_whole_characters(json.loads(value))
        except (ValueError, RecursionError):
            raise BadValueError("must be a list of strings") from None
    return strings(MAX_BREAKERS, MAX_BREAKER_CHARACTERS)(value)


def _biases(value: Any) -> list[tuple[int | str, float]]:
    """An object or a list of pairs, keyed by id or by text, where false is a ban."""
    if not isinstance(value, dict | list) or len(value) > MAX_BIASES:
        raise BadValueError(f"must be an object or a list of pairs, with at most {MAX_BIASES} entries")
    if isinstance(value, dict):
        value = [[int(key) if _is_id(key) else key, bias] for key, bias in value.items()]
    biases: list[tuple[int | str, float]] = []
    for pair in value:
        match pair:
            case [str(target), _] if len(target) > MAX_BIAS_CHARACTERS:
                raise BadValueError(f"may name texts of at most {MAX_BIAS_CHARACTERS} characters")
            case [target, bias]:
                target = target if isinstance(target, str) else integer()(target)
                biases.append((target, -math.inf if bias is False else number()(bias)))
            case _:
                raise BadValueError("must hold pairs of a token and its bias")
    return biases


def _is_id(key: str) -> bool:
    return len(key) <= 30 and key.isascii() and key.removeprefix("-").isdigit()


def _token_bans(value: Any) -> list[tuple[int | str, float]]:
    """KoboldCpp's ids, with commas between them."""
    ids = re.findall(r"[^,\s]+", text(value))
    if len(ids) > MAX_BIASES or not all(map(_is_id, ids)):
        raise BadValueError(f"must be at most {MAX_BIASES} token ids, separated by commas")
    return [(int(id), -math.inf) for id in ids]


def _field(name: str, default: Any) -> Field:
    setting = SAMPLING_PARAMS[name]
    by_name: dict[str, Reader] = {
        "seed": _seed,
        "samplers": names,
        "logit_bias": _biases,
        "dry_sequence_breakers": _breakers,
        "banned_strings": strings(MAX_PHRASES, MAX_PHRASE_CHARACTERS),
    }
    by_type: dict[type, Reader] = {
        bool: flag,
        int: integer(setting.low, setting.high),
        float: number(setting.low, setting.high),
    }
    aliases = setting.aliases + FRONT_END_ALIASES.get(name, ())
    return Field(name, by_name.get(name) or by_type[type(default)], None, aliases, _IS_NEUTRAL.get(name))


# None of these has a default here, since the server's flags come first.
SAMPLING_FIELDS = (
    *(_field(each.name, each.default) for each in fields(SamplingParams)),
    KOBOLD_ORDER,
    Field("banned_tokens", strings(MAX_PHRASES, MAX_PHRASE_CHARACTERS), aliases=("bad_words",), merges=True),
    Field("custom_token_bans", _token_bans),
    Field("negative_prompt", text),
)


def build_sampling(values: Json, defaults: SamplingParams, tokenizer: Tokenizer) -> SamplingParams:
    """What the values leave out comes from `defaults`, as do the biases of tokens that they do not name."""
    given = {name: values[name] for name in SAMPLING_PARAMS if values.get(name) is not None}
    if order := values.get("sampler_order"):
        given.setdefault("samplers", order)
    if more := values.get("banned_tokens"):  # KoboldCpp's and vLLM's names, which may come beside the other
        given["banned_strings"] = (*given.get("banned_strings", defaults.banned_strings), *more)
    if sum(map(len, given.get("banned_strings", ()))) > MAX_PHRASES_CHARACTERS:
        raise FieldError("banned_strings", f"may hold at most {MAX_PHRASES_CHARACTERS} characters in all")
    biases = dict(defaults.logit_bias)
    for field in ("logit_bias", "custom_token_bans"):
        biases |= _token_biases(field, values.get(field) or [], tokenizer)
    banned_controls = control_ids(given.get("banned_strings", ()), tokenizer)
    biases |= dict.fromkeys(banned_controls.values(), -math.inf)
    given["logit_bias"] = tuple(biases.items())
    sampling = replace(defaults, **given)

    banned = {id for id, bias in biases.items() if bias == -math.inf}
    if len(banned.union(tokenizer.vocabulary.end_tokens if sampling.ignore_eos else ())) == tokenizer.vocabulary.size:
        raise FieldError("logit_bias", "bans every token")
    return sampling


def server_sampling(flags: Json, tokenizer: Tokenizer) -> SamplingParams:
    return build_sampling(flags, SamplingParams(seed=-1), tokenizer)


def without_default_top_k(sampling: SamplingParams, values: Json, server_defaults: Json) -> SamplingParams:
    """Top-n-sigma measures the whole vocabulary, so a top-k runs beside it only if somebody asked for one."""
    measures_all = sampling.top_n_sigma > 0 and "top_n_sigma" in sampling.samplers
    is_asked_for = values["top_k"] is not None or "top_k" in server_defaults
    return replace(sampling, top_k=0) if measures_all and not is_asked_for else sampling


def seeded(sampling: SamplingParams) -> SamplingParams:
    """A seed is chosen at the door, so that another worker can take the request over."""
    return replace(sampling, seed=secrets.randbits(RANDOM_SEED_BITS)) if sampling.seed == -1 else sampling


def _token_biases(field: str, biases: list[tuple[int | str, float]], tokenizer: Tokenizer) -> dict[int, float]:
    vocabulary = tokenizer.vocabulary
    sums: dict[int, float] = {}
    for target, bias in biases:
        ids = [target] if isinstance(target, int) else tokenizer.encode(target, add_special=False, parse_special=True)
        for id in ids:
            if not 0 <= id < vocabulary.size:
                raise FieldError(field, f"names token {id}, and ids run from 0 to {vocabulary.size - 1}")
            sums[id] = sums.get(id, 0.0) + bias
    if len(sums) > MAX_BIASES:
        raise FieldError(field, f"may name at most {MAX_BIASES} tokens")
    return {id: bias if bias == -math.inf else max(-MAX_NUMBER, min(bias, MAX_NUMBER)) for id, bias in sums.items()}


def describe_sampling(sampling: SamplingParams) -> Json:
    """The settings as a request would give them."""
    biases = [[id, False if bias == -math.inf else bias] for id, bias in sampling.logit_bias]
    return {name: getattr(sampling, name) for name in SAMPLING_PARAMS} | {"logit_bias": tuple(biases)}
