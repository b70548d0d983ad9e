"""The sampler's stages on a row's candidates, in C on the host, whichever backend held the logits.

sampling/candidates.c has the stages.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.kernels.backend import Floats, Ints
from treadle.kernels.cpu.library import load_library
from treadle.kernels.host.history import History


class Draw(NamedTuple):
    """The inputs of a `struct draw`."""

    stages: Any
    settings: Any
    history: Any
    uniform: float
    average: float


class CandidateStages:
    """One request's settings and history, as the stages read them."""

    def __init__(self, settings: object, history: History | None) -> None:
        """`settings` has an attribute for each field of `struct stage_settings`."""
        self._ffi, self._library = ffi, _ = load_library()
        names = [name for name, _ in ffi.typeof("struct stage_settings").fields]
        self._settings = ffi.new("struct stage_settings *", {name: getattr(settings, name) for name in names})
        self._history = history.handle if history else ffi.NULL
        self._names: tuple[str, ...] | None = None
        self._stages: Any = None

    def draw(self, stages: tuple[str, ...], uniform: float, average: float) -> Draw:
        """A draw after these stages, each named as in `enum stage`. `average` is adaptive-p's."""
        if stages != self._names:
            numbers = [getattr(self._library, f"STAGE_{name.upper()}") for name in (*stages, "end")]
            self._names, self._stages = stages, self._ffi.new("enum stage[]", numbers)
        return Draw(self._stages, self._settings, self._history, uniform, average)


def draw_candidates(draws: Sequence[Draw], tokens: Ints, logits: Floats) -> list[tuple[int, float]]:
    """Return each row's token, or -1 if it has no finite logit, and adaptive-p's new average.

    The candidates [draws, k] come best first. They are left as the stages leave them.
    """
    ffi, library = load_library()
    array = ffi.new("struct draw[]", draws)
    pointers = ffi.from_buffer("int32_t[]", tokens), ffi.from_buffer("float[]", logits)
    if not library.treadle_draw_candidates(array, len(draws), *pointers, tokens.shape[1]):
        raise MemoryError("no memory for the sampler's candidates")
    return [(draw.token, draw.average) for draw in array]


def sort_candidates(tokens: Ints, logits: Floats) -> tuple[Ints, Floats]:
    """Put one row's candidates best first, in place, and return them."""
    ffi, library = load_library()
    pointers = ffi.from_buffer("int32_t[]", tokens), ffi.from_buffer("float[]", logits)
    if not library.treadle_sort_candidates(*pointers, tokens.size):
        raise MemoryError("no memory for the sampler's candidates")
    return tokens, logits
