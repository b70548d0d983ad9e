"""Log-probabilities of rows that lie on the backend, and of candidates."""

from collections.abc import Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend, Buffer, Floats, Ints
from treadle.workers.protocol.events import TokenLogprobs


def read_logprobs(
    backend: Backend, logits: Buffer, rows: Ints, tokens: Ints, counts: Sequence[int]
) -> list[TokenLogprobs]:
    """For each row, that of its token and of its `counts` likeliest."""
    totals = backend.log_sum_exp(logits, rows)
    likeliest, best = backend.top_k(logits, rows, max(1, *counts))
    with np.errstate(all="ignore"):
        own, best = backend.pick(logits, rows, tokens) - totals, best - totals[:, None]
    return list(map(TokenLogprobs, own.tolist(), map(_top, likeliest, best, counts)))


def candidate_logprobs(tokens: Ints, logits: Floats, token: int, count: int) -> TokenLogprobs:
    """Of a token that was drawn from these candidates [k], which are best first, and of the `count` likeliest."""
    below_best = np.subtract(logits, logits[0], dtype=np.float64)
    # `sum` pairs its terms by the array's width, which would tie these bits to the k of other rows.
    logprobs = below_best - np.log(np.exp(below_best).cumsum()[-1])
    return TokenLogprobs(float(logprobs[(tokens == token).argmax()]), _top(tokens, logprobs, count))


def _top(tokens: Ints, logprobs: NDArray[np.floating], count: int) -> tuple[tuple[int, float], ...]:
    pairs = zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True)
    return tuple(pair for pair in pairs if pair[1] > -inf)
