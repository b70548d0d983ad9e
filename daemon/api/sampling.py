"""Request fields to a `Sampling`. The table is made from the protocol's own declarations."""

import json
import math
import secrets
from dataclasses import fields
from typing import Any

from treadle.daemon.api.body import MAX_NUMBER, Json
from treadle.daemon.api.errors import FieldError
from treadle.daemon.api.fields import BadValueError, Field, Reader, flag, integer, number, strings
from treadle.daemon.api.order import ORDER_FIELDS, check_order
from treadle.workers.protocol import SETTINGS, Sampling
from treadle.workers.text.tokenizer import Tokenizer

MAX_BIASES = 4096
MAX_BIAS_CHARACTERS = 256
MAX_BREAKERS = 128
MAX_BREAKER_CHARACTERS = 64
RANDOM_SEED_BITS = 48  # few enough to come back intact from a JavaScript client


def _seed(value: Any) -> int | None:
    seed = integer(-(2**63), 2**64 - 1)(value)
    return None if seed == -1 else seed % 2**64  # OpenAI's seeds are signed


def _breakers(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and (value == "[]" or value.startswith('["')):  # SillyTavern's list in a string
        try:
            value = json.loads(value)
            json.dumps(value, ensure_ascii=False).encode()  # its escapes have not been checked for surrogates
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


def _field(name: str, default: Any) -> Field:
    setting = SETTINGS[name]
    by_name: dict[str, Reader] = {"seed": _seed, "logit_bias": _biases, "dry_sequence_breakers": _breakers}
    by_type: dict[type, Reader] = {
        bool: flag,
        int: integer(setting.low, setting.high),
        float: number(setting.low, setting.high),
    }
    return Field(
        name, by_name.get(name) or by_type[type(default)], None if name == "seed" else default, setting.aliases
    )


SAMPLING_FIELDS = (*(_field(each.name, each.default) for each in fields(Sampling)), *ORDER_FIELDS)


def build_sampling(values: Json, tokenizer: Tokenizer) -> Sampling:
    settings = {name: values[name] for name in SETTINGS}
    if settings["seed"] is None:  # chosen here, so that another worker can take the request over
        settings["seed"] = secrets.randbits(RANDOM_SEED_BITS)
    settings["logit_bias"] = _token_biases(settings["logit_bias"], tokenizer, settings["ignore_eos"])
    sampling = Sampling(**settings)
    for each in ORDER_FIELDS:
        if values[each.name]:
            check_order(each.name, values[each.name], sampling)
    return sampling


def _token_biases(
    biases: list[tuple[int | str, float]], tokenizer: Tokenizer, ignore_eos: bool
) -> tuple[tuple[int, float], ...]:
    vocabulary = tokenizer.vocabulary
    sums: dict[int, float] = {}
    for target, bias in biases:
        ids = [target] if isinstance(target, int) else tokenizer.encode(target, add_special=False, parse_special=False)
        for id in ids:
            if not 0 <= id < vocabulary.size:
                raise FieldError("logit_bias", f"names token {id}, and ids run from 0 to {vocabulary.size - 1}")
            sums[id] = sums.get(id, 0.0) + bias
    if len(sums) > MAX_BIASES:
        raise FieldError("logit_bias", f"may name at most {MAX_BIASES} tokens")
    banned = {id for id, bias in sums.items() if bias == -math.inf}
    if len(banned.union(vocabulary.end_tokens if ignore_eos else ())) == vocabulary.size:
        raise FieldError("logit_bias", "bans every token")
    return tuple((id, bias if id in banned else max(-MAX_NUMBER, min(bias, MAX_NUMBER))) for id, bias in sums.items())


def describe_sampling(sampling: Sampling) -> Json:
    """The settings as a request would give them."""
    biases = [[id, False if bias == -math.inf else bias] for id, bias in sampling.logit_bias]
    return {name: getattr(sampling, name) for name in SETTINGS} | {"logit_bias": tuple(biases)}
