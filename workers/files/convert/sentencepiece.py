"""Reads SentencePiece's `tokenizer.model`, and refuses one whose tokenisation GGUF cannot express."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece import sentencepiece_model_pb2

from treadle.workers.protocol.errors import ModelError


class SentencePieceToken(NamedTuple):
    text: str
    score: float
    token_type: int  # numbered as in GGUF


@dataclass(frozen=True, slots=True)
class SentencePieceVocabulary:
    tokens: list[SentencePieceToken]  # by id
    adds_space_prefix: bool


def read_sentencepiece(path: Path) -> SentencePieceVocabulary:
    model = _parse_model(path)
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ModelError(f"{path} is not a SentencePiece BPE model, and no other kind can be converted")
    normalizer = model.normalizer_spec
    if normalizer.precompiled_charsmap:
        raise ModelError(f"{path}: a normalizer with a precompiled_charsmap is not supported")
    has_normalizer = normalizer.ByteSize() > 0
    if has_normalizer and normalizer.remove_extra_whitespaces:
        raise ModelError(f"{path}: a normalizer with remove_extra_whitespaces is not supported")
    tokens = [SentencePieceToken(piece.piece, piece.score, piece.type) for piece in model.pieces]
    return SentencePieceVocabulary(tokens, normalizer.add_dummy_prefix)


def _parse_model(path: Path) -> Any:
    """The file's `ModelProto`."""
    damaged = ModelError(f"{path} is cut short or is not a SentencePiece model")
    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    except (DecodeError, UnicodeDecodeError):
        raise damaged from None
    # protobuf gives a text that is not UTF-8 as bytes.
    if not all(piece.HasField("piece") and isinstance(piece.piece, str) for piece in model.pieces):
        raise damaged
    return model
