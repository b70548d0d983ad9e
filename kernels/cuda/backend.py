"""`Backend` on one GPU: its memory, and the operations of the forward pass, which the folders here record.

An operation never launches anything itself. It gives the `StepRecorder` launches, each a function of how many rows its
grid must cover.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.codebooks import CODEBOOK_FORMATS, codebook
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.attention.operations import AttentionOperations
from treadle.kernels.cuda.layouts import PANEL_COLUMNS, STRIP_ROWS, divide_up
from treadle.kernels.cuda.matmul.experts import ExpertOperations
from treadle.kernels.cuda.matmul.lora import LoraOperations
from treadle.kernels.cuda.matmul.multiply import MatmulLauncher
from treadle.kernels.cuda.matmul.projections import ProjectionOperations
from treadle.kernels.cuda.recurrent.operations import RecurrentOperations
from treadle.kernels.cuda.rows.operations import RowOperations
from treadle.kernels.cuda.runtime.device import CudaDevice
from treadle.kernels.cuda.runtime.memory import DeviceArray
from treadle.kernels.cuda.runtime.page_copier import CudaPageCopier
from treadle.kernels.cuda.runtime.recorded_step import FEWEST_GRAPH_ROWS
from treadle.kernels.cuda.runtime.recorder import StepRecorder
from treadle.kernels.cuda.runtime.variants import matmul_variant
from treadle.kernels.cuda.sampling.device_sampler import CudaSampler, sampled_token_words
from treadle.kernels.cuda.sampling.logits import CudaLogits
from treadle.kernels.page_copier import PagedMemory
from treadle.kernels.tensors import (
    DeviceBuffer,
    Floats,
    LayerKvCache,
    RecurrentState,
    RmsNorm,
    RowCount,
    WeightMatrix,
    WeightVector,
)


class CudaBackend(CudaLogits):
    """`Backend` on one GPU, whose memory is one allocation of `planned_bytes`. A recorded step allocates nothing."""

    device = "cuda"
    kernels = "cuda"
    free_rows = layouts.TILE_ROWS  # which share each product. A model that is all on GPUs measures its own at start
    slowest_flops = 1e11
    warm_up_rows = FEWEST_GRAPH_ROWS
    fused_top_k = None

    def __init__(self, gpu: CudaDevice, planned_bytes: int = 0) -> None:
        super().__init__(gpu, planned_bytes)
        self._codebooks: dict[str, DeviceArray] = {}  # by format
        self._sampled_tokens: dict[ForwardBatch, DeviceArray] = {}  # what the references in its tokens point into
        recorder = self._recorder = StepRecorder(gpu, self.memory)
        self.record = recorder.record

        arrivals = self.memory.zeros(layouts.ARRIVAL_COUNTERS, np.int32)
        matmul = MatmulLauncher(self._kernels, self._codebooks, arrivals, gpu.multiprocessors)
        projections = ProjectionOperations(recorder, matmul)
        self.project = projections.project
        self.project_gated = projections.project_gated
        self.project_heads = projections.project_heads

        lora = LoraOperations(recorder, self._kernels, self.memory, self._sampled_tokens_for)
        self.lora_pool = lora.lora_pool
        self.write_lora = lora.write_lora
        self.lora_shrink = lora.lora_shrink
        self.lora_look_up = lora.lora_look_up
        self.lora_expand = lora.lora_expand

        experts = ExpertOperations(recorder, self._kernels, matmul)
        self.route = experts.route
        self.mix_experts = experts.mix_experts

        rows = RowOperations(recorder, self._kernels)
        self.normalize = rows.normalize
        self.combine = rows.combine
        self.gather = rows.gather

        attention = AttentionOperations(recorder, self._kernels, self.memory, gpu.multiprocessors)
        self.rotate = attention.rotate
        self.rope_store = attention.rope_store
        self.fetch = attention.fetch
        self.attend = attention.attend
        self.attend_unpaged = attention.attend_unpaged

        recurrent = RecurrentOperations(recorder, self._kernels)
        self.convolve = recurrent.convolve
        self.delta_net = recurrent.delta_net

    def limit_threads(self, threads: int) -> None:
        pass

    def close(self) -> None:
        self.gpu.close()

    def matrix(self, format: str, shape: tuple[int, int], blocks: NDArray[np.uint8]) -> WeightMatrix:
        layout = layouts.WEIGHT_LAYOUTS[format]
        rows, columns = shape
        row_bytes = columns // layout.block_columns * layout.block_bytes
        if blocks.size != rows * row_bytes:
            raise ValueError(f"{blocks.size} bytes are not a {format} matrix of {rows} by {columns}")
        if format in CODEBOOK_FORMATS and format not in self._codebooks:
            self._codebooks[format] = self.memory.copy_of(codebook(format).view(np.uint32))
        packed = self.memory.zeros(layouts.matrix_bytes(format, rows, columns), np.uint8)
        pack = self._kernels[matmul_variant(format)]["pack"]
        # The file's bytes pass through the staging buffer in whole strips, half a buffer at a time.
        chunk_strips = max(1, layouts.STAGING_BYTES // 2 // (STRIP_ROWS * row_bytes))
        chunk_rows = chunk_strips * STRIP_ROWS
        for first_row in range(0, rows, chunk_rows):
            count = min(chunk_rows, rows - first_row)
            [staged] = self._staging.upload([blocks[first_row * row_bytes : (first_row + count) * row_bytes]], [])
            grid = divide_up(count, STRIP_ROWS), divide_up(columns, PANEL_COLUMNS)
            out = packed.after(layouts.matrix_bytes(format, first_row, columns))
            pack(grid, out, staged, count, columns)
        return WeightMatrix(format, rows, columns, packed)

    def norm(self, weights: Floats, epsilon: float) -> RmsNorm:
        return RmsNorm(epsilon, self.memory.copy_of(np.ascontiguousarray(weights, np.float32)))

    def vector(self, values: Floats) -> WeightVector:
        return WeightVector(self.memory.copy_of(np.ascontiguousarray(values, np.float32)))

    def cache(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        key_type: str = "f16",
        value_type: str | None = "f16",
        group: int = 0,
    ) -> LayerKvCache:
        size_bytes = pages * layouts.page_bytes(kv_heads, head_dim, key_type, value_type)
        return LayerKvCache(kv_heads, head_dim, key_type, value_type, self.memory.zeros(size_bytes, np.uint8), group)

    def state(self, slots: int, width: int) -> RecurrentState:
        return RecurrentState(slots, width, self.memory.zeros(slots * width, np.float32))

    def page_copier(self, layers: Sequence[PagedMemory]) -> CudaPageCopier:
        return CudaPageCopier(self.gpu, layers)

    def buffer(self, rows: RowCount, width: int) -> DeviceBuffer:
        return DeviceBuffer(rows, width, self.memory.zeros(rows.capacity * width, np.float32))

    def write(self, buffer: DeviceBuffer, values: Floats) -> None:
        self.memory.write(buffer.data, np.ascontiguousarray(values))

    def read(self, buffer: DeviceBuffer) -> Floats:
        values = np.empty((buffer.rows.count, buffer.width), np.float32)
        self.memory.read(values, buffer.data)
        return values

    def embed(self, out: DeviceBuffer, table: WeightMatrix, batch: ForwardBatch, scale: float = 1.0) -> None:
        kernel = self._kernels[matmul_variant(table.format)]["embed"]
        recorder = self._recorder
        with recorder.operation():
            arguments = (
                out.data,
                recorder.row_count(out.rows),
                out.width,
                table.data,
                self._codebooks.get(table.format),
                recorder.batch_field(batch, batch.tokens),
                self._sampled_tokens_for(batch),
                float(scale),
            )
            recorder.add_launch(out.rows, lambda rows: kernel((rows, divide_up(out.width, PANEL_COLUMNS)), *arguments))

    def open_sampler(self, batch: ForwardBatch, logits: DeviceBuffer) -> CudaSampler:
        return CudaSampler(self.gpu, self.memory, self._kernels, logits, self._sampled_tokens_for(batch))

    def _sampled_tokens_for(self, batch: ForwardBatch) -> DeviceArray:
        if batch not in self._sampled_tokens:
            self._sampled_tokens[batch] = self.memory.zeros(sampled_token_words(batch.outputs.capacity), np.int32)
        return self._sampled_tokens[batch]
