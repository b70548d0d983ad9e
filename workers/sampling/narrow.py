"""The stages on [rows, k] candidates, each over all the rows that use it at once.

Between stages a row's survivors come first, best first, and the rest have a logit of -inf. Sums run from the left, in
`cumsum`: NumPy's `sum` pairs its terms by the array's width, which would tie a row's bits to its neighbours' k.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import MAX_LOGIT, Floats, Ints
from treadle.kernels.cpu.history import penalise
from treadle.workers.sampling.row import Row

Doubles = NDArray[np.float64]

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-20, 1e30


@dataclass(slots=True)
class Candidates:
    rows: list[Row]
    places: list[int]  # how far each row is along its chain
    tokens: Ints  # [rows, k]
    logits: Floats  # [rows, k]

    def setting(self, name: str) -> Doubles:
        return self.column(attrgetter(f"settings.{name}"))

    def column(self, value: Callable[[Row], float]) -> Doubles:
        return np.fromiter(map(value, self.rows), np.float64, len(self.rows))[:, None]

    @property
    def ranks(self) -> NDArray[np.intp]:
        return np.arange(self.logits.shape[1])

    @property
    def alive(self) -> NDArray[np.bool_]:
        return self.logits > -np.inf

    def below_best(self) -> Doubles:
        return np.asarray(np.subtract(self.logits, self.logits[:, :1], dtype=np.float64))

    def log_chances(self) -> Doubles:
        below = self.below_best()
        return np.asarray(below - np.log(total(np.exp(below))))

    def keep_first(self, counts: NDArray[np.number], at_least_min_keep: bool = False) -> None:
        least = np.maximum(self.setting("min_keep"), 1) if at_least_min_keep else 1
        self.logits[self.ranks >= np.maximum(counts, least)] = -np.inf

    def keep_within(self, depths: Doubles, at_least_min_keep: bool = False) -> None:
        self.keep_first(count(self.below_best() >= -depths), at_least_min_keep)

    def replace(self, logits: Doubles) -> None:
        self.logits = np.where(self.alive, logits.clip(-MAX_LOGIT, MAX_LOGIT), -np.inf).astype(np.float32)

    def sort(self) -> None:
        """Sorts integers that hold a logit and its token, so that the lower id wins a tie as it does on the backend."""
        keys = _ordered((0 - self.logits).view(np.int32)).astype(np.int64) << 32 | self.tokens
        keys.sort(axis=1)
        self.tokens, self.logits = keys.astype(np.int32), 0 - _ordered((keys >> 32).astype(np.int32)).view(np.float32)


def _ordered(bits: Ints) -> Ints:
    """Makes floats' bits order as the floats do, and is its own inverse."""
    return np.asarray(bits ^ (bits >> 31 & 0x7FFFFFFF))


def total(values: Doubles) -> Doubles:
    return values.cumsum(axis=1)[:, -1:]


def count(truths: NDArray[np.bool_]) -> NDArray[np.intp]:
    return np.asarray(truths.sum(axis=1, keepdims=True))


def _entropy(c: Candidates, log_chances: Doubles) -> Doubles:
    return -total(np.where(c.alive, np.exp(log_chances) * log_chances, 0))


def top_k(c: Candidates) -> None:
    c.keep_first(c.setting("top_k"))


def greedy(c: Candidates) -> None:
    c.logits[:, 1:] = -np.inf


def penalties(c: Candidates) -> None:
    penalise("PENALTIES", [row.history for row in c.rows], c.tokens, c.logits)


def dry(c: Candidates) -> None:
    penalise("DRY", [row.history for row in c.rows], c.tokens, c.logits)


def top_n_sigma(c: Candidates) -> None:
    below, survivors = np.where(c.alive, c.below_best(), 0), count(c.alive)
    variance = total(np.where(c.alive, below - total(below) / survivors, 0) ** 2) / survivors
    c.keep_within(c.setting("top_n_sigma") * np.sqrt(variance))


