"""The launches of matmul.cu. Activations are prepared for one format, and then multiplied by matrices in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from treadle.kernels.cuda.layouts import PANEL_COLUMNS, STRIP_ROWS, divide_up
from treadle.kernels.cuda.runtime.launcher import KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.variants import matmul_variant
from treadle.kernels.tensors import RmsNorm, WeightMatrix

# What is done with a product: it replaces the output, is added to it, or is multiplied by the output's activation.
Epilogue = Literal["write", "add", "silu", "gelu"]
_EPILOGUE_CODES = {"write": 0, "add": 1, "silu": 2, "gelu": 3}  # as in matmul.cu
_MAX_MATRICES = 3  # in one launch
_PREPARE_BLOCK_COLUMNS = 8 * PANEL_COLUMNS  # a panel for each warp


class MatmulBlockShape(NamedTuple):
    """One of the matmul kernels, and how much of the output each of its thread blocks computes."""

    kernel: str
    rows: int  # of activations
    strips: int  # of weights


def block_shape_for(rows: int) -> MatmulBlockShape:
    """Choose the kernel for a number of rows. All of them give the same bits."""
    if rows <= 16:
        return MatmulBlockShape("matmul_few", rows=8, strips=1)
    if rows <= 128:
        return MatmulBlockShape("matmul_some", rows=32, strips=2)
    return MatmulBlockShape("matmul_many", rows=64, strips=8)


@dataclass(frozen=True, slots=True)
class DeviceRows:
    """Rows of floats on the device, as a kernel takes them."""

    values: DeviceArray  # float32 [rows, width]
    width: int
    row_count: DeviceArray  # int32 [1], how many of the batch's rows are in use


class ExpertRouting(NamedTuple):
    """Which rows go to which expert, as experts.cu works it out in each step."""

    experts_per_row: int
    sorted_rows: DeviceArray  # int32 [rows, experts_per_row]
    runs: DeviceArray  # `ExpertRun` [1 + max_runs]
    max_runs: int
    block_shape: MatmulBlockShape


class MatmulLauncher:
    """Launches the matmul kernels of one format of weights.

    `rows` is how many rows a grid covers, which is at least as many as are in use. `inputs` is scratch space, which
    `prepare` writes and the two multiplications read.
    """

    def __init__(self, kernels: KernelCache, format: str, codebook: DeviceArray | None) -> None:
        self._kernels = kernels[matmul_variant(format)]
        self._codebook = codebook

    def prepare(
        self,
        inputs: DeviceArray,
        rows: int,
        x: DeviceRows,
        norm: RmsNorm | None,
        routing: ExpertRouting | None = None,
        is_sorted: bool = False,
    ) -> None:
        """Norm `x`, and write it to `inputs` in the form that this format's weights multiply.

        With `routing`, a row is written once for each of its experts, in the order sorted by expert. `is_sorted` says
        that `x` is in that order already.
        """
        experts_per_row = routing.experts_per_row if routing else 1
        grid = rows * experts_per_row, divide_up(x.width, _PREPARE_BLOCK_COLUMNS)
        self._kernels["prepare"](
            grid,
            inputs,
            x.values,
            x.row_count,
            x.width,
            norm.data if norm else None,
            norm.epsilon if norm else 0.0,
            experts_per_row,
            routing.sorted_rows if routing else None,
            is_sorted,
        )

    def multiply(
        self,
        out: DeviceRows,
        rows: int,
        inputs: DeviceArray,
        matrices: Sequence[WeightMatrix],
        epilogue: Epilogue = "write",
        bias: DeviceArray | None = None,
        cap: float = 0.0,
    ) -> None:
        """Multiply `inputs` by up to three matrices, whose products lie side by side in `out`."""
        shape = block_shape_for(rows)
        strips = sum(divide_up(matrix.rows, STRIP_ROWS) for matrix in matrices)
        grid = divide_up(rows, shape.rows), divide_up(strips, shape.strips)
        matrix_arguments = [argument for matrix in matrices for argument in (matrix.data, matrix.rows)]
        matrix_arguments += [None, 0] * (_MAX_MATRICES - len(matrices))
        self._kernels[shape.kernel](
            grid,
            out.values,
            out.width,
            _EPILOGUE_CODES[epilogue],
            bias,
            float(cap),
            inputs,
            out.row_count,
            False,  # is_routed
            divide_up(matrices[0].columns, PANEL_COLUMNS),
            *matrix_arguments,
            self._codebook,
        )

    def multiply_routed(
        self,
        out: DeviceRows,
        inputs: DeviceArray,
        stack: WeightMatrix,
        routing: ExpertRouting,
        epilogue: Epilogue = "write",
    ) -> None:
        """Multiply each sorted row by its own expert's part of `stack`, which is [experts * out.width, columns]."""
        shape = routing.block_shape
        grid = routing.max_runs, divide_up(out.width, STRIP_ROWS * shape.strips)
        matrix_arguments = stack.data, out.width, None, 0, None, 0
        self._kernels[shape.kernel](
            grid,
            out.values,
            out.width,
            _EPILOGUE_CODES[epilogue],
            None,  # bias
            0.0,  # cap
            inputs,
            routing.runs,
            True,  # is_routed
            divide_up(stack.columns, PANEL_COLUMNS),
            *matrix_arguments,
            self._codebook,
        )
