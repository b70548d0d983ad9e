"""Logprobs of a token and of its likeliest alternatives, over the full vocabulary or over candidates."""

from collections.abc import Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.sampling import SamplingBackend
from treadle.kernels.tensors import DeviceBuffer, Floats, Ints
from treadle.workers.protocol.events import TokenLogprobs


def read_logprobs(
    backend: SamplingBackend, logits: DeviceBuffer, rows: Ints, tokens: Ints, counts: Sequence[int]
) -> list[TokenLogprobs]:
    """For each of `rows` [n] on the backend, the logprobs of `tokens[i]` and of the `counts[i]` likeliest tokens."""
    log_totals = backend.log_sum_exp(logits, rows)
    top_tokens, top_logits = backend.top_k(logits, rows, max(1, *counts))
    with np.errstate(all="ignore"):
        token_logprobs = backend.pick(logits, rows, tokens) - log_totals
        top_logprobs = top_logits - log_totals[:, None]
    alternatives = map(_alternatives, top_tokens, top_logprobs, counts)
    return list(map(TokenLogprobs, token_logprobs.tolist(), alternatives))


def candidate_logprobs(tokens: Ints, logits: Floats, drawn_token: int, count: int) -> TokenLogprobs:
    """The logprobs of a token drawn from candidates [k], which are best first, and of the `count` likeliest."""
    relative_logits = np.subtract(logits, logits[0], dtype=np.float64)
    # `sum` pairs its terms by the array's width, so its result would depend on the k of other rows.
    total = np.exp(relative_logits).cumsum()[-1]
    logprobs = relative_logits - np.log(total)
    drawn_index = (tokens == drawn_token).argmax()
    return TokenLogprobs(float(logprobs[drawn_index]), _alternatives(tokens, logprobs, count))


def _alternatives(tokens: Ints, logprobs: NDArray[np.floating], count: int) -> tuple[tuple[int, float], ...]:
    """The first `count` of `tokens` [k] with their logprobs, less those that are impossible."""
    pairs = zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True)
    return tuple((token, logprob) for token, logprob in pairs if logprob > -inf)
