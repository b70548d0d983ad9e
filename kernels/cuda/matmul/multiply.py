"""The launches of matmul.cu. Activations are prepared in one kind of form, and multiplied by matrices that take it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from treadle.kernels.cuda.layouts import PANEL_COLUMNS, STRIP_ROWS, WEIGHT_LAYOUTS, divide_up
from treadle.kernels.cuda.runtime.launcher import KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.variants import matmul_variant
from treadle.kernels.tensors import Gating, RmsNorm, WeightMatrix

# What is done to the output with a product. With a gating, the gate's is written and up's multiplies it.
Epilogue = Literal["write", "add", "multiply"]
# As in matmul.cu.
_EPILOGUE_CODES = {"write": 0, "add": 1, "multiply": 2}
_GATING_CODES = {"identity": 0, "silu": 1, "gelu": 2, "clamped_swiglu": 3}
_MAX_MATRICES = 3  # in one launch
_PREPARE_BLOCK_COLUMNS = 8 * PANEL_COLUMNS  # a panel for each warp


class MatmulBlockShape(NamedTuple):
    """One of the matmul kernels, and how much of the output each of its thread blocks computes."""

    kernel: str
    rows: int  # of activations
    strips: int  # of weights

    def grid(self, rows: int, strips: int) -> tuple[int, int]:
        return divide_up(rows, self.rows), divide_up(strips, self.strips)


FEW_ROWS = MatmulBlockShape("matmul_few", rows=8, strips=1)
SOME_ROWS = MatmulBlockShape("matmul_some", rows=32, strips=4)
MANY_ROWS = MatmulBlockShape("matmul_many", rows=64, strips=8)


def block_shape_for(rows: int, strips: int, multiprocessors: int) -> MatmulBlockShape:
    """Choose the kernel for a product of `rows` rows with `strips` strips of weights. All give the same bits.

    The largest block spends the fewest instructions, but a small product has too few of them to occupy a GPU.
    """
    if rows <= 2 * FEW_ROWS.rows:
        return FEW_ROWS
    row_blocks, strip_blocks = MANY_ROWS.grid(rows, strips)
    fills_gpu = 4 * row_blocks * strip_blocks >= 3 * multiprocessors
    is_large = rows > 2 * MANY_ROWS.rows or (rows > SOME_ROWS.rows and fills_gpu)
    return MANY_ROWS if is_large else SOME_ROWS


class RowHeads(NamedTuple):
    """The runs of columns in a row that each meet a matrix of their own."""

    runs: int
    width: int
    stride: int


@dataclass(frozen=True, slots=True)
class DeviceRows:
    """Rows of floats on the device, as a kernel takes them."""

    values: DeviceArray  # float32 [rows, width]
    width: int
    row_count: DeviceArray  # int32 [1], how many of the batch's rows are in use
    heads: RowHeads | None = None

    @property
    def heads_or_whole(self) -> RowHeads:
        return self.heads or RowHeads(1, self.width, 0)


class PreparedInputs(NamedTuple):
    """Scratch space that holds activations as weights of `format` multiply them, after `norm` if there is one."""

    array: DeviceArray
    format: str
    norm: RmsNorm | None = None


class ExpertRouting(NamedTuple):
    """Which rows go to which expert, as experts.cu works it out in each step."""

    experts_per_row: int
    sorted_rows: DeviceArray  # int32 [rows, experts_per_row]
    runs: DeviceArray  # `ExpertRun` [1 + max_runs]
    max_runs: int
    block_shape: MatmulBlockShape


class Product(NamedTuple):
    """One launch's work: up to three `matrices` of one format, whose products lie side by side in `out`."""

    out: DeviceRows
    matrices: Sequence[WeightMatrix]
    epilogue: Epilogue = "write"
    bias: DeviceArray | None = None
    cap: float = 0.0
    gating: Gating = "identity"
    gate: WeightMatrix | None = None  # of the same format, whose product is written to `out` first
    gate_bias: DeviceArray | None = None
    bias_stride: int = 0  # from one row's biases to the next row's; 0 if all rows have the same


