"""Moves all the work of a request's grammar off the engine's thread."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from treadle.kernels.sampling import mask_words
from treadle.kernels.tensors import Ints
from treadle.workers.constraints.grammar_threads import GrammarThreads, GrammarWork
from treadle.workers.sampling.state import Constraint


class BackgroundConstraint:
    """A `Constraint` that wraps an inner constraint, and makes its masks on `GrammarThreads`.

    `advance` and `rewind` are only recorded, and a grammar thread carries them out before the next mask. The request
    samples no token while its mask is being made, so that thread and the engine's never use the inner constraint at
    once.
    """

    def __init__(self, inner: Constraint, threads: GrammarThreads, tenant: str, vocab_size: int) -> None:
        self._inner = inner
        self._threads = threads
        self._tenant = tenant
        self._mask_words = mask_words(vocab_size)
        self._moves: list[Callable[[], None]] = []  # the calls of `advance` and `rewind` since the last mask
        self._mask: Future[Ints] | None = None  # for the next token, once it has been asked for
        self._failure = ""  # why a mask could not be made

    @property
    def error(self) -> str:
        return self._failure or self._inner.error

    @property
    def is_quick(self) -> bool:
        return self._inner.is_quick

    def next_mask(self) -> Future[Ints]:
        """Return the mask [mask_words] for the next token. The first call for each token starts making it."""
        if self._mask is None:
            kind: GrammarWork = "quick mask" if self.is_quick else "slow mask"
            self._mask = self._threads.submit(self._tenant, kind, partial(self._make_mask, self._moves))
            self._moves = []
        return self._mask

    def fill_mask(self, allowed: Ints) -> None:
        """Copy the next mask into `allowed` [mask_words]. The engine calls this only once that mask is done."""
        mask = self.next_mask()
        if failure := mask.exception():  # With no token allowed, the request ends with this error, and no other does.
            self._failure = f"the grammar failed: {failure}"
            allowed[:] = 0
        else:
            allowed[:] = mask.result()

    def advance(self, token: int) -> None:
        self._moves.append(partial(self._inner.advance, token))
        self._mask = None

    def rewind(self, count: int) -> None:
        self._moves.append(partial(self._inner.rewind, count))
        self._mask = None

    def cancel(self) -> None:
        """Drop a mask that is still waiting for a thread, since the request has ended."""
        if self._mask:
            self._mask.cancel()

    def _make_mask(self, moves: list[Callable[[], None]]) -> Ints:
        for move in moves:
            move()
        allowed = np.full(self._mask_words, -1, np.int32)
        self._inner.fill_mask(allowed)
        return allowed
