"""A model's side of LoRA: which matrices adapters may add to, and the memory that its devices set aside for them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.lora import LOW_RANK_WIDTH, LoraBatch
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, Matrix, Norm
from treadle.workers.models.blocks.lora import AdaptedMatrix, DeviceLora, LoraBuffers
from treadle.workers.models.spec import ModelSpec


def lora_targets(spec: ModelSpec) -> dict[AdaptedMatrix, int]:
    """Number the matrices that adapters may add to. Experts and the stacks of latent attention are not among them."""
    declarations = (declared for layer in spec.layers for declared in layer.declarations)
    matrices = dict.fromkeys(
        AdaptedMatrix(declared.tensor, declared.use == "lookup")
        for declared in declarations
        if isinstance(declared, Matrix) and declared.use in ("matmul", "lookup")
    )
    return {matrix: number for number, matrix in enumerate(matrices)}


def lora_buffer_widths(spec: ModelSpec, holds_outputs: bool) -> tuple[int, int, int]:
    """Return the widths of `LoraBuffers` that serve every block, for a step's rows or for those that need logits."""
    normed_width = biases_width = 1
    for declarations in _blocks_on(spec, holds_outputs):
        matrices = [declared for declared in declarations if isinstance(declared, Matrix) and declared.use == "matmul"]
        norm_widths = [declared.width for declared in declarations if isinstance(declared, Norm)]
        normed_width = max([normed_width, *norm_widths])
        biases_width = max(biases_width, sum(matrix.rows for matrix in matrices))
    return normed_width, LOW_RANK_WIDTH, biases_width


def _blocks_on(spec: ModelSpec, holds_outputs: bool) -> Iterator[Sequence[object]]:
    """List the declarations of each block that has buffers for this set of rows."""
    for layer in spec.layers:
        for declarations in layer.block_declarations:
            buffers = (declared for declared in declarations if isinstance(declared, Buffer))
            if any(buffer.holds_outputs == holds_outputs for buffer in buffers):
                yield declarations


class ModelLora:
    """A loaded model's pools of adapters. Each of its devices has a pool of `size_bytes`, and all hold the same."""

    def __init__(self, spec: ModelSpec, devices: Iterable[LoadedDevice], batch: ForwardBatch, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.batch = LoraBatch(batch)
        self.targets = lora_targets(spec)
        self.by_device = {device: self._allocate(spec, device) for device in devices}

    def write(self, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        """Copy some bytes of a packed adapter into every pool."""
        for lora in self.by_device.values():
            lora.backend.write_lora(lora.pool, offset_bytes, packed)

    def _allocate(self, spec: ModelSpec, device: LoadedDevice) -> DeviceLora:
        backend = device.backend
        buffers = {}
        for holds_outputs in sorted({buffer.holds_outputs for buffer in device.loaded if isinstance(buffer, Buffer)}):
            rows = device.batch.outputs if holds_outputs else device.batch.rows
            widths = lora_buffer_widths(spec, holds_outputs)
            buffers[rows] = LoraBuffers(*(backend.buffer(rows, width) for width in widths))
        return DeviceLora(backend, backend.lora_pool(self.size_bytes, self.batch), self.targets, buffers)
