"""Records the launches of rows.cu."""

from treadle.kernels.backend import CombineMode
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cuda.layouts import divide_up
from treadle.kernels.cuda.runtime.launcher import ELEMENTWISE_THREADS, WARP_THREADS, KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.recorder import StepRecorder
from treadle.kernels.cuda.runtime.variants import ROW_KERNELS
from treadle.kernels.tensors import Activation, Columns, DeviceBuffer, Ints, LayerNorm, RmsNorm

# As in activations.cuh and rows.cu.
ACTIVATION_CODES = {"identity": 0, "silu": 1, "gelu": 2, "exact_gelu": 3, "quick_gelu": 4, "sigmoid": 5, "tanh": 6}
_MODE_CODES = {"write": 0, "add": 1, "multiply": 2}


def locate_columns(columns: Columns) -> tuple[DeviceArray, int, int]:
    """A view as kernels take it: its first value, the width of its buffer, and the stride of its runs."""
    return columns.buffer.data.after(columns.start), columns.buffer.width, columns.stride


class RowOperations:
    """The `Backend` operations that rows.cu runs."""

    def __init__(self, recorder: StepRecorder, kernels: KernelCache) -> None:
        self._recorder = recorder
        self._kernels = kernels

    def gather(self, out: DeviceBuffer, x: DeviceBuffer, batch: ForwardBatch, indices: Ints | None = None) -> None:
        kernel = self._kernels[ROW_KERNELS]["gather"]
        column_blocks = divide_up(out.width, ELEMENTWISE_THREADS)
        recorder = self._recorder
        with recorder.operation():
            device_indices = recorder.batch_field(batch, batch.output_rows if indices is None else indices)
            arguments = out.data, recorder.row_count(out.rows), out.width, x.data, device_indices
            recorder.add_launch(out.rows, lambda rows: kernel((rows, column_blocks), *arguments))

    def normalize(self, out: Columns, x: Columns, norm: RmsNorm | LayerNorm, add: bool = False) -> None:
        kernel = self._kernels[ROW_KERNELS]["normalize"]
        weights = (norm.weights.data, norm.bias.data) if isinstance(norm, LayerNorm) else (norm.data, None)
        threads = WARP_THREADS if out.width <= ELEMENTWISE_THREADS else ELEMENTWISE_THREADS
        recorder = self._recorder
        with recorder.operation():
            row_count = recorder.row_count(out.buffer.rows)
            arguments = *locate_columns(out), *locate_columns(x), row_count, out.width, *weights, norm.epsilon, add
            recorder.add_launch(out.buffer.rows, lambda rows: kernel((rows, out.count), *arguments, threads=threads))

    def combine(
        self, out: Columns, x: Columns, mode: CombineMode, activation: Activation = "identity", factor: float = 1.0
    ) -> None:
        kernel = self._kernels[ROW_KERNELS]["combine"]
        column_blocks = divide_up(out.count * out.width, ELEMENTWISE_THREADS)
        recorder = self._recorder
        with recorder.operation():
            arguments = (
                *locate_columns(out),
                *locate_columns(x),
                recorder.row_count(out.buffer.rows),
                out.count,
                out.width,
                x.width == 1,  # is_broadcast
                _MODE_CODES[mode],
                ACTIVATION_CODES[activation],
                float(factor),
            )
            recorder.add_launch(out.buffer.rows, lambda rows: kernel((rows, column_blocks), *arguments))
