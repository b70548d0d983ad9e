"""Checks and converts the fields that name tokens: by their ids, or by a control token's text in a list of strings."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from treadle.daemon.fields.errors import FieldError
from treadle.kernels.sampling import mask_words
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.text.tokenizer import Tokenizer
from treadle.workers.text.vocabulary import Vocabulary

MAX_NAMED_CONTROLS = 64  # A worker looks for each in the request's strings, between two steps.
MASK_WORD_BITS = 32


def unknown_token_error(field: str, token: int, vocabulary: Vocabulary) -> FieldError:
    return FieldError(field, f"names token {token}, and ids run from 0 to {vocabulary.size - 1}")


def checked_ids(field: str, ids: tuple[int, ...], vocabulary: Vocabulary) -> tuple[int, ...]:
    """The ids, if all are in the vocabulary."""
    for id in (min(ids), max(ids)) if ids else ():
        if not 0 <= id < vocabulary.size:
            raise unknown_token_error(field, id, vocabulary)
    return ids


def token_flags(vocabulary: Vocabulary, value: bool) -> NDArray[np.bool_]:
    """A flag for each token, padded to the whole words of a mask."""
    return np.full(mask_words(vocabulary.size) * MASK_WORD_BITS, value)


def narrowed_mask(mask: bytes, allowed_ids: tuple[int, ...], vocabulary: Vocabulary) -> bytes:
    """An `EngineRequest.allowed_mask`, narrowed to `allowed_token_ids` if there are any."""
    if not allowed_ids:
        return mask
    is_listed = token_flags(vocabulary, False)
    is_listed[list(checked_ids("allowed_token_ids", allowed_ids, vocabulary))] = True
    bits = np.packbits(is_listed, bitorder="little")
    if mask:
        bits &= np.frombuffer(mask, np.uint8)
    return bits.tobytes()


def named_controls(stops: tuple[str, ...], sampling: SamplingParams, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The control tokens whose text is in a stop string, a DRY breaker or a banned phrase."""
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
