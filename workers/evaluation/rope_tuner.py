"""Searches for the RoPE setting with the lowest perplexity. It decides what to try, and the caller does the measuring.

A family is a line of settings along which one number varies: the base, the YaRN scale or the linear scale. Each is
searched on a logarithmic axis.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from math import exp, inf, log
from typing import NamedTuple

from treadle.workers.models.rope_scaling import ContextExtension

FAMILIES = ("base", "yarn", "linear")
TOLERANCE = 0.06  # in the logarithm of a setting: the search stops at gaps this small
FLAT_LOSS = 0.003  # in the logarithm of the perplexity: a smaller difference counts as none
INCOHERENT_RATIO = 3.0  # the far end may be this much worse than the best that any setting did near the start
HOPELESS_PERPLEXITY = 300.0  # no sound model is this bad at ordinary text

_GOLDEN_SECTION = 0.382
_METHODS_BY_PROMISE = ("gradient", "yarn", "ntk", "linear")
_RANK_ROTATION = (0, 0, 1, 0, 2)  # which family gets each trial, by rank: the best so far gets most of the time


class _SearchAxis(NamedTuple):
    """The bounds of a family's search and its longest step, all as logarithms."""

    lowest: float
    highest: float
    max_step: float


_BASE_AXIS = _SearchAxis(lowest=log(10), highest=log(1e12), max_step=log(4))
_SCALE_AXIS = _SearchAxis(lowest=log(1 / 1024), highest=0.0, max_step=log(1.5))


@dataclass(frozen=True, slots=True)
class TrialScores:
    """One setting's perplexities. The fields' names are keys of `treadle rope --tune --json`."""

    perplexity: float  # of the whole context
    near: float  # of its first quarter
    far: float  # of its last quarter
    curve: tuple[float, ...] = ()  # of equal parts of the context, in order

    @property
    def loss(self) -> float:
        """What the search minimises. RoPE scaling also harms short prompts, so `near` counts as much as `far`."""
        return (log(self.near) + log(self.far)) / 2


@dataclass(frozen=True, slots=True)
class RopeTrial:
    """A setting that was tried, and how it did."""

    setting: ContextExtension
    scores: TrialScores


