"""The stages' forms over the full vocabulary, for rows that stay on the backend.

Each is a sparse edit or a threshold, so nothing is sorted. A threshold is given as a depth: how far below the row's
best logit a token may lie.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf, log
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.kernels.host.history import Penalty, PenaltyEditBuffer
from treadle.kernels.sampling import MAX_CANDIDATES, SamplingBackend
from treadle.kernels.tensors import DeviceBuffer, Floats, Ints
from treadle.workers.protocol.sampling_params import SamplingParams

if TYPE_CHECKING:  # A state plans its chain from the table of stages, which names the functions here.
    from treadle.workers.sampling.state import SamplingState

Doubles = NDArray[np.float64]

# As in kernels/cpu/sampling/candidates.c.
_MIN_TEMPERATURE = 1e-20
_MAX_TEMPERATURE = 1e30
_MIROSTAT_FIT_TOKENS = 100  # how many of the best tokens mirostat 1 fits Zipf's law to


@dataclass(slots=True)
class FullVocabularyRows:
    """The rows of a step that run one stage together."""

    backend: SamplingBackend
    logits: DeviceBuffer
    edit_buffer: PenaltyEditBuffer
    indices: Ints  # [rows] in `logits`
    states: list["SamplingState"]
    positions: list[int]  # of this stage in each row's chain. A stage that also runs the row's next stage adds 1

    def param(self, name: str) -> Doubles:
        """[rows] one field of each row's `SamplingParams`."""
        return np.array([getattr(state.params, name) for state in self.states], np.float64)

    def top_logprobs(self, k: int) -> tuple[Ints, Doubles]:
        """The best tokens [rows, k] and their logprobs."""
        tokens, logits = self.backend.top_k(self.logits, self.indices, k)
        log_totals = self.backend.log_sum_exp(self.logits, self.indices).astype(np.float64)
        return tokens, logits - log_totals[:, None]

    def best_logprob(self) -> Doubles:
        """[rows] the logprob of each row's best token."""
        _, logprobs = self.top_logprobs(1)
        return logprobs[:, 0]

    def cut(self, top_k: ArrayLike = 0, top_p: ArrayLike = 1, depths: ArrayLike = inf, min_keep: ArrayLike = 0) -> None:
        """`SamplingBackend.cut`, with each argument a number or [rows].

        A depth below 0 would drop even the best token, so the best token alone is kept.
        """
        num_rows = len(self.states)
        vocab_size = self.logits.width
        top_k = np.where(np.less(depths, 0), 1, top_k)
        self.backend.cut(
            self.logits,
            self.indices,
            np.full(num_rows, np.minimum(top_k, vocab_size), np.int32),
            np.full(num_rows, top_p, np.float32),
            np.full(num_rows, np.fmax(depths, 0), np.float32),
            np.full(num_rows, np.minimum(min_keep, vocab_size), np.int32),
        )


