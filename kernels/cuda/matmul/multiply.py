"""The launches of matmul.cu. Activations are first prepared, and then multiplied by any matrices of that format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from treadle.kernels.backend import Activation, Matrix, Norm
from treadle.kernels.cuda.launcher import Kernels
from treadle.kernels.cuda.layouts import PANEL_COLUMNS, STRIP_ROWS, divide_up, matmul_variant
from treadle.kernels.cuda.memory import Array

Mode = Literal["write", "add"] | Activation
_MODES = "write", "add", "silu", "gelu"  # as in matmul.cu


class Shape(NamedTuple):
    kernel: str
    block_rows: int
    block_strips: int


def shape_for(rows: int) -> Shape:
    if rows <= 16:
        return Shape("matmul_few", 8, 1)
    return Shape("matmul_some", 32, 2) if rows <= 128 else Shape("matmul_many", 64, 8)


@dataclass(frozen=True, slots=True)
class Table:
    """Floats [rows, width]. `count` holds how many of the batch's rows are in use."""

    values: Array
    width: int
    count: Array


class Routes(NamedTuple):
    """What experts.cu has worked out for a step."""

    used: int
    places: Array
    runs: Array
    max_runs: int
    shape: Shape


class Matmul:
    """Of one format. `rows` is at least the count of the tables."""

    def __init__(self, kernels: Kernels, format: str, codebook: Array | None) -> None:
        self._kernels = kernels[matmul_variant(format)]
        self._codebook = codebook

    def prepare(
        self, inputs: Array, rows: int, x: Table, norm: Norm | None, routes: Routes | None = None, placed: bool = False
    ) -> None:
        """With `routes`, each choice's row goes to its place. If `x` is `placed`, it comes from there too."""
        used, places = (routes.used, routes.places) if routes else (1, None)
        grid = rows * used, divide_up(x.width, 8 * PANEL_COLUMNS)
        weights, epsilon = (norm.data, norm.epsilon) if norm else (None, 0.0)
        self._kernels["prepare"](grid, inputs, x.values, x.count, x.width, weights, epsilon, used, places, int(placed))

    def multiply(
        self,
        out: Table,
        rows: int,
        inputs: Array,
        matrices: Sequence[Matrix],
        mode: Mode = "write",
        bias: Array | None = None,
        cap: float = 0.0,
    ) -> None:
        shape = shape_for(rows)
        strips = sum(divide_up(matrix.rows, STRIP_ROWS) for matrix in matrices)
        weights = [each for matrix in matrices for each in (matrix.data, matrix.rows)] + [None, 0] * (3 - len(matrices))
        self._kernels[shape.kernel](
            (divide_up(rows, shape.block_rows), divide_up(strips, shape.block_strips)),
            *(out.values, out.width, _MODES.index(mode), bias, float(cap)),
            *(inputs, out.count, 0, divide_up(matrices[0].columns, PANEL_COLUMNS), *weights),
            self._codebook,
        )

    def multiply_routed(self, out: Table, inputs: Array, stack: Matrix, routes: Routes, mode: Mode = "write") -> None:
        """Multiply each place by its own expert's part of `stack`, which has as many rows as `out` is wide."""
        self._kernels[routes.shape.kernel](
            (routes.max_runs, divide_up(out.width, STRIP_ROWS * routes.shape.block_strips)),
            *(out.values, out.width, _MODES.index(mode), None, 0.0),
            *(inputs, routes.runs, 1, divide_up(stack.columns, PANEL_COLUMNS), stack.data, out.width, None, 0, None, 0),
            self._codebook,
        )
