"""Reads SentencePiece's `tokenizer.model`, a protocol buffer of which we need a few fields."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.workers.protocol.errors import ModelError

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # fields of the model
_TEXT, _SCORE, _KIND = 1, 2, 3  # of a piece
_ALGORITHM, _BPE = 3, 2  # of the trainer, and the value that we can serve
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4  # of the normalizer


@dataclass(frozen=True, slots=True)
class SentencePieceModel:
    pieces: list[tuple[str, float, int]]  # text, score and kind, which is numbered as in GGUF
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    pieces, settings = [], {}
    try:
        for number, value in _fields(path.read_bytes()):
            if number == _PIECE:
                piece = dict(_fields(value))
                (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
                pieces.append((piece[_TEXT].decode(), score, piece.get(_KIND, 1)))
            elif number in (_TRAINER, _NORMALIZER):
                settings[number] = dict(_fields(value))
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise ModelError(f"{path} is cut short or is not a SentencePiece model") from None
    if settings.get(_TRAINER, {}).get(_ALGORITHM) != _BPE:
        raise ModelError(f"{path} is not a SentencePiece BPE model, and no other kind can be converted")
    normalizer = settings.get(_NORMALIZER, {})
    if normalizer.get(_CHARACTER_MAP):
        raise ModelError(f"{path}: a normalizer with a precompiled_charsmap is not supported")
    if normalizer and normalizer.get(_SQUEEZES_SPACES, True):
        raise ModelError(f"{path}: a normalizer with remove_extra_whitespaces is not supported")
    return SentencePieceModel(pieces, bool(normalizer.get(_ADDS_SPACE, True)))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with an int or bytes."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        size, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
        if at + size > len(data):
            raise ValueError("a field runs past the end")
        yield tag >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise ValueError("a number is too long")