class MatmulLauncher:
    """Launches the matmul kernels of any format. `rows` is how many rows a grid covers: at least those in use."""

    def __init__(
        self, kernels: KernelCache, codebooks: Mapping[str, DeviceArray], arrivals: DeviceArray, multiprocessors: int
    ) -> None:
        self.multiprocessors = multiprocessors
        self._kernels = kernels
        self._codebooks = codebooks
        self._arrivals = arrivals

    def prepare(
        self,
        inputs: PreparedInputs,
        rows: int,
        x: DeviceRows,
        routing: ExpertRouting | None = None,
        is_sorted: bool = False,
    ) -> None:
        """Fill `inputs` from `x`.

        With `routing`, a row is written once for each of its experts, in the order sorted by expert. `is_sorted` says
        that `x` is in that order already.
        """
        heads = x.heads_or_whole
        experts_per_row = routing.experts_per_row if routing else 1
        self._kernels[matmul_variant(inputs.format)]["prepare"](
            (rows * experts_per_row, divide_up(heads.width, _PREPARE_BLOCK_COLUMNS), heads.runs),
            inputs.array,
            WEIGHT_LAYOUTS[inputs.format].input_kind,
            x.values,
            x.width,
            heads.stride,
            x.row_count,
            heads.width,
            inputs.norm.data if inputs.norm else None,
            experts_per_row,
            routing.sorted_rows if routing else None,
            is_sorted,
        )

    def multiply(
        self,
        product: Product,
        rows: int,
        inputs: PreparedInputs,
        next_inputs: PreparedInputs | None = None,
        routing: ExpertRouting | None = None,
    ) -> None:
        """Multiply `inputs`, and then fill `next_inputs` from the output, which one matrix must have made.

        With `routing`, each sorted row is multiplied by its own expert's `out.width` rows of the one matrix.
        If `out` has heads, each is multiplied by its own part likewise.
        """
        out = product.out
        first = product.matrices[0]
        heads = out.heads_or_whole
        heights = [heads.width] if routing or out.heads else [matrix.rows for matrix in product.matrices]
        strips = sum(divide_up(height, STRIP_ROWS) for height in heights)
        shape = routing.block_shape if routing else block_shape_for(rows, strips * heads.runs, self.multiprocessors)
        grid = shape.grid(routing.max_runs * shape.rows if routing else rows, strips)
        has_counters = grid[0] * divide_up(out.width, PANEL_COLUMNS) <= self._arrivals.size
        fused = next_inputs if has_counters else None

        matrix_arguments: list[object] = []
        for matrix, height in zip(product.matrices, heights, strict=True):
            matrix_arguments += matrix.data, height
        matrix_arguments += [None, 0] * (_MAX_MATRICES - len(heights))
        self._kernels[matmul_variant(first.format)][shape.kernel](
            (*grid, heads.runs),
            out.values,
            out.width,
            heads.stride,
            _EPILOGUE_CODES[product.epilogue],
            _GATING_CODES[product.gating],
            product.bias,
            float(product.cap),
            inputs.array,
            first.columns,
            inputs.norm is not None,
            inputs.norm.epsilon if inputs.norm else 0.0,
            routing.runs if routing else out.row_count,
            routing is not None,
            product.gate.data if product.gate else None,
            product.gate_bias,
            *matrix_arguments,
            self._codebooks.get(first.format),
            fused.array if fused else None,
            WEIGHT_LAYOUTS[fused.format].input_kind if fused else 0,
            fused.norm.data if fused and fused.norm else None,
            self._arrivals,
            product.bias_stride,
        )
        if next_inputs and not fused:
            self.prepare(next_inputs, rows, out, routing, is_sorted=True)


def gated_products(
    out: DeviceRows,
    gate: WeightMatrix,
    up: WeightMatrix,
    gating: Gating,
    gate_bias: DeviceArray | None,
    up_bias: DeviceArray | None,
) -> list[Product]:
    """The launches that join gate · x with up · x: one, unless the two formats differ."""
    if gate.format == up.format:
        return [Product(out, [up], "multiply", up_bias, gating=gating, gate=gate, gate_bias=gate_bias)]
    return [Product(out, [gate], bias=gate_bias, gating=gating), Product(out, [up], "multiply", up_bias, gating=gating)]


def take_same_inputs(first_format: str, second_format: str) -> bool:
    """Whether activations that are prepared for one format also serve the other."""
    return WEIGHT_LAYOUTS[first_format].input_kind == WEIGHT_LAYOUTS[second_format].input_kind
