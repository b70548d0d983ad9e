"""What LoRA adapters add to a block's matmuls and lookups, in the recording of the forward pass that has adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.kernels.backend import Backend
from treadle.kernels.lora import LoraPool, LoraTarget
from treadle.kernels.tensors import DeviceBuffer, RmsNorm, RowCount, WeightVector
from treadle.workers.models.blocks.declarations import Matrix
from treadle.workers.models.tensors import ModelTensor


class AdaptedMatrix(NamedTuple):
    """A matrix that adapters may add to. Tied embeddings are two of these, since an adapter may change either use."""

    tensor: ModelTensor
    is_lookup: bool = False


class LoraBuffers(NamedTuple):
    """The buffers that adapters work in, for one set of rows. Each matmul uses their first columns."""

    normed: DeviceBuffer
    low_rank: DeviceBuffer
    biases: DeviceBuffer


@dataclass(frozen=True, slots=True, eq=False)
class DeviceLora:
    """One device's pool of adapters, and the operations that apply them."""

    backend: Backend
    pool: LoraPool
    target_numbers: Mapping[AdaptedMatrix, int]
    buffers: Mapping[RowCount, LoraBuffers]  # for a step's rows, and for those that need logits

    def row_biases(
        self, x: DeviceBuffer, norm: RmsNorm | None, matrices: Sequence[Matrix], bias: WeightVector | None
    ) -> DeviceBuffer:
        """Return a buffer with, for each row, `bias` plus what its adapters add to matrices · norm(x)."""
        normed, low_rank, biases = self.buffers[x.rows]
        targets = [LoraTarget(self.target_numbers[AdaptedMatrix(matrix.tensor)], matrix.rows) for matrix in matrices]
        inputs = x.columns()
        if norm:
            inputs = normed.columns(0, x.width)
            self.backend.normalize(inputs, x.columns(), norm)
        self.backend.lora_shrink(low_rank, inputs, self.pool, targets)
        self.backend.lora_expand(biases, low_rank, self.pool, targets, bias)
        return biases

    def add_to_embeddings(self, out: DeviceBuffer, table: Matrix, scale: float) -> None:
        """Add to each row of `out` what its adapters add to its token's row of `table`, times `scale`."""
        low_rank = self.buffers[out.rows].low_rank
        target = LoraTarget(self.target_numbers[AdaptedMatrix(table.tensor, is_lookup=True)], table.columns)
        self.backend.lora_look_up(low_rank, self.pool, target, table.rows, scale)
        self.backend.lora_expand(out, low_rank, self.pool, [target], add=True)
