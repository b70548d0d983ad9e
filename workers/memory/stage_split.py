"""Divides a model's layers among the stages of a pipeline, by each one's memory and speed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise

from treadle.workers.memory.gpu_placement import count_fitting
from treadle.workers.models.spec import ModelSpec

# The share of its time that a worker is taken to spend in decode. Prompts' tokens skip the output matrix.
DECODE_SHARE = 0.75

FitsStage = Callable[[int, range], bool]  # whether the stage of this index has room for these layers


def most_stages(spec: ModelSpec) -> int:
    """Return how many stages the model can be cut into. An encoder cannot be cut."""
    return 1 if spec.is_encoder else len(spec.split_points) - 1


def split_by_speed(spec: ModelSpec, speeds: Sequence[float], fits: FitsStage) -> list[range] | None:
    """Return each stage's layers, so that the slowest stage takes the least time. None if no split fits.

    A stage's time is the weights that it multiplies a token by, over its speed. The first has the output matrix too.
    """
    work = list(accumulate((layer.active_parameters for layer in spec.layers), initial=0))  # before each layer
    work[0] -= int(DECODE_SHARE * spec.head.output.tensor.size)
    run_works = {work[stop] - work[start] for start, stop in combinations(spec.split_points, 2)}
    limits = sorted({run_work / speed for run_work in run_works for speed in speeds})

    def split_within(limit: float) -> list[range] | None:
        def is_allowed(stage: int, layers: range) -> bool:
            return (work[layers.stop] - work[layers.start]) / speeds[stage] <= limit and fits(stage, layers)

        return fill_in_order(spec, len(speeds), is_allowed)

    too_low = count_fitting(range(len(limits)), lambda index: split_within(limits[index]) is None)
    return split_within(limits[too_low]) if too_low < len(limits) else None


def split_by_shares(spec: ModelSpec, shares: Sequence[float]) -> list[range]:
    """Return each stage's layers in proportion to its share, as nearly as gives every stage some."""
    points = spec.split_points
    totals = list(accumulate(shares))
    indices = [0]
    for stage, total in enumerate(totals[:-1], 1):
        wanted = spec.num_layers * total / totals[-1]
        allowed = range(indices[-1] + 1, len(points) - (len(shares) - stage))
        indices.append(min((abs(points[index] - wanted), index) for index in allowed)[1])
    return [range(points[start], points[stop]) for start, stop in pairwise([*indices, -1])]


def fill_in_order(spec: ModelSpec, stage_count: int, fits: FitsStage) -> list[range] | None:
    """Give each stage as many layers as fit and leave some for each later one. None if that does not place them all."""
    runs = []
    start = 0
    for stage in range(stage_count - 1):
        later_stages = stage_count - 1 - stage
        stops = [point for point in spec.split_points[:-later_stages] if point > start]
        fitting = count_fitting(stops, _StopTest(fits, stage, start))
        if not fitting:
            return None
        runs.append(range(start, stops[fitting - 1]))
        start = runs[-1].stop
    runs.append(range(start, spec.num_layers))
    return runs if fits(stage_count - 1, runs[-1]) else None


@dataclass(frozen=True, slots=True)
class _StopTest:
    """Tells whether a stage that starts at one layer may stop at another."""

    fits: FitsStage
    stage: int
    start: int

    def __call__(self, stop: int) -> bool:
        return self.fits(self.stage, range(self.start, stop))
