"""The fields that name tokens: by their ids, or by a control token's text in a list of strings."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle.daemon.fields.model import BadValueError, Field, token_ids
from treadle.daemon.http.errors import FieldError
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.text.tokenizer import Tokenizer
from treadle.workers.text.vocabulary import Vocabulary

MAX_STOP_TOKENS = 256
MAX_NAMED_CONTROLS = 64  # a worker looks for each in the request's strings, between two steps


def _stop_tokens(value: Any) -> list[int]:
    if len(token_ids(value)) > MAX_STOP_TOKENS:
        raise BadValueError(f"may hold at most {MAX_STOP_TOKENS} token ids")
    return list(value)


TOKEN_LIST_FIELDS = (Field("stop_token_ids", _stop_tokens), Field("allowed_token_ids", token_ids))


def known_ids(field: str, ids: list[int] | None, vocabulary: Vocabulary) -> tuple[int, ...]:
    if not ids:
        return ()
    for id in (min(ids), max(ids)):
        if not 0 <= id < vocabulary.size:
            raise FieldError(field, f"names token {id}, and ids run from 0 to {vocabulary.size - 1}")
    return tuple(ids)


def allowing_only(ids: list[int] | None, allowed: bytes, vocabulary: Vocabulary) -> bytes:
    """`EngineRequest.allowed_mask`, narrowed to `allowed_token_ids` if there are any."""
    if not ids:
        return allowed
    is_listed = np.zeros(-(-vocabulary.size // 32) * 32, np.bool_)
    is_listed[list(known_ids("allowed_token_ids", ids, vocabulary))] = True
    bits = np.packbits(is_listed, bitorder="little")
    if allowed:
        bits &= np.frombuffer(allowed, np.uint8)
    return bits.tobytes()


def named_controls(stops: tuple[str, ...], sampling: SamplingParams, tokenizer: Tokenizer) -> tuple[int, ...]:
    """`EngineRequest.named_controls`."""
    lists = {
        "stop": stops,
        "dry_sequence_breakers": sampling.dry_sequence_breakers if sampling.dry_multiplier else (),
        "banned_strings": sampling.banned_strings,
    }
    names: set[str] = set()
    for field, texts in lists.items():
        names.update(name for text in texts for name in tokenizer.control_pattern.findall(text))
        if len(names) > MAX_NAMED_CONTROLS:
            raise FieldError(field, f"and the other lists may name at most {MAX_NAMED_CONTROLS} control tokens")
    return tuple(sorted(control_ids(names, tokenizer).values()))


def control_ids(texts: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    """Those of the texts that are a control token's, each with its id."""
    names = filter(tokenizer.control_pattern.fullmatch, texts)
    return {name: tokenizer.encode(name, add_special=False, parse_special=True)[0] for name in names}
