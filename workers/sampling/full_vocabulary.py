"""The stages on whole rows, which stay on the backend. Each is a sparse edit or a threshold, so nothing is sorted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf, log

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.kernels.backend import Backend, Buffer, Floats, Ints
from treadle.kernels.host.history import EditList, Penalty
from treadle.workers.sampling.order import xtc_tokens
from treadle.workers.sampling.state import SamplingState

Doubles = NDArray[np.float64]

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-20, 1e30  # as in candidates.c
_MIROSTAT_TOKENS = 100


@dataclass(slots=True)
class WideRows:
    backend: Backend
    logits: Buffer
    edit_list: EditList
    indices: Ints
    rows: list[SamplingState]
    places: list[int]  # how far each row is along its chain

    def setting(self, name: str) -> Doubles:
        return np.array([getattr(row.settings, name) for row in self.rows], np.float64)

    def best_log_chances(self, k: int) -> tuple[Ints, Doubles]:
        tokens, logits = self.backend.top_k(self.logits, self.indices, k)
        return tokens, logits - self.backend.log_sum_exp(self.logits, self.indices).astype(np.float64)[:, None]

    def cut(self, top_k: ArrayLike = 0, top_p: ArrayLike = 1, depths: ArrayLike = inf, min_keep: ArrayLike = 0) -> None:
        """A depth below 0 is one that even the best misses, which is then kept alone."""
        count, width = len(self.rows), self.logits.width
        top_k = np.where(np.less(depths, 0), 1, top_k)
        self.backend.cut(
            self.logits,
            self.indices,
            np.full(count, np.minimum(top_k, width), np.int32),
            np.full(count, top_p, np.float32),
            np.full(count, np.fmax(depths, 0), np.float32),
            np.full(count, np.minimum(min_keep, width), np.int32),
        )


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def floats(values: Iterable[float]) -> Floats:
    return np.fromiter(values, np.float32)


def add_biases(backend: Backend, logits: Buffer, indices: Sequence[int], biases: Sequence[dict[int, float]]) -> None:
    rows: list[int] = []
    tokens: list[int] = []
    amounts: list[float] = []
    for index, each in zip(indices, biases, strict=True):
        rows += [index] * len(each)
        tokens += each
        amounts += each.values()
    if tokens:
        backend.edit(logits, ints(rows), ints(tokens), floats([1.0] * len(tokens)), floats(amounts))


def top_k(w: WideRows) -> None:
    w.cut(top_k=w.setting("top_k"))


def penalties(w: WideRows) -> None:
    _penalise(w, "PENALTIES")


def dry(w: WideRows) -> None:
    _penalise(w, "DRY")


def _penalise(w: WideRows, penalty: Penalty) -> None:
    w.backend.edit(w.logits, *w.edit_list.of(penalty, [row.history for row in w.rows], w.indices))


def top_n_sigma(w: WideRows) -> None:
    w.cut(depths=w.setting("top_n_sigma") * w.backend.deviation(w.logits, w.indices))


def top_a(w: WideRows) -> None:
    w.cut(depths=-np.log(w.setting("top_a")) - w.best_log_chances(1)[1][:, 0])


def top_p(w: WideRows) -> None:
    """A min-p that comes next is done in the same cut. It is usually the tighter, which spares top-p's search."""
    depths = [inf] * len(w.rows)
    for index, (row, place) in enumerate(zip(w.rows, w.places, strict=True)):
        if row.chain[place + 1 : place + 2] == ("min_p",):
            depths[index] = -log(row.settings.min_p)
            w.places[index] += 1
    w.cut(top_p=w.setting("top_p"), depths=depths, min_keep=w.setting("min_keep"))


def min_p(w: WideRows) -> None:
    w.cut(depths=-np.log(w.setting("min_p")), min_keep=w.setting("min_keep"))


def xtc(w: WideRows) -> None:
    struck = [index for index, row in enumerate(w.rows) if row.xtc_strikes(w.places[index])]
    if not struck:
        return
    w = WideRows(w.backend, w.logits, w.edit_list, w.indices[struck], [w.rows[index] for index in struck], [])
    tokens, log_chances = w.best_log_chances(int(max(xtc_tokens(row.settings) for row in w.rows)))
    dropped = ((np.exp(log_chances) >= w.setting("xtc_threshold")[:, None]).sum(axis=1) - 1).clip(0)
    dropped[(log_chances > -inf).sum(axis=1) - dropped < w.setting("min_keep")] = 0
    bans = [dict.fromkeys(best[:count].tolist(), -inf) for best, count in zip(tokens, dropped, strict=True)]
    add_biases(w.backend, w.logits, w.indices.tolist(), bans)


def temperature(w: WideRows) -> None:
    w.backend.divide(
        w.logits, w.indices, w.setting("temperature").clip(MIN_TEMPERATURE, MAX_TEMPERATURE).astype(np.float32)
    )


def mirostat_mu(row: SamplingState) -> float:
    return 2 * row.settings.mirostat_tau if row.state is None else row.state


def mirostat_1(w: WideRows) -> None:
    """Fits Zipf's exponent to the best tokens, and keeps as many as should give a surprise of mu."""
    _, logits = w.backend.top_k(w.logits, w.indices, _MIROSTAT_TOKENS)
    known = logits[:, 1:] > -inf
    steps = np.where(known, np.log1p(1 / np.arange(1, _MIROSTAT_TOKENS)), 0)
    falls = np.where(known, -np.diff(logits.astype(np.float64)), 0)
    exponents = (steps * falls).cumsum(axis=1)[:, -1] / (steps * steps).cumsum(axis=1)[:, -1]
    excess, mu = exponents - 1, np.array([mirostat_mu(row) for row in w.rows])
    counts = (excess * np.exp2(mu) / (1 - float(w.logits.width) ** -excess)) ** (1 / exponents)
    w.cut(top_k=np.fmax(np.floor(counts), 1))


def mirostat_2(w: WideRows) -> None:
    w.cut(depths=np.array([mirostat_mu(row) for row in w.rows]) * log(2) + w.best_log_chances(1)[1][:, 0])
