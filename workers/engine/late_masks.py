"""Lets a request whose grammar mask is late skip steps, so that no other request waits for that mask.

A mask is late if it is not ready when the forward pass has ended, or `MASK_WAIT_SECONDS` later for a quick grammar. The
request's logits are then copied to the host, and copied back once the mask is ready. They keep the same bits, and no
token is computed again. Meanwhile the request's slot has no pending token, so the scheduler passes over it.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from time import perf_counter
from typing import NamedTuple

import numpy as np

from treadle.kernels.backend import Backend
from treadle.kernels.tensors import DeviceBuffer, Floats, Ints
from treadle.workers.engine.request_state import RequestsByRow, RequestState

# The most that one step waits, in all, for the masks of quick grammars (`Constraint.is_quick`). Such a mask is
# unfinished only if its thread found no free core during the forward pass, or if it follows a draft token and so was
# started after that pass. Not waiting would cost its request a whole step.
MASK_WAIT_SECONDS = 0.002


class _LateRow(NamedTuple):
    mask: Future[Ints]
    logits: list[Floats]  # [vocab_size] for each of the request's sequences


class LateMasks:
    """The running requests that have logits and wait for a mask. workers/memory/footprint.py counts these logits."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._late: dict[RequestState, _LateRow] = {}
        self._wait_seconds_left = MASK_WAIT_SECONDS

    @property
    def has_ready(self) -> bool:
        """Whether the mask of any waiting request has come."""
        return bool(self._late) and any(late.mask.done() for late in self._late.values())

    def start_masks(self, ready: RequestsByRow) -> None:
        """Start making a step's masks, so that other threads make them during the forward pass."""
        self._wait_seconds_left = MASK_WAIT_SECONDS
        for state in ready.values():
            if state.constraint:
                state.constraint.next_mask()
                self.discard(state)  # If it was preempted while it waited, this step computes its logits anew.

    def set_aside(self, logits: DeviceBuffer, ready: RequestsByRow, may_wait: bool) -> RequestsByRow:
        """Keep the logits of the rows whose masks are late, and return the rows that can be sampled now.

        Without `may_wait`, not even a quick grammar is waited for, since the device will soon need its next step.
        """
        masks = {row: state.constraint.next_mask() for row, state in ready.items() if state.constraint}
        unfinished = {row: mask for row, mask in masks.items() if not mask.done()}
        if not unfinished:
            return ready
        if may_wait:
            self._wait_for_forward_pass(logits)
            self._wait_briefly([mask for row, mask in unfinished.items() if ready[row].has_quick_masks])
        on_time = dict(ready)
        for row, mask in unfinished.items():
            if not mask.done():
                state = on_time.pop(row)
                rows = range(row, row + len(state.slot.sequences))
                self._late[state] = _LateRow(mask, [self._backend.read_row(logits, index) for index in rows])
        return on_time

    def restore(self, logits: DeviceBuffer) -> RequestsByRow:
        """Copy the kept logits back for each request whose mask is now ready, and return those requests by row.

        This overwrites the first rows of `logits`.
        """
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
            self._backend.write(logits, np.stack(rows))
        return restored

    def discard(self, state: RequestState) -> None:
        """Drop a request's logits, if any are kept."""
        self._late.pop(state, None)

    def call_when_ready(self, callback: Callable[[], None]) -> None:
        """Have `callback` called, on any thread, as each mask that is late now gets done."""
        for late in self._late.values():
            late.mask.add_done_callback(lambda _: callback())

    def _wait_for_forward_pass(self, logits: DeviceBuffer) -> None:
        """Wait by reading one logit. A GPU's forward pass is asynchronous, and no mask is late until it has ended."""
        zero = np.zeros(1, np.int32)
        self._backend.pick(logits, zero, zero)

    def _wait_briefly(self, masks: list[Future[Ints]]) -> None:
        start = perf_counter()
        wait(masks, max(0, self._wait_seconds_left))
        self._wait_seconds_left -= perf_counter() - start
