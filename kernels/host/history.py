"""Token counts and repeated runs, in C on the host, whichever backend holds the logits. See sampling/history.h."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Floats, Ints
from treadle.kernels.cpu.library import load_library

ENDS_BREAKER, IS_BREAKER = 1, 2  # a token's flags

Penalty = Literal["PENALTIES", "DRY"]


class HistorySettings(NamedTuple):
    window: int  # of the penalties; 0 is off
    repeat: float
    older_repeat: float  # for a token seen only in the older half of the window
    frequency: float
    presence: float
    dry_window: int
    dry_allowed: int
    dry_multiplier: float
    dry_base: float


class Fusion(NamedTuple):
    """The stages that the CPU's top-k does for a row as it cuts it. Each side has at most one of each penalty."""

    before: tuple[Penalty, ...] = ()
    top_k: int = 0  # 0 leaves the cut to the call
    after: tuple[Penalty, ...] = ()


class History:
    """Up to `capacity` tokens, each of which the caller has checked to be in the vocabulary."""

    def __init__(self, settings: HistorySettings, fusion: Fusion, vocab_size: int, capacity: int) -> None:
        self._ffi, self._library = ffi, library = load_library()
        before, after = ([getattr(library, name) for name in side] for side in (fusion.before, fusion.after))
        whole = ffi.new("struct history_settings *", (*settings, before, fusion.top_k, after))
        opened = library.treadle_history_open(whole, vocab_size, capacity)
        if not opened:
            raise MemoryError("no memory for a request's token counts")
        self.handle = ffi.gc(opened, library.treadle_history_close)
        # Takes a token and its flags, and says whether there was room. It is called for every token of every stream.
        self.push: Callable[[int, int], bool] = partial(library.treadle_history_push, self.handle)

    def extend(self, tokens: Ints, flags: NDArray[np.uint8]) -> None:
        pointers = self._ffi.from_buffer("int32_t[]", tokens), self._ffi.from_buffer("uint8_t[]", flags)
        if not self._library.treadle_history_extend(self.handle, *pointers, len(tokens)):
            raise MemoryError("no room for a request's token counts")

    def rewind(self, count: int) -> None:
        self._library.treadle_history_rewind(self.handle, count)


class EditList:
    """Room for a batch's sparse edits. It is kept between steps, since fresh memory would cost more than they do."""

    def __init__(self) -> None:
        self._room = np.empty((4, 0), np.int32)

    def of(self, penalty: Penalty, histories: Sequence[History], rows: Ints) -> tuple[Ints, Ints, Floats, Floats]:
        """The arguments of `Backend.edit`, valid until the next call."""
        ffi, library = load_library()
        handles = ffi.new("struct history *[]", [history.handle for history in histories])
        arguments = getattr(library, penalty), handles, len(histories)
        if (needed := library.treadle_history_edit_room(*arguments)) > self._room.shape[1]:
            self._room = np.empty((4, 2 * needed), np.int32)
        start, stride = ffi.cast("char *", self._room.ctypes.data), self._room.strides[0]
        out = ffi.new("struct edits *", [ffi.cast("void *", start + index * stride) for index in range(4)])
        listed = self._room[:, : library.treadle_history_edits(*arguments, ffi.from_buffer("int32_t[]", rows), out)]
        return listed[0], listed[1], listed[2].view(np.float32), listed[3].view(np.float32)
