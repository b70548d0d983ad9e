"""Draws a draft model's tokens as the request's own sampler would: by its chain, and with its random numbers.

Where the two models' logits are close, they then draw the same token at any temperature. This is only a guess, so it
takes short cuts: it looks at the best few tokens, ignores masks, and penalises only tokens that have been accepted.
"""

from collections.abc import Sequence
from math import isinf
from typing import NamedTuple

import numpy as np

from treadle.kernels.host.candidates import draw_candidates
from treadle.kernels.sampling import SamplingBackend
from treadle.kernels.tensors import DeviceBuffer, Floats, Ints
from treadle.workers.sampling.full_vocabulary import add_biases
from treadle.workers.sampling.state import SamplingState

DRAFT_CANDIDATES = 64


class DraftToken(NamedTuple):
    token: int  # -1 if no logit is finite
    margin: float  # by how much of a logit it won


def sample_draft_tokens(
    backend: SamplingBackend, logits: DeviceBuffer, states: Sequence[SamplingState], ahead_tokens: int
) -> list[DraftToken]:
    """Draw from the first rows of `logits`, one for each request. Each has `ahead_tokens` in its draft already."""
    biases = [{token: bias for token, bias in state.logit_biases.items() if token < logits.width} for state in states]
    add_biases(backend, logits, list(range(len(states))), biases)
    rows = np.arange(len(states), dtype=np.int32)
    tokens, candidates = backend.top_k(logits, rows, min(DRAFT_CANDIDATES, logits.width))
    tokens[tokens >= states[0].vocab_size] = 0  # The draft model's vocabulary may be a little larger.
    best_two = candidates[:, :2].tolist()
    draws = [state.draft_draw(ahead_tokens) for state in states]

    drafted = []
    for row, (token, _, margin) in enumerate(draw_candidates(draws, tokens, candidates)):
        if token >= 0 and isinf(margin):
            best, second = best_two[row]
            margin = best - second
        elif token >= 0 and not states[row].chain.leaves_backend:
            token, margin = _draw_in_order_of_id(tokens[row], candidates[row], draws[row].uniform)
        drafted.append(DraftToken(token, margin))
    return drafted


def _draw_in_order_of_id(tokens: Ints, logits: Floats, uniform: float) -> DraftToken:
    """Draw from candidates [k], best first, as `SamplingBackend.draw` does from a full vocabulary."""
    order = tokens.argsort()
    running_sums = np.exp(logits[order] - logits[0], dtype=np.float64).cumsum()
    rank = order[running_sums.searchsorted(uniform * running_sums[-1], side="right")]
    return DraftToken(int(tokens[rank]), float(logits[rank] - logits[0 if rank else 1]))
