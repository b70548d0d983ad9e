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

    The model's first layer brings the embedding with it, and its last layer the output matrix. The CPU's run also
    holds the experts that the GPUs' runs leave to it, and then it may have no layers.
    """

    gpu: int | None  # an index among the worker's GPUs; None is the CPU
    layers: range
    footprint: Footprint
    cpu_expert_layers: tuple[int, ...] = ()  # those of a GPU's layers whose experts are on the CPU


@dataclass(frozen=True, slots=True)
class LayerPlacer:
    """Places layers on GPUs that may each take up to their `budget_bytes`.

    The GPUs share the layers as `tensor_split` says. If it is empty, the last GPU is filled first. A device's layers
    begin only at one of the model's `split_points`.
    """

    spec: ModelSpec
    on_cpu: FootprintCalculator
    on_gpu: FootprintCalculator
    budget_bytes: Sequence[int]
    tensor_split: tuple[float, ...]
    cpu_experts: frozenset[int] = frozenset()  # the layers whose experts are on the CPU, wherever the rest of them is

    def max_gpu_layers(self, sizes: WorkerSizes) -> int:
        """Return the most layers that fit on the GPUs."""
        total = self.spec.num_layers
        if self.tensor_split:
            return next(total - start for start in self.spec.split_points if self.fits(total - start, sizes))
        return sum(self._packed_counts(total, sizes))

    def fits(self, gpu_layers: int, sizes: WorkerSizes) -> bool:
        """Return whether the GPUs have room for this many layers."""
        return self._place_within_budgets(gpu_layers, sizes) is not None

    def place(self, gpu_layers: int, sizes: WorkerSizes) -> tuple[DeviceLayers, ...]:
        """Put `gpu_layers` on the GPUs and the rest on the CPU. If they do not fit, some run `is_over_budget`."""
        runs = self._place_within_budgets(gpu_layers, sizes)
        return runs or self._runs(self._proportional_counts(gpu_layers), sizes)

    def is_over_budget(self, run: DeviceLayers) -> bool:
        return run.gpu is not None and run.footprint.total_bytes > self.budget_bytes[run.gpu]

    def cpu_footprint(self, gpu_layers: int, sizes: WorkerSizes) -> Footprint:
        """Return what is left in RAM when the GPUs have this many layers."""
        return self.on_cpu.footprint(range(self.spec.num_layers - gpu_layers), sizes, self.cpu_experts)

    def _place_within_budgets(self, gpu_layers: int, sizes: WorkerSizes) -> tuple[DeviceLayers, ...] | None:
        counts = self._proportional_counts(gpu_layers) if self.tensor_split else self._packed_counts(gpu_layers, sizes)
        if sum(counts) != gpu_layers:
            return None
        runs = self._runs(counts, sizes)
        return None if any(map(self.is_over_budget, runs)) else runs

    def _packed_counts(self, gpu_layers: int, sizes: WorkerSizes) -> list[int]:
        """Return how many of the last `gpu_layers` each GPU has room for, when they are filled from the last."""
        total = self.spec.num_layers
        counts: list[int] = []
        for budget_bytes in reversed(self.budget_bytes):
            unplaced = range(total - gpu_layers, total - sum(counts))
            counts.insert(0, self._count_last_that_fit(unplaced, budget_bytes, sizes))
        return counts

    def _count_last_that_fit(self, layers: range, budget_bytes: int, sizes: WorkerSizes) -> int:
        def fits_from(start: int) -> bool:
            footprint = self.on_gpu.footprint(range(start, layers.stop), sizes, self.cpu_experts)
            return footprint.total_bytes <= budget_bytes

        starts = [start for start in reversed(self.spec.split_points) if start in layers]
        fitting = count_fitting(starts, fits_from)
        return layers.stop - starts[fitting - 1] if fitting else 0

    def _proportional_counts(self, gpu_layers: int) -> list[int]:
        """Return how many layers each GPU gets in proportion to --tensor-split, or else to the budgets."""
        if not self.budget_bytes:
            return []
        shares = self.tensor_split or [budget + 1.0 for budget in self.budget_bytes]  # which cannot all be 0
        running_totals = list(accumulate(shares, initial=0.0))
        first = self.spec.num_layers - gpu_layers
        bounds = [first + round(gpu_layers * (total / running_totals[-1])) for total in running_totals]
        return [stop - start for start, stop in pairwise(map(self._nearest_split_point, bounds))]

    def _nearest_split_point(self, layer: int) -> int:
        return min(self.spec.split_points, key=lambda point: abs(point - layer))

    def _runs(self, gpu_counts: list[int], sizes: WorkerSizes) -> tuple[DeviceLayers, ...]:
        """Return the runs for this many layers on each GPU. A device that holds nothing has no run."""
        start = self.spec.num_layers - sum(gpu_counts)
        runs = []
        if start > 0 or self.cpu_experts:
            runs.append(DeviceLayers(None, range(start), self.cpu_footprint(sum(gpu_counts), sizes)))
        for gpu, count in enumerate(gpu_counts):
            if count > 0:
                layers = range(start, start + count)
                footprint = self.on_gpu.footprint(layers, sizes, self.cpu_experts)
                runs.append(DeviceLayers(gpu, layers, footprint, tuple(sorted(self.cpu_experts.intersection(layers)))))
            start += count
        return tuple(runs)


def count_fitting(candidates: Sequence[int], fits: Callable[[int], bool]) -> int:
    """Return how many candidates fit, by binary search. Those that fit must all come before the others."""
    return bisect_left(candidates, True, key=lambda candidate: not fits(candidate))
