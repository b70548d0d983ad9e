"""Records dense matmuls in a step, with as few launches as their order allows.

A matmul's activations must first be prepared. If the launch just before was a matmul that wrote them, it prepares them
too. It is still reading its own prepared inputs then, so the two halves of the scratch space take turns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.matmul.multiply import (
    DeviceRows,
    MatmulLauncher,
    PreparedInputs,
    Product,
    RowHeads,
    gated_products,
    take_same_inputs,
)
from treadle.kernels.cuda.runtime.recorded_step import LaunchForRows
from treadle.kernels.cuda.runtime.recorder import StepRecorder
from treadle.kernels.tensors import Bias, Columns, DeviceBuffer, Gating, RmsNorm, RowCount, WeightMatrix


class _InputsPlace(NamedTuple):
    """`PreparedInputs` before the scratch space is allocated."""

    half: int
    format: str
    norm: RmsNorm | None


@dataclass(slots=True)
class _RecordedMatmul:
    product: Product
    inputs: _InputsPlace
    next_inputs: _InputsPlace | None = None  # which the following matmul may set

    def writes_all_of(self, x: DeviceRows) -> bool:
        return self.product.out == x and not x.heads and self.product.matrices[0].rows == x.width


class ProjectionOperations:
    """The `Backend` operations that multiply by dense matrices."""

    def __init__(self, recorder: StepRecorder, matmul: MatmulLauncher) -> None:
        self._recorder = recorder
        self._matmul = matmul
        self._latest: tuple[LaunchForRows, _RecordedMatmul] | None = None

    def project(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        matrices: Sequence[WeightMatrix],
        norm: RmsNorm | None = None,
        add: bool = False,
        bias: Bias | None = None,
        cap: float = 0.0,
    ) -> None:
        with self._recorder.operation():
            products = []
            column = 0
            for _, neighbours in groupby(matrices, lambda matrix: matrix.format):
                same_format = list(neighbours)
                own_bias = bias.data.after(column) if bias else None
                products.append(
                    Product(self._rows_of(out, column), same_format, "add" if add else "write", own_bias, cap)
                )
                column += sum(matrix.rows for matrix in same_format)
            self._multiply(x.rows, self._rows_of(x), norm, _with_stride_of(bias, products))

    def project_gated(
        self,
        out: DeviceBuffer,
        x: DeviceBuffer,
        gate: WeightMatrix,
        up: WeightMatrix,
        norm: RmsNorm | None = None,
        activation: Gating = "silu",
        bias: Bias | None = None,
    ) -> None:
        biases = (bias.data, bias.data.after(out.width)) if bias else (None, None)
        with self._recorder.operation():
            products = gated_products(self._rows_of(out), gate, up, activation, *biases)
            self._multiply(x.rows, self._rows_of(x), norm, _with_stride_of(bias, products))

    def project_heads(self, out: Columns, x: Columns, stack: WeightMatrix) -> None:
        with self._recorder.operation():
            out_rows, x_rows = (
                self._rows_of(view.buffer, view.start, RowHeads(view.count, view.width, view.stride))
                for view in (out, x)
            )
            self._multiply(x.buffer.rows, x_rows, None, [Product(out_rows, [stack])])

    def _rows_of(self, buffer: DeviceBuffer, first_column: int = 0, heads: RowHeads | None = None) -> DeviceRows:
        return DeviceRows(buffer.data.after(first_column), buffer.width, self._recorder.row_count(buffer.rows), heads)

    def _multiply(self, rows: RowCount, x: DeviceRows, norm: RmsNorm | None, products: Sequence[Product]) -> None:
        """Multiply norm(x) for each of `products` in turn."""
        inputs = None
        for product in products:
            format = product.matrices[0].format
            if inputs is None or not take_same_inputs(inputs.format, format):
                inputs = self._prepare(rows, x, norm, format)
            self._add_matmul(rows, _RecordedMatmul(product, inputs))

    def _prepare(self, rows: RowCount, x: DeviceRows, norm: RmsNorm | None, format: str) -> _InputsPlace:
        heads = x.heads_or_whole
        self._recorder.reserve_scratch(layouts.matmul_scratch_bytes(format, rows.capacity, heads.width, heads.runs))
        if self._latest:
            launch, previous = self._latest
            if launch is self._recorder.latest_launch and previous.writes_all_of(x):
                previous.next_inputs = _InputsPlace(1 - previous.inputs.half, format, norm)
                return previous.next_inputs
        place = _InputsPlace(0, format, norm)
        self._recorder.add_launch(rows, lambda count: self._matmul.prepare(self._in_scratch(place), count, x))
        return place

    def _add_matmul(self, row_count: RowCount, matmul: _RecordedMatmul) -> None:
        def launch(rows: int) -> None:
            next_inputs = self._in_scratch(matmul.next_inputs) if matmul.next_inputs else None
            self._matmul.multiply(matmul.product, rows, self._in_scratch(matmul.inputs), next_inputs)

        self._recorder.add_launch(row_count, launch)
        self._latest = launch, matmul

    def _in_scratch(self, place: _InputsPlace) -> PreparedInputs:
        scratch = self._recorder.scratch
        half_bytes = scratch.size // (2 * layouts.ALIGNMENT_BYTES) * layouts.ALIGNMENT_BYTES
        return PreparedInputs(scratch.after(place.half * half_bytes), place.format, place.norm)


def _with_stride_of(bias: Bias | None, products: Sequence[Product]) -> list[Product]:
    stride = bias.width if isinstance(bias, DeviceBuffer) else 0
    return [product._replace(bias_stride=stride) for product in products]
