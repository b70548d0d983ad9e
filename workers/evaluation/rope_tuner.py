"""Finds the RoPE setting with the lowest perplexity. It decides what to try, and is handed a way to measure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from math import exp, log

from treadle.workers.models.rope_scaling import Stretch

FAMILIES = ("base", "yarn", "linear")
TOLERANCE = 0.06  # in the logarithm of a setting
FLAT = 0.003  # in the logarithm of the perplexity
INCOHERENT_TIMES = 3.0  # the far end may be this much worse than the best that any setting did near the start
HOPELESS_PERPLEXITY = 300.0  # no sound model is this bad at ordinary text
_GOLDEN = 0.382
_BASES, _SCALES = (log(10), log(1e12)), (log(1 / 1024), 0.0)


@dataclass(frozen=True, slots=True)
class Scores:
    perplexity: float  # of the whole context
    near: float  # of its first quarter
    far: float  # of its last quarter
    curve: tuple[float, ...] = ()  # of equal stretches of it, in order

    @property
    def loss(self) -> float:
        """Scaling costs short prompts something, so both ends count alike."""
        return (log(self.near) + log(self.far)) / 2


@dataclass(frozen=True, slots=True)
class Trial:
    stretch: Stretch
    scores: Scores


class Tuner:
    """Tries the model's own setting and the formulas, and then narrows in on each family's low point."""

    def __init__(self, own: Stretch, formulas: list[Stretch]) -> None:
        self.trials: list[Trial] = []
        self._own = own
        by_promise = sorted(formulas, key=lambda each: ("gradient", "yarn", "ntk", "linear").index(each.name))
        self._first = [own, *(each for each in by_promise if _numbers(each) != _numbers(own))]

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.scores.loss)

    def is_coherent(self, trial: Trial) -> bool:
        best_near = min(each.scores.near for each in self.trials)
        return trial.scores.far < min(INCOHERENT_TIMES * best_near, HOPELESS_PERPLEXITY)

    def run(self, measure: Callable[[Stretch], Scores], has_time: Callable[[], bool]) -> None:
        """The first two trials are made whatever the time."""
        for stretch in self._wanted():
            if len(self.trials) >= 2 and not has_time():
                return
            self.trials.append(Trial(stretch, measure(stretch)))

    def points(self, family: str) -> list[tuple[float, Trial]]:
        """A family's trials, by the logarithm of the setting that varies in it."""
        own, found = self._own, {}
        for trial in self.trials:
            base, scale, is_yarn = _numbers(trial.stretch)
            if family == "base" and (scale, is_yarn) == _numbers(own)[1:]:
                found[log(base)] = trial
            elif family != "base" and base == own.freq_base and (scale == 1 or is_yarn == (family == "yarn")):
                found[log(scale)] = trial
        return sorted(found.items())

    def _wanted(self) -> Iterator[Stretch]:
        yield from self._first
        turns = cycle([0, 0, 1, 0, 2])  # The family that leads gets most of the time.
        while proposals := [
            (family, at) for family in self._ranked() if (at := self._next_setting(family)) is not None
        ]:
            family, at = proposals[min(next(turns), len(proposals) - 1)]
            if family == "base":
                yield Stretch(family, _rounded(at), self._own.freq_scale, self._own.is_yarn)
            else:
                yield Stretch(family, self._own.freq_base, _rounded(at), family == "yarn")

    def _ranked(self) -> list[str]:
        return sorted(FAMILIES, key=lambda family: min((t.scores.loss for _, t in self.points(family)), default=1e9))

    def _next_setting(self, family: str) -> float | None:
        """A step outwards while the best is at an edge, and then a golden section. None once the low point is found."""
        points, (least, most) = self.points(family), _BASES if family == "base" else _SCALES
        if not points:
            return None
        settings, losses = [at for at, _ in points], [trial.scores.loss for _, trial in points]
        index = losses.index(min(losses))
        best, leap = settings[index], log(4 if family == "base" else 1.5)
        # Far from its low point a curve is a rough plateau, so with nothing coherent yet the range only widens.
        if family == "base" and not self.is_coherent(points[index][1]) and settings[-1] + leap <= most:
            return settings[-1] + leap
        if index == len(points) - 1 and best + TOLERANCE < most:
            return min(best + min(leap, 2 * (best - settings[-2]) if index else leap), most)
        if index == 0 and best - TOLERANCE > least:
            return max(best - min(leap, 2 * (settings[1] - best) if len(points) > 1 else leap), least)
        sides = [side for side in (index - 1, index + 1) if 0 <= side < len(points)]
        # Two points of one height may well have the low point between them, unless they are near each other.
        gaps = [
            settings[side] - best
            for side in sides
            if abs(settings[side] - best) > TOLERANCE * (1 if losses[side] - losses[index] > FLAT else 4)
        ]
        return best + _GOLDEN * max(gaps, key=abs) if gaps else None


def _numbers(stretch: Stretch) -> tuple[float, float, bool]:
    return stretch.freq_base, stretch.freq_scale, stretch.is_yarn and stretch.freq_scale != 1


def _rounded(logarithm: float) -> float:
    """To digits that people can paste."""
    return float(f"{exp(logarithm):.4g}")
