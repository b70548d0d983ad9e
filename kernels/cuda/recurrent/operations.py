"""Records the launches of convolve.cu and delta_net.cu."""

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cuda.layouts import divide_up
from treadle.kernels.cuda.rows.operations import ACTIVATION_CODES, locate_columns
from treadle.kernels.cuda.runtime.launcher import KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.recorder import StepRecorder
from treadle.kernels.cuda.runtime.variants import CONVOLUTION_KERNELS, delta_net_variant
from treadle.kernels.tensors import Activation, Columns, DeltaNetWeights, DeviceBuffer, RecurrentState, WeightVector

_MAX_CONVOLUTION_ROW_BLOCKS = 256
_DELTA_BLOCK_COLUMNS = 16  # as in delta_net.cu
_MAX_DELTA_SEQUENCE_BLOCKS = 32  # A graph's grid cannot know the sequences, and idle blocks still take time to start.


class RecurrentOperations:
    """The `Backend` operations that keep state slots."""

    def __init__(self, recorder: StepRecorder, kernels: KernelCache) -> None:
        self._recorder = recorder
        self._kernels = kernels

    def convolve(
        self,
        out: DeviceBuffer,
        x: Columns,
        taps: WeightVector,
        state: RecurrentState,
        batch: ForwardBatch,
        activation: Activation = "identity",
    ) -> None:
        kernel = self._kernels[CONVOLUTION_KERNELS]["convolve"]
        column_blocks = divide_up(out.width, kernel.signature.max_threads)
        x_values, x_width, _ = locate_columns(x)
        recorder = self._recorder
        with recorder.operation():
            row_count = recorder.row_count(out.rows)
            arguments = (
                out.width,
                x_values,
                x_width,
                taps.data,
                taps.data.size // out.width,
                ACTIVATION_CODES[activation],
                state.data,
                recorder.batch_field(batch, batch.sequence_indices),
                *self._slots(batch),
            )

            def launch(rows: int) -> None:
                block_rows = divide_up(rows, _MAX_CONVOLUTION_ROW_BLOCKS)
                kernel((divide_up(rows, block_rows), column_blocks), out.data, row_count, block_rows, *arguments)

            recorder.add_launch(out.rows, launch)

    def delta_net(
        self,
        out: DeviceBuffer,
        qkv: DeviceBuffer,
        gates: Columns,
        weights: DeltaNetWeights,
        state: RecurrentState,
        batch: ForwardBatch,
    ) -> None:
        kernel = self._kernels[delta_net_variant(weights.head_dim)]["delta_net"]
        head_grid = weights.head_dim // _DELTA_BLOCK_COLUMNS, weights.value_heads
        sequence_blocks = min(batch.sequences.capacity, _MAX_DELTA_SEQUENCE_BLOCKS)
        gate_values, gates_width, _ = locate_columns(gates)
        recorder = self._recorder
        with recorder.operation():
            arguments = (
                out.data,
                qkv.data,
                weights.key_heads,
                weights.tiles_key_heads,
                gate_values,
                gates_width,
                weights.decay_rates.data,
                weights.decay_biases.data,
                state.data,
                recorder.batch_field(batch, batch.sequences.storage),
                *self._slots(batch),
            )
            recorder.add_launch(out.rows, lambda rows: kernel((*head_grid, min(rows, sequence_blocks)), *arguments))

    def _slots(self, batch: ForwardBatch) -> list[DeviceArray]:
        fields = batch.query_starts, batch.source_slots, batch.target_slots
        return [self._recorder.batch_field(batch, field) for field in fields]
