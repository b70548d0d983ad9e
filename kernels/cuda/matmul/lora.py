"""Records the launches of lora.cu."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cuda.layouts import divide_up
from treadle.kernels.cuda.runtime.launcher import ELEMENTWISE_THREADS, KernelCache
from treadle.kernels.cuda.runtime.memory import DeviceArena, DeviceArray
from treadle.kernels.cuda.runtime.recorder import StepRecorder
from treadle.kernels.cuda.runtime.variants import LORA_KERNELS
from treadle.kernels.lora import MAX_ADAPTERS, MAX_TARGETS, LoraBatch, LoraPool, LoraTarget
from treadle.kernels.tensors import Columns, DeviceBuffer, Ints, WeightVector


class LoraOperations:
    """The `Backend` operations on adapters. `sampled_tokens` gives what a batch's token references point into."""

    def __init__(
        self,
        recorder: StepRecorder,
        kernels: KernelCache,
        memory: DeviceArena,
        sampled_tokens: Callable[[ForwardBatch], DeviceArray],
    ) -> None:
        self._recorder = recorder
        self._kernels = kernels
        self._memory = memory
        self._sampled_tokens = sampled_tokens

    def lora_pool(self, size_bytes: int, batch: LoraBatch) -> LoraPool:
        return LoraPool(batch, self._memory.zeros(size_bytes, np.uint8))

    def write_lora(self, pool: LoraPool, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        self._memory.write(pool.data.after(offset_bytes), packed)

    def lora_shrink(self, low_rank: DeviceBuffer, x: Columns, pool: LoraPool, targets: Sequence[LoraTarget]) -> None:
        with self._recorder.operation():
            self._shrink(
                low_rank, pool, targets, x.buffer.data.after(x.start), x.buffer.width, x.width, None, None, 1.0
            )

    def lora_look_up(
        self, low_rank: DeviceBuffer, pool: LoraPool, target: LoraTarget, vocab_size: int, scale: float = 1.0
    ) -> None:
        batch = pool.batch.batch
        with self._recorder.operation():
            tokens = self._recorder.batch_field(batch, batch.tokens), self._sampled_tokens(batch)
            self._shrink(low_rank, pool, [target], None, 0, vocab_size, *tokens, float(scale))

    def lora_expand(
        self,
        out: DeviceBuffer,
        low_rank: DeviceBuffer,
        pool: LoraPool,
        targets: Sequence[LoraTarget],
        bias: WeightVector | None = None,
        add: bool = False,
    ) -> None:
        kernel = self._kernels[LORA_KERNELS]["lora_expand"]
        heights = _padded([target.rows for target in targets])
        column_blocks = divide_up(sum(heights), ELEMENTWISE_THREADS)
        with self._recorder.operation():
            common = self._common_arguments(low_rank, pool, targets)
            arguments = *common, *heights, out.data, out.width, bias.data if bias else None, add
            self._recorder.add_launch(out.rows, lambda rows: kernel((rows, column_blocks), *arguments))

    def _shrink(self, low_rank: DeviceBuffer, pool: LoraPool, targets: Sequence[LoraTarget], *source: object) -> None:
        kernel = self._kernels[LORA_KERNELS]["lora_shrink"]
        arguments = *self._common_arguments(low_rank, pool, targets), *source
        self._recorder.add_launch(low_rank.rows, lambda rows: kernel((rows, len(targets)), *arguments))

    def _common_arguments(
        self, low_rank: DeviceBuffer, pool: LoraPool, targets: Sequence[LoraTarget]
    ) -> tuple[object, ...]:
        """What both kernels' parameters start with."""
        recorder = self._recorder
        batch = pool.batch.batch
        return (
            low_rank.data,
            recorder.row_count(low_rank.rows),
            pool.data,
            recorder.step_input(pool.batch, pool.batch.data.size, partial(_write_uses, pool.batch)),
            recorder.batch_field(batch, batch.sequence_indices),
            recorder.batch_field(batch, batch.output_rows) if low_rank.rows is batch.outputs else None,
            *_padded([target.number for target in targets]),
        )


def _padded(values: list[int]) -> list[int]:
    return values + [0] * (MAX_TARGETS - len(values))


def _write_uses(lora_batch: LoraBatch, out: Ints) -> int:
    """Write the uses of the sequences that are in the batch. Each is two words."""
    count = 2 * MAX_ADAPTERS * lora_batch.batch.sequences.count
    out[:count] = lora_batch.data[:count]
    return count