def int32_array(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def float32_array(values: Iterable[float]) -> Floats:
    return np.fromiter(values, np.float32)


def add_biases(
    backend: SamplingBackend, logits: DeviceBuffer, indices: Sequence[int], biases: Sequence[dict[int, float]]
) -> None:
    """Add to each row of `indices` its biases, which are by token."""
    rows: list[int] = []
    tokens: list[int] = []
    amounts: list[float] = []
    for index, row_biases in zip(indices, biases, strict=True):
        rows += [index] * len(row_biases)
        tokens += row_biases
        amounts += row_biases.values()
    if tokens:
        divisors = np.ones(len(tokens), np.float32)
        backend.edit(logits, int32_array(rows), int32_array(tokens), divisors, float32_array(amounts))


def top_k(rows: FullVocabularyRows) -> None:
    """Keeps the k best tokens, for a k above `MAX_CANDIDATES`. A smaller k takes the row off the backend instead."""
    rows.cut(top_k=rows.param("top_k"))


def penalties(rows: FullVocabularyRows) -> None:
    """The repeat, frequency and presence penalties."""
    _penalise(rows, "PENALTIES")


def dry(rows: FullVocabularyRows) -> None:
    """Penalises the tokens that would extend a repeat."""
    _penalise(rows, "DRY")


def _penalise(rows: FullVocabularyRows, penalty: Penalty) -> None:
    histories = [state.history for state in rows.states]
    rows.backend.edit(rows.logits, *rows.edit_buffer.list_edits(penalty, histories, rows.indices))


def top_n_sigma(rows: FullVocabularyRows) -> None:
    """Keeps the tokens within some standard deviations of the best logit."""
    rows.cut(depths=rows.param("top_n_sigma") * rows.backend.deviation(rows.logits, rows.indices))


def top_a(rows: FullVocabularyRows) -> None:
    """Keeps the tokens whose probability reaches top_a times the square of the best one's."""
    rows.cut(depths=-np.log(rows.param("top_a")) - rows.best_logprob())


def top_p(rows: FullVocabularyRows) -> None:
    """Keeps the fewest of the best tokens whose probabilities add up to top_p.

    A min-p that comes next is done in the same cut. Min-p is usually the tighter, which spares top-p's search.
    """
    depths = [inf] * len(rows.states)
    for index, state in enumerate(rows.states):
        stages = state.chain.stages
        next_position = rows.positions[index] + 1
        if next_position < len(stages) and stages[next_position] == "min_p":
            depths[index] = -log(state.params.min_p)
            rows.positions[index] = next_position
    rows.cut(top_p=rows.param("top_p"), depths=depths, min_keep=rows.param("min_keep"))


def min_p(rows: FullVocabularyRows) -> None:
    """Keeps the tokens whose probability reaches a share of the best one's."""
    rows.cut(depths=-np.log(rows.param("min_p")), min_keep=rows.param("min_keep"))


def xtc_tokens_needed(params: SamplingParams) -> float:
    """How many of the best tokens XTC has to see: all that can reach its threshold, and those that it must leave."""
    return 1 / max(params.xtc_threshold, 1 / MAX_CANDIDATES) + 1 + params.min_keep


def xtc(rows: FullVocabularyRows) -> None:
    """Excludes the top choices: by chance, drops all but the last of the tokens that reach the threshold."""
    firing = [index for index, state in enumerate(rows.states) if state.xtc_fires(rows.positions[index])]
    if not firing:
        return
    rows = replace(rows, indices=rows.indices[firing], states=[rows.states[index] for index in firing], positions=[])
    tokens, logprobs = rows.top_logprobs(int(max(xtc_tokens_needed(state.params) for state in rows.states)))
    num_above_threshold = (np.exp(logprobs) >= rows.param("xtc_threshold")[:, None]).sum(axis=1)
    num_dropped = (num_above_threshold - 1).clip(0)
    num_left = (logprobs > -inf).sum(axis=1) - num_dropped
    num_dropped[num_left < rows.param("min_keep")] = 0
    bans = [dict.fromkeys(best[:count].tolist(), -inf) for best, count in zip(tokens, num_dropped, strict=True)]
    add_biases(rows.backend, rows.logits, rows.indices.tolist(), bans)


def temperature(rows: FullVocabularyRows) -> None:
    divisors = rows.param("temperature").clip(_MIN_TEMPERATURE, _MAX_TEMPERATURE).astype(np.float32)
    rows.backend.divide(rows.logits, rows.indices, divisors)


def mirostat_1(rows: FullVocabularyRows) -> None:
    """Fits Zipf's exponent to the best tokens, and keeps as many as should give a surprise of mu."""
    _, logits = rows.backend.top_k(rows.logits, rows.indices, _MIROSTAT_FIT_TOKENS)
    is_finite = logits[:, 1:] > -inf
    log_rank_steps = np.where(is_finite, np.log1p(1 / np.arange(1, _MIROSTAT_FIT_TOKENS)), 0)
    logit_drops = np.where(is_finite, -np.diff(logits.astype(np.float64)), 0)
    exponents = _sum_in_order(log_rank_steps * logit_drops) / _sum_in_order(log_rank_steps * log_rank_steps)
    epsilon = exponents - 1
    mu = np.array([state.mirostat_mu for state in rows.states])
    counts = (epsilon * np.exp2(mu) / (1 - float(rows.logits.width) ** -epsilon)) ** (1 / exponents)
    rows.cut(top_k=np.fmax(np.floor(counts), 1))


def mirostat_2(rows: FullVocabularyRows) -> None:
    """Keeps the tokens whose surprise is at most mu."""
    mu = np.array([state.mirostat_mu for state in rows.states])
    rows.cut(depths=mu * log(2) + rows.best_logprob())


def _sum_in_order(terms: Doubles) -> Doubles:
    """[rows] the sums of [rows, n], from left to right. `sum` does not promise an order."""
    return terms.cumsum(axis=1)[:, -1]
