"""The launches of one layer's experts. Their grids cover any routing, so the host never needs to learn it."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from treadle.kernels.backend import Experts, Norm
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.launcher import Kernels
from treadle.kernels.cuda.layouts import divide_up
from treadle.kernels.cuda.matmul import Matmul, Routes, Table, shape_for
from treadle.kernels.cuda.memory import Array


class Mixture:
    """`Backend.add_experts` for up to `max_rows` of `x`."""

    def __init__(
        self, kernels: Kernels, codebooks: Mapping[str, Array], x: Table, max_rows: int, experts: Experts, norm: Norm
    ) -> None:
        matrices = experts.router, experts.gate, experts.up, experts.down
        self._kernels, self._x, self._experts, self._norm = kernels[layouts.EXPERTS], x, experts, norm
        self._matmuls = [Matmul(kernels, matrix.format, codebooks.get(matrix.format)) for matrix in matrices]
        formats = [matrix.format for matrix in matrices]
        sizes = layouts.experts_parts(
            formats, max_rows, x.width, experts.down.columns, experts.router.rows, experts.used
        )
        *self._offsets, self.scratch_bytes = accumulate(sizes, initial=0)

    def launch(self, scratch: Array, rows: int) -> None:
        x, experts, norm, (router, gate, up, down) = self._x, self._experts, self._norm, self._matmuls
        count, used = experts.router.rows, experts.used
        inputs, *parts = map(scratch.after, self._offsets)
        values, shares = (part.viewed_as(np.float32) for part in parts[:2])
        chosen, places, runs = (part.viewed_as(np.int32) for part in parts[2:])
        # Each of these is done with before the next is written.
        scores, inner, outputs = (Table(values, width, x.count) for width in (count, experts.down.columns, x.width))
        shape = shape_for(divide_up(rows * used, count))
        routes = Routes(used, places, runs, layouts.max_runs(rows * used, count, shape.block_rows), shape)

        router.prepare(inputs, rows, x, norm)
        router.multiply(scores, rows, inputs, [experts.router])
        self._kernels["choose"]((rows,), chosen, shares, values, x.count, count, used)
        threads = 32 * divide_up(count, 32)
        self._kernels["place"]((1,), places, runs, chosen, x.count, used, shape.block_rows, threads=threads)

        gate.prepare(inputs, rows, x, norm, routes)
        gate.multiply_routed(inner, inputs, experts.gate, routes)
        if experts.up.format != experts.gate.format:
            up.prepare(inputs, rows, x, norm, routes)
        up.multiply_routed(inner, inputs, experts.up, routes, "silu")
        down.prepare(inputs, rows, inner, None, routes, placed=True)
        down.multiply_routed(outputs, inputs, experts.down, routes)
        grid = rows, divide_up(x.width, 256)
        self._kernels["combine"](grid, x.values, x.count, x.width, values, places, shares, used)