def top_a(c: Candidates) -> None:
    c.keep_within(-np.log(c.setting("top_a")) - c.log_chances()[:, :1])


def tail_free(c: Candidates) -> None:
    if c.logits.shape[1] <= 2:
        return
    counted = c.alive[:, 2:]
    bends = np.where(counted, np.abs(np.diff(np.exp(c.log_chances()), 2)), 0)
    sums = np.where(total(bends) > 1e-6, bends, counted).cumsum(axis=1)
    passed = (
        (sums > c.setting("tfs_z") * sums[:, -1:]) & counted & (c.ranks[:-2] >= np.maximum(c.setting("min_keep"), 1))
    )
    c.keep_first(np.where(passed.any(axis=1), passed.argmax(axis=1), len(c.ranks))[:, None])


def typical(c: Candidates) -> None:
    log_chances = c.log_chances()
    order = np.abs(log_chances + _entropy(c, log_chances)).argsort(axis=1, kind="stable")
    sums = np.take_along_axis(np.exp(log_chances), order, axis=1).cumsum(axis=1)
    c.tokens, c.logits = np.take_along_axis(c.tokens, order, axis=1), np.take_along_axis(c.logits, order, axis=1)
    c.keep_first(1 + count(sums <= c.setting("typical_p")), at_least_min_keep=True)


def top_p(c: Candidates) -> None:
    sums = np.exp(c.below_best()).cumsum(axis=1)
    c.keep_first(1 + count(sums < c.setting("top_p") * sums[:, -1:]), at_least_min_keep=True)


def min_p(c: Candidates) -> None:
    c.keep_within(-np.log(c.setting("min_p")), at_least_min_keep=True)


def xtc_strikes(row: Row, place: int) -> bool:
    return row.uniform(stage=1 + place) < row.settings.xtc_probability


def xtc(c: Candidates) -> None:
    strikes = np.array(list(map(xtc_strikes, c.rows, c.places)))[:, None]
    dropped = count(c.alive & (np.exp(c.log_chances()) >= c.setting("xtc_threshold"))) - 1
    c.logits[strikes & (count(c.alive) - dropped >= c.setting("min_keep")) & (c.ranks < dropped)] = -np.inf


def temperature(c: Candidates) -> None:
    c.replace(c.logits / c.setting("temperature").clip(MIN_TEMPERATURE, MAX_TEMPERATURE))


def shaped_temperature(c: Candidates) -> None:
    """A temperature that follows the entropy, and then smoothing."""
    middle, spread = c.setting("temperature"), np.maximum(c.setting("dynatemp_range"), 0)
    low, high = np.maximum(middle - spread, 0), middle + spread
    disorder = (_entropy(c, c.log_chances()) / np.log(np.maximum(count(c.alive), 2))).clip(0, 1)
    temperatures = low + (high - low) * disorder ** c.setting("dynatemp_exponent")
    c.keep_first(np.where(temperatures > 0, len(c.ranks), 1))
    c.replace(c.logits / temperatures.clip(MIN_TEMPERATURE, MAX_TEMPERATURE))

    factor, curve, below = c.setting("smoothing_factor"), c.setting("smoothing_curve"), c.below_best()
    smoothed = c.logits[:, :1] + factor / 2 * below * below * ((curve - 1) * below - (3 - curve))
    c.replace(np.where(factor > 0, smoothed, c.logits))


def adaptive_average(row: Row) -> float:
    return row.settings.adaptive_target if row.state is None else row.state


def adaptive_p(c: Candidates) -> None:
    aims = (2 * c.setting("adaptive_target") - c.column(adaptive_average)).clip(0, 1)
    distances = np.abs(np.exp(c.log_chances()) - aims) / 0.3
    c.replace(5 - 10 * distances * distances / (1 + distances))


def draw(c: Candidates) -> NDArray[np.intp]:
    """Each row's chosen column."""
    sums = np.exp(c.below_best()).cumsum(axis=1)
    return np.asarray((sums > c.column(Row.uniform) * sums[:, -1:]).argmax(axis=1))
