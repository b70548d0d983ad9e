"""A request's token history, for the penalties and DRY. kernels/cpu/sampling/history.h has the data structure."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.cpu.library import load_library
from treadle.kernels.tensors import Floats, Ints

# A token's flags, as in `enum token_flags`.
ENDS_BREAKER = 1  # One of DRY's sequence breakers ends within the token.
IS_BREAKER = 2  # The token holds a whole sequence breaker.

# As in `enum penalty`. "PENALTIES" is the repeat, frequency and presence penalties together.
Penalty = Literal["PENALTIES", "DRY"]


class PenaltySettings(NamedTuple):
    """The strengths and windows of the penalties, by their names in `struct history_settings`."""

    penalty_window: int  # in tokens; 0 is off
    repeat_penalty: float
    older_repeat_penalty: float  # for a token that is only in the older half of the window
    frequency_penalty: float
    presence_penalty: float
    dry_window: int  # in tokens; 0 is off
    dry_allowed_length: int
    dry_multiplier: float
    dry_base: float


class FusedPenalties(NamedTuple):
    """The penalties that a fused top-k applies to a row, before and after it cuts the row to `top_k` candidates.

    Neither tuple may name a penalty twice.
    """

    before_top_k: tuple[Penalty, ...] = ()
    top_k: int = 0  # 0 is the k of the call
    after_top_k: tuple[Penalty, ...] = ()


class TokenHistory:
    """A sequence's tokens, up to `capacity`. The caller must have checked that each is in the vocabulary."""

    def __init__(self, settings: PenaltySettings, fused: FusedPenalties, vocab_size: int, capacity: int) -> None:
        ffi, library = load_library()
        self._ffi = ffi
        self._library = library
        fields = {
            **settings._asdict(),
            "before_top_k": [getattr(library, penalty) for penalty in fused.before_top_k],
            "top_k": fused.top_k,
            "after_top_k": [getattr(library, penalty) for penalty in fused.after_top_k],
        }
        opened = library.treadle_history_open(ffi.new("struct history_settings *", fields), vocab_size, capacity)
        if not opened:
            raise MemoryError("no memory for a request's token counts")
        self.handle = ffi.gc(opened, library.treadle_history_close)
        # Adds a token with its flags, and says whether there was room. It is called for every token of every stream,
        # so no Python method stands between the caller and the C.
        self.push: Callable[[int, int], bool] = partial(library.treadle_history_push, self.handle)

    def extend(self, tokens: Ints, flags: NDArray[np.uint8]) -> None:
        """Add `tokens` [n] with their `flags` [n]."""
        tokens_pointer = self._ffi.from_buffer("int32_t[]", tokens)
        flags_pointer = self._ffi.from_buffer("uint8_t[]", flags)
        if not self._library.treadle_history_extend(self.handle, tokens_pointer, flags_pointer, len(tokens)):
            raise MemoryError("no room for a request's token counts")

    def rewind(self, count: int) -> None:
        """Remove the last `count` tokens."""
        self._library.treadle_history_rewind(self.handle, count)


class LogitEdits(NamedTuple):
    """The arguments of `SamplingBackend.edit`, each [edits]."""

    rows: Ints
    tokens: Ints
    divisors: Floats
    biases: Floats


class PenaltyEditBuffer:
    """Lists a batch's penalties as sparse edits.

    The buffer is kept between steps, since fresh memory would cost more than the edits do.
    """

    def __init__(self) -> None:
        self._storage = np.empty((4, 0), np.int32)  # a row for each field of `LogitEdits`

    def list_edits(self, penalty: Penalty, histories: Sequence[TokenHistory], rows: Ints) -> LogitEdits:
        """The edits that each history makes to its row of `rows` [histories]. They are valid until the next call."""
        ffi, library = load_library()
        kind = getattr(library, penalty)
        handles = ffi.new("struct history *[]", [history.handle for history in histories])
        max_edits = library.treadle_history_max_edits(kind, handles, len(histories))
        if max_edits > self._storage.shape[1]:
            self._storage = np.empty((4, 2 * max_edits), np.int32)
        start = ffi.cast("char *", self._storage.ctypes.data)
        stride_bytes = self._storage.strides[0]
        out = ffi.new("struct edits *", [ffi.cast("void *", start + index * stride_bytes) for index in range(4)])
        count = library.treadle_history_edits(kind, handles, len(histories), ffi.from_buffer("int32_t[]", rows), out)
        listed = self._storage[:, :count]
        return LogitEdits(listed[0], listed[1], listed[2].view(np.float32), listed[3].view(np.float32))
