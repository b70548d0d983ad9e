"""Reads the fields that bias or ban tokens."""

import math
import re
from typing import Any, NamedTuple

from treadle.daemon.fields.types import read_integer, read_number, read_text

MAX_BIASES = 4096
MAX_BIAS_CHARACTERS = 256
BAN = -math.inf


class TokenBias(NamedTuple):
    """A bias for one token id, or for each token of a text."""

    target: int | str
    bias: float


def read_logit_bias(value: Any) -> tuple[TokenBias, ...]:
    """An object or a list of pairs, keyed by id or by text. A bias of false is a ban."""
    if not isinstance(value, dict | list) or len(value) > MAX_BIASES:
        raise ValueError(f"must be an object or a list of pairs, with at most {MAX_BIASES} entries")
    if isinstance(value, dict):
        value = [[int(key) if _is_id(key) else key, bias] for key, bias in value.items()]
    return tuple(map(_read_pair, value))


def read_token_bans(value: Any) -> tuple[TokenBias, ...]:
    """KoboldCpp's `custom_token_bans`: ids with commas between them."""
    ids = re.findall(r"[^,\s]+", read_text(value))
    if len(ids) > MAX_BIASES or not all(map(_is_id, ids)):
        raise ValueError(f"must be at most {MAX_BIASES} token ids, separated by commas")
    return tuple(TokenBias(int(id), BAN) for id in ids)


def bias_as_json(target: int | str, bias: float) -> list[Any]:
    """The pair that `read_logit_bias` reads as this bias."""
    return [target, False if bias == BAN else bias]


def _read_pair(pair: Any) -> TokenBias:
    match pair:
        case [str(text), _] if len(text) > MAX_BIAS_CHARACTERS:
            raise ValueError(f"may name texts of at most {MAX_BIAS_CHARACTERS} characters")
        case [target, bias]:
            target = target if isinstance(target, str) else read_integer(target)
            return TokenBias(target, BAN if bias is False else read_number(bias))
    raise ValueError("must hold pairs of a token and its bias")


def _is_id(key: str) -> bool:
    return len(key) <= 30 and key.isascii() and key.removeprefix("-").isdigit()
