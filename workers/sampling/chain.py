"""The stages after top-k, each over [rows, k] candidates at once.

A row's candidates are in order, best first, and those that were dropped have a logit of -inf. Sums run from the
left, in `cumsum`: NumPy's `sum` pairs its terms by the array's width, which would tie a row to its neighbours' k.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import log

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Floats, Ints
from treadle.workers.sampling.row import Row


@dataclass(slots=True)
class Candidates:
    rows: list[Row]
    tokens: Ints  # [rows, k]
    logits: Floats  # [rows, k]; each row's first is finite

    def column(self, setting: Callable[[Row], float]) -> NDArray[np.float64]:
        return np.array([[setting(row)] for row in self.rows], np.float64)

    def below_best(self) -> NDArray[np.float64]:
        logits = self.logits.astype(np.float64)
        return logits - logits[:, :1]


def choose(candidates: Candidates) -> Ints:
    """Run the chain and the draw, and return each row's token."""
    for stage in STAGES:
        stage(candidates)
    sums = np.exp(candidates.below_best() / candidates.column(lambda row: row.temperature)).cumsum(axis=1)
    places = (sums > candidates.column(Row.uniform) * sums[:, -1:]).argmax(axis=1)
    return np.asarray(candidates.tokens[np.arange(len(places)), places])


def _top_k(candidates: Candidates) -> None:
    """The backend cut every row to the largest k among them."""
    width = candidates.tokens.shape[1]
    if any(row.top_k < width for row in candidates.rows):
        candidates.logits[np.arange(width) >= candidates.column(lambda row: row.top_k)] = -np.inf


def _penalties(candidates: Candidates) -> None:
    penalised = [(index, row.penalties) for index, row in enumerate(candidates.rows) if row.penalties]
    if not penalised:
        return
    counts = np.zeros(candidates.tokens.shape, np.float32)
    for index, penalties in penalised:
        counts[index] = penalties.counts.take(candidates.tokens[index])
    strengths = [
        (row.settings.repeat_penalty, row.settings.frequency_penalty, row.settings.presence_penalty)
        for row in candidates.rows
    ]
    repeat, frequency, presence = np.array(strengths, np.float32).T[:, :, None]
    logits = candidates.logits
    lowered = np.where(logits > 0, logits / repeat, logits * repeat) - (counts * frequency + presence)
    np.copyto(logits, lowered, where=counts > 0)


def _dry(candidates: Candidates) -> None:
    for index, row in enumerate(candidates.rows):
        if row.dry and (biases := row.dry.biases()):
            tokens = candidates.tokens[index].tolist()
            for token in biases.keys() & tokens:
                candidates.logits[index, tokens.index(token)] += biases[token]


def _restore_order(candidates: Candidates) -> None:
    """Sorts integers that hold a logit and its token, so that the lower id wins a tie as it does on the backend."""
    if not any(row.penalties or row.dry for row in candidates.rows):
        return
    bits = (0 - candidates.logits).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | candidates.tokens
    keys.sort(axis=1)
    bits = (keys >> 32).astype(np.int32)
    candidates.tokens = keys.astype(np.int32)
    candidates.logits = 0 - (bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)


def _top_p(candidates: Candidates) -> None:
    if any(row.settings.top_p < 1 for row in candidates.rows):
        sums = np.exp(candidates.below_best()).cumsum(axis=1)
        wanted = candidates.column(lambda row: row.settings.top_p if row.settings.top_p < 1 else np.inf)
        candidates.logits[:, 1:][sums[:, :-1] >= wanted * sums[:, -1:]] = -np.inf


def _min_p(candidates: Candidates) -> None:
    if any(row.settings.min_p > 0 for row in candidates.rows):
        floors = candidates.column(lambda row: log(row.settings.min_p) if row.settings.min_p > 0 else -np.inf)
        candidates.logits[candidates.below_best() < floors] = -np.inf


STAGES: tuple[Callable[[Candidates], None], ...] = (_top_k, _penalties, _dry, _restore_order, _top_p, _min_p)
