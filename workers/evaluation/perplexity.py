"""Perplexity: how well a model predicts a text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import exp, sqrt

import numpy as np
from numpy.typing import NDArray

from treadle.workers.models.transformer import Transformer

TokenProgress = Callable[[int], None]  # is called with how many more tokens are done
MAX_LOSS_NATS = 700.0  # stands in where a logit was not finite


def token_losses(
    model: Transformer, tokens: Sequence[int], first_scored: int, progress: TokenProgress
) -> NDArray[np.float64]:
    """Return the loss, -ln p, of each of tokens[first_scored:], given all before it.

    It bypasses the scheduler, and overwrites the first pages of the model's KV cache.
    """
    batch = model.batch
    step_tokens = min(batch.rows.capacity, batch.outputs.capacity)
    last_position = len(tokens) - 1  # which is never an input, since nothing follows it
    losses = []
    for start in range(0, last_position, step_tokens):
        end = min(start + step_tokens, last_position)
        logit_rows = max(0, end - max(start, first_scored - 1))
        model.add_lone_sequence(tokens[start:end], start, logit_rows)
        model.forward()
        rows = np.arange(logit_rows, dtype=np.int32)
        next_tokens = np.array(tokens[end + 1 - logit_rows : end + 1], np.int32)
        log_totals = model.backend.log_sum_exp(model.logits, rows)
        losses.append(log_totals - model.backend.pick(model.logits, rows, next_tokens))
        progress(end - start)
    return np.nan_to_num(np.concatenate(losses).astype(np.float64), nan=MAX_LOSS_NATS).clip(0, MAX_LOSS_NATS)


def perplexity_of(losses: NDArray[np.float64]) -> float:
    """Return the perplexity of tokens with these `losses` [n], in nats."""
    return exp(losses.mean())


@dataclass(frozen=True, slots=True)
class Perplexity:
    """A text's perplexity. The fields' names are keys of `treadle perplexity --json`."""

    perplexity: float
    error: float  # one standard error
    chunks: int
    scored_tokens: int


def chunked_perplexity(
    model: Transformer, tokens: Sequence[int], chunk_tokens: int, chunks: int, bos: int | None, progress: TokenProgress
) -> Perplexity:
    """Measure perplexity as llama-perplexity does.

    Each chunk starts afresh, with `bos` instead of its first token, and only its second half is scored.
    """
    chunk_losses = []
    for start in range(0, chunks * chunk_tokens, chunk_tokens):
        chunk = list(tokens[start : start + chunk_tokens])
        if bos is not None:
            chunk[0] = bos
        chunk_losses.append(token_losses(model, chunk, chunk_tokens // 2 + 1, progress))
    losses = np.concatenate(chunk_losses)
    perplexity = perplexity_of(losses)
    standard_error = perplexity * float(losses.std()) / sqrt(max(len(losses) - 1, 1))
    return Perplexity(perplexity, standard_error, chunks, len(losses))
