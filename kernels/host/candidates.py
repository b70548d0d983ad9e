"""Runs the sampler's stages on a row's candidates, and draws from them. kernels/cpu/sampling/candidates.c has both."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.kernels.cpu.library import load_library
from treadle.kernels.host.history import TokenHistory
from treadle.kernels.tensors import Floats, Ints


class CandidateDraw(NamedTuple):
    """One row's stages and the draw that ends them: the inputs of a `struct candidate_draw`."""

    stages: Any
    settings: Any
    history: Any
    pieces: Any
    uniform: float
    adaptive_average: float
    end_token: int


class DrawnCandidate(NamedTuple):
    """The outputs of a `struct candidate_draw`."""

    token: int  # -1 if the row has no finite logit
    adaptive_average: float
    margin: float  # by how much of a logit the token won the draw: infinite if it was the only survivor


class PackedPieces:
    """The text of each token in a vocabulary, as a `struct pieces`."""

    def __init__(self, pieces: Sequence[bytes], end_tokens: Iterable[int]) -> None:
        ffi, _ = load_library()
        starts = np.zeros(len(pieces) + 1, np.int32)
        np.fromiter(map(len, pieces), np.int32).cumsum(out=starts[1:])
        is_end = np.zeros(len(pieces), np.uint8)
        is_end[list(end_tokens)] = 1
        self._arrays = (  # which the struct alone would not keep alive
            ffi.from_buffer("uint8_t[]", b"".join(pieces)),
            ffi.from_buffer("int32_t[]", starts),
            ffi.from_buffer("uint8_t[]", is_end),
        )
        self.handle = ffi.new("struct pieces *", self._arrays)


class CandidateSettings:
    """One request's settings and history, in the form that the C stages read."""

    def __init__(self, params: object, history: TokenHistory | None, pieces: PackedPieces | None) -> None:
        """`params` has an attribute for each field of `struct stage_settings`."""
        ffi, library = load_library()
        self._ffi = ffi
        self._library = library
        fields = {name: getattr(params, name) for name, _ in ffi.typeof("struct stage_settings").fields}
        self._settings = ffi.new("struct stage_settings *", fields)
        self._history = history.handle if history else ffi.NULL
        self._pieces = pieces
        # The stages of the last draw, which are nearly always those of the next.
        self._stage_names: tuple[str, ...] | None = None
        self._stage_array: Any = None

    def prepare_draw(
        self, stages: tuple[str, ...], uniform: float, adaptive_average: float, end_token: int
    ) -> CandidateDraw:
        """A draw that follows `stages`, which are names from `enum stage`. It is valid until the next call."""
        if stages != self._stage_names:
            numbers = [getattr(self._library, name) for name in (*stages, "STAGE_END")]
            self._stage_names = stages
            self._stage_array = self._ffi.new("enum stage[]", numbers)
        pieces = self._pieces.handle if self._pieces else self._ffi.NULL
        return CandidateDraw(
            self._stage_array, self._settings, self._history, pieces, uniform, adaptive_average, end_token
        )


def draw_candidates(draws: Sequence[CandidateDraw], tokens: Ints, logits: Floats) -> list[DrawnCandidate]:
    """Run each row's stages, and draw its token.

    `tokens` and `logits` [draws, k] come best first. On return, a row holds the candidates that the stages kept, and
    its other logits are -inf.
    """
    ffi, library = load_library()
    structs = ffi.new("struct candidate_draw[]", draws)
    tokens_pointer = ffi.from_buffer("int32_t[]", tokens)
    logits_pointer = ffi.from_buffer("float[]", logits)
    if not library.treadle_draw_candidates(structs, len(draws), tokens_pointer, logits_pointer, tokens.shape[1]):
        raise MemoryError("no memory for the sampler's candidates")
    return [DrawnCandidate(draw.token, draw.adaptive_average, draw.margin) for draw in structs]


def sort_candidates(tokens: Ints, logits: Floats) -> None:
    """Put one row's `tokens` and `logits` [k] best first, in place."""
    ffi, library = load_library()
    tokens_pointer = ffi.from_buffer("int32_t[]", tokens)
    logits_pointer = ffi.from_buffer("float[]", logits)
    if not library.treadle_sort_candidates(tokens_pointer, logits_pointer, len(tokens)):
        raise MemoryError("no memory for the sampler's candidates")
