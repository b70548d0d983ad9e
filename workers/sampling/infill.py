"""The vocabulary as the infill sampler reads it. The sampler itself is in kernels/cpu/sampling/candidates.c."""

from functools import lru_cache

from treadle.kernels.host.candidates import PackedPieces
from treadle.workers.text.vocabulary import Vocabulary


@lru_cache(1)  # It takes some milliseconds, and a worker has one vocabulary.
def packed_pieces(vocabulary: Vocabulary) -> PackedPieces:
    return PackedPieces(vocabulary.pieces, vocabulary.end_token_ids)
