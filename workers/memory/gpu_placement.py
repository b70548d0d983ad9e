"""Divides a model's layers among the CPU and a worker's GPUs. The GPUs get the last layers, as in llama.cpp."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from treadle.workers.memory.footprint import Footprint, FootprintCalculator
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class DeviceLayers:
    """A run of consecutive layers on one device.

    The model's first layer brings the embedding with it, and its last layer the output matrix.
    """

    gpu: int | None  # an index among the worker's GPUs; None is the CPU
    layers: range
    footprint: Footprint


class LayerPlacer:
    """Places layers on GPUs that may each take up to their `budget_bytes`.

    The GPUs share the layers as `tensor_split` says. If it is empty, the last GPU is filled first.
    """

    def __init__(
        self,
        spec: ModelSpec,
        budget_bytes: Sequence[int],
        tensor_split: tuple[float, ...],
    ) -> None:
        self.budget_bytes = budget_bytes
        self.on_cpu = FootprintCalculator(spec, on_gpu=False)
        self.on_gpu = FootprintCalculator(spec, on_gpu=True)
        self._total_layers = spec.num_layers
        self._tensor_split = tensor_split

    def max_gpu_layers(self, sizes: WorkerSizes) -> int:
        """Return the most layers that fit on the GPUs."""
        if self._tensor_split:
            return next(count for count in range(self._total_layers, -1, -1) if self.fits(count, sizes))
        return sum(self._packed_counts(self._total_layers, sizes))

    def fits(self, gpu_layers: int, sizes: WorkerSizes) -> bool:
        """Return whether the GPUs have room for this many layers."""
        return self._place_within_budgets(gpu_layers, sizes) is not None

    def place(self, gpu_layers: int, sizes: WorkerSizes) -> tuple[DeviceLayers, ...]:
        """Put `gpu_layers` on the GPUs and the rest on the CPU. If they do not fit, some run `is_over_budget`."""
        runs = self._place_within_budgets(gpu_layers, sizes)
        return runs or self._runs(self._proportional_counts(gpu_layers), sizes)

    def is_over_budget(self, run: DeviceLayers) -> bool:
        return run.gpu is not None and run.footprint.total_bytes > self.budget_bytes[run.gpu]

    def _place_within_budgets(self, gpu_layers: int, sizes: WorkerSizes) -> tuple[DeviceLayers, ...] | None:
        counts = self._proportional_counts(gpu_layers) if self._tensor_split else self._packed_counts(gpu_layers, sizes)
        if sum(counts) != gpu_layers:
            return None
        runs = self._runs(counts, sizes)
        return None if any(map(self.is_over_budget, runs)) else runs

    def _packed_counts(self, gpu_layers: int, sizes: WorkerSizes) -> list[int]:
        """Return how many of the last `gpu_layers` each GPU has room for, when they are filled from the last."""
        counts: list[int] = []
        for budget_bytes in reversed(self.budget_bytes):
            unplaced = range(self._total_layers - gpu_layers, self._total_layers - sum(counts))
            counts.insert(0, self._count_last_that_fit(unplaced, budget_bytes, sizes))
        return counts

    def _count_last_that_fit(self, layers: range, budget_bytes: int, sizes: WorkerSizes) -> int:
        def fits_from(start: int) -> bool:
            return self.on_gpu.footprint(range(start, layers.stop), sizes).total_bytes <= budget_bytes

        return count_fitting(layers[::-1], fits_from)

    def _proportional_counts(self, gpu_layers: int) -> list[int]:
        """Return how many layers each GPU gets in proportion to --tensor-split, or else to the budgets."""
        if not self.budget_bytes:
            return []
        shares = self._tensor_split or [budget + 1.0 for budget in self.budget_bytes]  # which cannot all be 0
        running_totals = list(accumulate(shares, initial=0.0))
        bounds = [round(gpu_layers * (total / running_totals[-1])) for total in running_totals]
        return [stop - start for start, stop in pairwise(bounds)]

    def _runs(self, gpu_counts: list[int], sizes: WorkerSizes) -> tuple[DeviceLayers, ...]:
        """Return the runs for this many layers on each GPU. A device with no layers has no run."""
        cpu_count = self._total_layers - sum(gpu_counts)
        runs = []
        start = 0
        for gpu, count in [(None, cpu_count), *enumerate(gpu_counts)]:
            if count > 0:
                layers = range(start, start + count)
                calculator = self.on_cpu if gpu is None else self.on_gpu
                runs.append(DeviceLayers(gpu, layers, calculator.footprint(layers, sizes)))
            start += count
        return tuple(runs)


def count_fitting(candidates: range, fits: Callable[[int], bool]) -> int:
    """Return how many candidates fit, by binary search. Those that fit must all come before the others."""
    return bisect_left(candidates, True, key=lambda candidate: not fits(candidate))