class RopeTuner:
    """Tries the model's own setting and the published formulas, and then closes in on each family's minimum."""

    def __init__(self, own: ContextExtension, formulas: list[ContextExtension]) -> None:
        self.trials: list[RopeTrial] = []
        self._own = own
        by_promise = sorted(formulas, key=lambda formula: _METHODS_BY_PROMISE.index(formula.name))
        self._first_settings = [own, *(formula for formula in by_promise if not _is_equivalent(formula, own))]

    @property
    def best(self) -> RopeTrial:
        return min(self.trials, key=lambda trial: trial.scores.loss)

    def is_coherent(self, trial: RopeTrial) -> bool:
        """Return whether the model still made sense of the text at the far end of the context."""
        best_near = min(other.scores.near for other in self.trials)
        return trial.scores.far < min(INCOHERENT_RATIO * best_near, HOPELESS_PERPLEXITY)

    def run(self, measure: Callable[[ContextExtension], TrialScores], has_time: Callable[[], bool]) -> None:
        """Add to `trials` until the search ends or time runs out. The first two trials are always made."""
        for setting in self._settings_to_try():
            if len(self.trials) >= 2 and not has_time():
                return
            self.trials.append(RopeTrial(setting, measure(setting)))

    def points(self, family: str) -> list[tuple[float, RopeTrial]]:
        """Return a family's (position, trial) pairs in order. A position is the logarithm of the number that varies."""
        by_position = {}
        for trial in self.trials:
            position = self._position_in(family, trial.setting)
            if position is not None:
                by_position[position] = trial
        return sorted(by_position.items())

    def _position_in(self, family: str, setting: ContextExtension) -> float | None:
        """Return where a setting lies on a family's axis, or None if it is not of that family."""
        if family == "base":
            return log(setting.freq_base) if _has_same_scaling(setting, self._own) else None
        if setting.freq_base != self._own.freq_base:
            return None
        scale_family = "yarn" if _applies_yarn(setting) else "linear"
        if family == scale_family or setting.freq_scale == 1:  # A scale of 1 belongs to both scale families.
            return log(setting.freq_scale)
        return None

    def _settings_to_try(self) -> Iterator[ContextExtension]:
        """Yield settings one by one. Each must be in `trials` before the next is asked for."""
        yield from self._first_settings
        for rank in cycle(_RANK_ROTATION):
            proposals = [self._propose(family) for family in sorted(FAMILIES, key=self._best_loss)]
            unfinished = [setting for setting in proposals if setting]
            if not unfinished:
                return
            yield unfinished[min(rank, len(unfinished) - 1)]

    def _best_loss(self, family: str) -> float:
        return min((trial.scores.loss for _, trial in self.points(family)), default=inf)

    def _propose(self, family: str) -> ContextExtension | None:
        """Return a family's next setting, or None once its minimum is found."""
        position = self._next_position(family)
        if position is None:
            return None
        value = float(f"{exp(position):.4g}")  # to digits that people can paste
        if family == "base":
            return ContextExtension(family, value, self._own.freq_scale, self._own.is_yarn)
        return ContextExtension(family, self._own.freq_base, value, is_yarn=family == "yarn")

    def _next_position(self, family: str) -> float | None:
        """Step outwards while the best trial is at an edge, and then search by golden section."""
        points = self.points(family)
        if not points:
            return None
        axis = _BASE_AXIS if family == "base" else _SCALE_AXIS
        positions = [position for position, _ in points]
        losses = [trial.scores.loss for _, trial in points]
        best_index = losses.index(min(losses))
        best, best_trial = points[best_index]

        # Far from its minimum the loss is a noisy plateau. So until a trial is coherent, just keep raising the base.
        if family == "base" and not self.is_coherent(best_trial) and positions[-1] + axis.max_step <= axis.highest:
            return positions[-1] + axis.max_step
        if best_index == len(points) - 1 and best + TOLERANCE < axis.highest:
            gap = best - positions[-2] if len(points) > 1 else inf
            return min(best + min(axis.max_step, 2 * gap), axis.highest)
        if best_index == 0 and best - TOLERANCE > axis.lowest:
            gap = positions[1] - best if len(points) > 1 else inf
            return max(best - min(axis.max_step, 2 * gap), axis.lowest)
        return _golden_section(positions, losses, best_index)


def _golden_section(positions: list[float], losses: list[float], best_index: int) -> float | None:
    """Return a position in the larger gap beside the best point, or None if both are too small to search."""
    best = positions[best_index]
    gaps = []
    for neighbour in (best_index - 1, best_index + 1):
        if 0 <= neighbour < len(positions):
            # Two points of equal loss may well have the minimum between them, unless they are near each other.
            is_higher = losses[neighbour] - losses[best_index] > FLAT_LOSS
            min_gap = TOLERANCE if is_higher else 4 * TOLERANCE
            gap = positions[neighbour] - best
            if abs(gap) > min_gap:
                gaps.append(gap)
    return best + _GOLDEN_SECTION * max(gaps, key=abs) if gaps else None


def _applies_yarn(setting: ContextExtension) -> bool:
    """YaRN with a scale of 1 changes nothing."""
    return setting.is_yarn and setting.freq_scale != 1


def _has_same_scaling(first: ContextExtension, second: ContextExtension) -> bool:
    return first.freq_scale == second.freq_scale and _applies_yarn(first) == _applies_yarn(second)


def _is_equivalent(first: ContextExtension, second: ContextExtension) -> bool:
    return first.freq_base == second.freq_base and _has_same_scaling(first, second)
