"""The launches of one layer's experts. Their grids cover any routing, so the host never needs to read the routing."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.layouts import divide_up
from treadle.kernels.cuda.matmul.multiply import DeviceRows, ExpertRouting, MatmulLauncher, block_shape_for
from treadle.kernels.cuda.runtime.launcher import ELEMENTWISE_THREADS, WARP_THREADS, KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.variants import EXPERT_KERNELS
from treadle.kernels.tensors import DeviceBuffer, ExpertWeights, WeightMatrix


class ExpertsLauncher:
    """Launches `Backend.mix_experts`. It needs `scratch_bytes` of scratch space."""

    def __init__(
        self,
        kernels: KernelCache,
        codebooks: Mapping[str, DeviceArray],
        out: DeviceArray,
        x: DeviceRows,
        routing: DeviceBuffer,
        experts: ExpertWeights,
    ) -> None:
        def launcher_for(matrix: WeightMatrix) -> MatmulLauncher:
            return MatmulLauncher(kernels, matrix.format, codebooks.get(matrix.format))

        self._kernels = kernels[EXPERT_KERNELS]
        self._x = x
        self._experts = experts
        self._out = out
        self._routing = routing
        self._gate = launcher_for(experts.gate)
        self._up = launcher_for(experts.up)
        self._down = launcher_for(experts.down)

        formats = [matrix.format for matrix in (experts.gate, experts.up, experts.down)]
        sizes = layouts.expert_scratch_sizes(
            formats, routing.rows.capacity, x.width, experts.down.columns, experts.count, routing.width // 2
        )
        self._scratch_offsets = list(accumulate(sizes[:-1], initial=0))
        self.scratch_bytes = sum(sizes)

    def launch(self, scratch: DeviceArray, rows: int) -> None:
        """Run the rows' experts, and add the weighted results to `out`."""
        x = self._x
        experts = self._experts
        expert_count = experts.count
        used = self._routing.width // 2
        assignments = rows * used

        inputs, outputs, sorted_rows, runs = map(scratch.after, self._scratch_offsets)
        outputs = outputs.viewed_as(np.float32)
        sorted_rows = sorted_rows.viewed_as(np.int32)
        runs = runs.viewed_as(np.int32)
        # These two share their memory: each is done with before the next is written.
        intermediate = DeviceRows(outputs, experts.down.columns, x.row_count)
        expert_outputs = DeviceRows(outputs, x.width, x.row_count)

        shape = block_shape_for(divide_up(assignments, expert_count))
        max_runs = layouts.max_expert_runs(assignments, expert_count, shape.rows)
        routing = ExpertRouting(used, sorted_rows, runs, max_runs, shape)

        threads = WARP_THREADS * divide_up(expert_count, WARP_THREADS)
        self._kernels["sort_by_expert"](
            (1,), sorted_rows, runs, self._routing.data, x.row_count, used, shape.rows, threads=threads
        )

        self._gate.prepare(inputs, rows, x, None, routing)
        self._gate.multiply_routed(intermediate, inputs, experts.gate, routing)
        if experts.up.format != experts.gate.format:
            self._up.prepare(inputs, rows, x, None, routing)
        self._up.multiply_routed(intermediate, inputs, experts.up, routing, "silu")
        self._down.prepare(inputs, rows, intermediate, None, routing, is_sorted=True)
        self._down.multiply_routed(expert_outputs, inputs, experts.down, routing)

        grid = rows, divide_up(x.width, ELEMENTWISE_THREADS)
        self._kernels["combine_experts"](
            grid,
            self._out,
            x.row_count,
            x.width,
            expert_outputs.values,
            sorted_rows,
            self._routing.data,
            used,
        )
