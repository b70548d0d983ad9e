"""Records the launches of a mixture of experts. Their grids cover any routing, so the host never reads the routing."""

from itertools import accumulate

import numpy as np

from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.layouts import STRIP_ROWS, divide_up
from treadle.kernels.cuda.matmul.multiply import (
    DeviceRows,
    ExpertRouting,
    MatmulLauncher,
    PreparedInputs,
    Product,
    block_shape_for,
    gated_products,
    take_same_inputs,
)
from treadle.kernels.cuda.runtime.launcher import ELEMENTWISE_THREADS, WARP_THREADS, KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.recorder import StepRecorder
from treadle.kernels.cuda.runtime.variants import EXPERT_KERNELS
from treadle.kernels.tensors import DeviceBuffer, ExpertWeights, RoutingRule


class ExpertOperations:
    """The `Backend` operations of a mixture of experts."""

    def __init__(self, recorder: StepRecorder, kernels: KernelCache, matmul: MatmulLauncher) -> None:
        self._recorder = recorder
        self._kernels = kernels
        self._matmul = matmul

    def route(self, routing: DeviceBuffer, logits: DeviceBuffer, rule: RoutingRule) -> None:
        kernel = self._kernels[EXPERT_KERNELS]["route"]
        recorder = self._recorder
        with recorder.operation():
            arguments = (
                routing.data,
                logits.data,
                recorder.row_count(logits.rows),
                logits.width,
                rule.experts_per_token,
                rule.scoring == "softmax",
                rule.choice_bias.data if rule.choice_bias else None,
                rule.groups,
                rule.used_groups,
                rule.renormalises,
                float(rule.scale),
                rule.expert_scales.data if rule.expert_scales else None,
            )
            recorder.add_launch(logits.rows, lambda rows: kernel((rows,), *arguments))

    def mix_experts(
        self, out: DeviceBuffer, x: DeviceBuffer, routing: DeviceBuffer, experts: ExpertWeights, add: bool = True
    ) -> None:
        kernels = self._kernels[EXPERT_KERNELS]
        formats = [matrix.format for matrix in (experts.gate, experts.up, experts.down)]
        used = routing.width // 2
        sizes = layouts.expert_scratch_sizes(
            formats, x.rows.capacity, x.width, experts.down.columns, experts.count, used
        )
        sort_threads = WARP_THREADS * divide_up(experts.count, WARP_THREADS)
        column_blocks = divide_up(out.width, ELEMENTWISE_THREADS)
        recorder = self._recorder

        def launch(rows: int) -> None:
            inputs, down_inputs, outputs, *lists = map(recorder.scratch.after, accumulate(sizes[:-1], initial=0))
            outputs = outputs.viewed_as(np.float32)
            sorted_rows, runs = (array.viewed_as(np.int32) for array in lists)
            expert_strips = experts.gate.rows // STRIP_ROWS
            shape = block_shape_for(divide_up(rows * used, experts.count), expert_strips, self._matmul.multiprocessors)
            max_runs = layouts.max_expert_runs(rows * used, experts.count, shape.rows)

            kernels["sort_by_expert"](
                (1,), sorted_rows, runs, routing.data, row_count, used, shape.rows, threads=sort_threads
            )
            sorting = ExpertRouting(used, sorted_rows, runs, max_runs, shape)
            self._run_experts(
                experts, DeviceRows(x.data, x.width, row_count), rows, sorting, inputs, down_inputs, outputs
            )
            kernels["combine_experts"](
                (rows, column_blocks), out.data, row_count, out.width, outputs, sorted_rows, routing.data, used, add
            )

        with recorder.operation():
            row_count = recorder.row_count(x.rows)
            recorder.reserve_scratch(sum(sizes))
            recorder.add_launch(x.rows, launch)

    def _run_experts(
        self,
        experts: ExpertWeights,
        x: DeviceRows,
        rows: int,
        routing: ExpertRouting,
        inputs: DeviceArray,
        down_inputs: DeviceArray,
        outputs: DeviceArray,
    ) -> None:
        """Leave each assignment's output in its sorted row of `outputs`, which holds the gated products before that."""
        matmul = self._matmul
        gate_bias, up_bias, down_bias = (bias.data for bias in experts.biases) if experts.biases else (None, None, None)
        intermediate = DeviceRows(outputs, experts.down.columns, x.row_count)
        for_gate = PreparedInputs(inputs, experts.gate.format)
        for_up = PreparedInputs(inputs, experts.up.format)
        for_down = PreparedInputs(down_inputs, experts.down.format)

        *gate_alone, gated = gated_products(intermediate, experts.gate, experts.up, experts.gating, gate_bias, up_bias)
        matmul.prepare(for_gate, rows, x, routing)
        for product in gate_alone:
            matmul.multiply(product, rows, for_gate, routing=routing)
        if not take_same_inputs(for_gate.format, for_up.format):
            matmul.prepare(for_up, rows, x, routing)
        matmul.multiply(gated, rows, for_up, for_down, routing)
        down = Product(DeviceRows(outputs, x.width, x.row_count), [experts.down], bias=down_bias)
        matmul.multiply(down, rows, for_down, routing=routing)
