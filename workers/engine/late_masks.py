"""Lets a row whose grammar mask is late sit steps out, so that nobody else waits for it.

Its logits are copied to the host, and copied back when the mask has come. They are the same bits, and no token is
computed again. Meanwhile its slot has no pending token, so the scheduler passes over it.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from time import perf_counter
from typing import NamedTuple

import numpy as np

from treadle.kernels.backend import Backend
from treadle.kernels.tensors import DeviceBuffer, Floats, Ints
from treadle.workers.engine.request_state import RequestsByRow, RequestState

# The most that one step waits, in all, for the masks of quick grammars. Those are late only if their thread found no
# free core during the forward pass, or if they follow a draft token. Sitting out would cost them a whole step.
MASK_WAIT_SECONDS = 0.002


class _LateRow(NamedTuple):
    mask: Future[Ints]
    logits: list[Floats]  # [vocab_size] for each of the request's sequences


class LateMasks:
    """The running requests that have logits and wait for a mask. workers/memory/footprint.py counts what they keep."""

    def __init__(self, backend: Backend, logits: DeviceBuffer) -> None:
        self._backend = backend
        self._logits = logits
        self._late: dict[RequestState, _LateRow] = {}
        self._wait_seconds_left = MASK_WAIT_SECONDS

    def start_masks(self, ready: RequestsByRow) -> None:
        """Start a step's masks, so that they are made beside its forward pass."""
        self._wait_seconds_left = MASK_WAIT_SECONDS
        for state in ready.values():
            if state.constraint:
                state.constraint.next_mask()
                self.discard(state)  # It may have been preempted while it waited, and so be getting its logits anew.

    def set_aside(self, ready: RequestsByRow) -> RequestsByRow:
        """Keep the logits of the rows whose masks are late, and return the rows that can be sampled now."""
        masks = {row: state.constraint.next_mask() for row, state in ready.items() if state.constraint}
        unfinished = {row: mask for row, mask in masks.items() if not mask.done()}
        if not unfinished:
            return ready
        self._wait_for_forward_pass()
        self._wait_briefly([mask for row, mask in unfinished.items() if ready[row].has_quick_masks])
        on_time = dict(ready)
        for row, mask in unfinished.items():
            if not mask.done():
                state = on_time.pop(row)
                rows = range(row, row + len(state.slot.sequences))
                self._late[state] = _LateRow(mask, [self._backend.read_row(self._logits, index) for index in rows])
        return on_time

    def restore(self) -> RequestsByRow:
        """Overwrite the logits with those of the requests whose masks have come, and return these by row."""
        restored = {}
        rows: list[Floats] = []
        for state, late in list(self._late.items()):
            if state.slot.pending_tokens:  # It was preempted, and gave up its logits with its pages.
                del self._late[state]
            elif late.mask.done():
                del self._late[state]
                restored[len(rows)] = state
                rows += late.logits
        if rows:
            self._backend.write(self._logits, np.stack(rows))
        return restored

    def discard(self, state: RequestState) -> None:
        """Drop a request's logits, if any are kept."""
        self._late.pop(state, None)

    def call_when_ready(self, callback: Callable[[], None]) -> None:
        """Call back, from any thread, as each of the masks that are now late is done."""
        for late in self._late.values():
            late.mask.add_done_callback(lambda _: callback())

    def _wait_for_forward_pass(self) -> None:
        """Read one logit. A GPU's forward pass has only been launched, and no mask is late until that has ended."""
        zero = np.zeros(1, np.int32)
        self._backend.pick(self._logits, zero, zero)

    def _wait_briefly(self, masks: list[Future[Ints]]) -> None:
        start = perf_counter()
        wait(masks, max(0, self._wait_seconds_left))
        self._wait_seconds_left -= perf_counter() - start
