"""How well a model predicts a text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import exp, sqrt

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import pages_for
from treadle.workers.models.transformer import Transformer

Advance = Callable[[int], None]  # told how many more tokens are done
WORST_SURPRISE = 700.0  # in nats, where a logit was not finite


def surprises(model: Transformer, tokens: Sequence[int], first: int, advance: Advance) -> NDArray[np.float64]:
    """-ln p of each of tokens[first:], given all before it. It writes to the model's first pages."""
    batch, backend, found = model.batch, model.backend, []
    pages, step = range(pages_for(len(tokens))), min(batch.rows.capacity, batch.outputs.capacity)
    for start in range(0, len(tokens) - 1, step):
        end = min(start + step, len(tokens) - 1)
        outputs = max(0, end - max(start, first - 1))
        batch.clear()
        batch.add(tokens[start:end], start, pages, outputs)
        model.forward()
        rows, following = np.arange(outputs, dtype=np.int32), np.array(tokens[end + 1 - outputs : end + 1], np.int32)
        found.append(backend.log_sum_exp(model.logits, rows) - backend.pick(model.logits, rows, following))
        advance(end - start)
    return np.nan_to_num(np.concatenate(found).astype(np.float64), nan=WORST_SURPRISE).clip(0, WORST_SURPRISE)


def perplexity_of(values: NDArray[np.float64]) -> float:
    return exp(values.mean())


@dataclass(frozen=True, slots=True)
class Perplexity:
    perplexity: float
    error: float  # one standard error
    chunks: int
    scored_tokens: int


def chunked(
    model: Transformer, tokens: Sequence[int], chunk_tokens: int, chunks: int, bos: int | None, advance: Advance
) -> Perplexity:
    """As llama-perplexity does: each chunk starts afresh, with `bos` as its first token, and its second half counts."""
    found = []
    for start in range(0, chunks * chunk_tokens, chunk_tokens):
        chunk = [tokens[start] if bos is None else bos, *tokens[start + 1 : start + chunk_tokens]]
        found.append(surprises(model, chunk, chunk_tokens // 2 + 1, advance))
    values = np.concatenate(found)
    value = perplexity_of(values)
    return Perplexity(value, value * float(values.std()) / sqrt(max(len(values) - 1, 1)), chunks, len(values))
