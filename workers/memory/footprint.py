"""What a run of layers takes on a device, from the file's header alone.

It follows what `Transformer`, `Sampler` and the backends allocate, array by array, and tests hold the two together.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from treadle.kernels.backend import Batch
from treadle.kernels.cpu import backend as cpu
from treadle.kernels.cuda import layouts
from treadle.kernels.rope import FINE_POSITIONS
from treadle.workers.config.worker_config import WorkerSizes
from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import Tensor, arrange

_BEFORE_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_qkv")
_EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
# The C kernels keep twice the room of their widest input, as floats and quantised. Unlike the rest, it is a bound.
_CPU_SCRATCH_BYTES_PER_VALUE = 2 * (4 + 2)


@dataclass(frozen=True, slots=True)
class Footprint:
    weight_bytes: int
    pool_bytes: int
    compute_bytes: int  # activations, logits, scratch space, staging and tables

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.pool_bytes + self.compute_bytes


class Footprints:
    """Of one model, on one kind of device."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, TensorInfo], on_gpu: bool) -> None:
        self._spec, self._on_gpu = spec, on_gpu
        self._tensors = {name.removesuffix(".weight"): tensor for name, tensor in arrange(tensors).items()}
        self._output = "output" if "output" in self._tensors else "token_embd"
        self._layers: list[dict[str, Tensor]] = [{} for _ in range(spec.layers)]
        for name, tensor in self._tensors.items():
            if name.startswith("blk.") and not name.endswith(".bias"):
                _, layer, part = name.split(".")
                self._layers[int(layer)][part] = tensor
        self._layer_bytes = [
            sum(map(self._tensor_bytes, parts.values())) + self._bias_bytes(layer)
            for layer, parts in enumerate(self._layers)
        ]
        self._layer_formats = [{tensor.format for tensor in parts.values()} for parts in self._layers]

    def of(self, layers: range, sizes: WorkerSizes) -> Footprint:
        spec = self._spec
        page_bytes = layouts.page_bytes if self._on_gpu else cpu.page_bytes
        cache_bytes = sizes.pages * page_bytes(spec.kv_heads, spec.head_dim, sizes.key_type, sizes.value_type)
        pool_bytes = len(layers) * self._aligned(cache_bytes)
        return Footprint(self._weight_bytes(layers), pool_bytes, self._compute_bytes(layers, sizes))

    def _weight_bytes(self, layers: range) -> int:
        ends = {"token_embd"} if layers.start == 0 else set()
        if layers.stop == self._spec.layers:
            ends |= {"output_norm", self._output}
        end_tensors = [self._tensors[name] for name in ends]
        tensor_bytes = sum(self._layer_bytes[layers.start : layers.stop]) + sum(map(self._tensor_bytes, end_tensors))
        if not self._on_gpu:
            return tensor_bytes
        formats = {tensor.format for tensor in end_tensors}.union(*self._layer_formats[layers.start : layers.stop])
        return tensor_bytes + sum(layouts.aligned(layouts.codebook_bytes(format)) for format in formats)

    def _compute_bytes(self, layers: range, sizes: WorkerSizes) -> int:
        spec, batch = self._spec, sizes.batch()
        rows, outputs = batch.rows.capacity, batch.outputs.capacity
        widths = spec.activation_widths
        words = [rows * width for width in (spec.qkv_width, *widths)]
        table = (FINE_POSITIONS + layouts.divide_up(sizes.request_tokens, FINE_POSITIONS)) * spec.rope_dims
        ropes = len({spec.rope_kind(layer) for layer in layers})
        words += [table] * ropes
        if sizes.context_shift:  # It has tables for turning back, with a stream for each pair, and a batch to read by.
            words += [table, spec.rope_dims // 2] * ropes + [batch.data.size + 1]
        if layers.stop == spec.layers:  # The sampler keeps a second copy of the logits, for logprobs.
            words += [outputs * width for width in (*widths, spec.vocab_size, spec.vocab_size)]
        if not self._on_gpu:
            traits = spec.traits
            widest = max(
                *widths, traits.used_experts * (spec.hidden_size + spec.inner_width) + spec.hidden_size + traits.experts
            )
            return 4 * sum([*words, batch.data.size]) + rows * widest * _CPU_SCRATCH_BYTES_PER_VALUE
        # Each step uploads the batch, attention's list of tasks, and how many rows and outputs it has.
        words += [batch.data.size + 1, layouts.work_ints(spec.heads // spec.kv_heads, rows, *batch.pages.shape), 1]
        words += [1] * (layers.stop == spec.layers)
        arrays = [4 * count for count in words] + [layouts.STAGING_BYTES, self._gpu_scratch_bytes(layers, batch)]
        return sum(map(layouts.aligned, arrays))

    def _gpu_scratch_bytes(self, layers: range, batch: Batch) -> int:
        """Operations share it, so it is what the hungriest needs."""
        spec, rows, outputs = self._spec, batch.rows.capacity, batch.outputs.capacity
        uses = [(self._tensors[self._output], outputs)] if layers.stop == spec.layers else []
        needs = [layouts.parts_bytes(spec.kv_heads, spec.head_dim, *batch.pages.shape)]
        for layer in layers:
            later_rows = outputs if layer == spec.layers - 1 else rows
            matrices = ((name, each) for name, each in self._layers[layer].items() if len(each.shape) == 2)
            uses += [(each, rows if name in _BEFORE_ATTENTION else later_rows) for name, each in matrices]
            if spec.traits.experts:
                formats = [self._layers[layer][name].format for name in _EXPERTS]
                shape = spec.hidden_size, spec.inner_width, spec.traits.experts, spec.traits.used_experts
                needs.append(layouts.experts_bytes(formats, later_rows, *shape))
        inputs = {(tensor.format, count, tensor.shape[1]) for tensor, count in uses}
        return max(*needs, *(layouts.inputs_bytes(*each) for each in inputs))

    def _bias_bytes(self, layer: int) -> int:
        spec = self._spec
        return sum(
            self._aligned(4 * width)
            for names, width in ((_BEFORE_ATTENTION, spec.qkv_width), (["attn_output"], spec.hidden_size))
            if any(f"blk.{layer}.{name}" in spec.biased for name in names)
        )

    def _tensor_bytes(self, tensor: Tensor) -> int:
        if len(tensor.shape) == 1:
            return self._aligned(4 * tensor.shape[0])
        matrix_bytes = layouts.matrix_bytes if self._on_gpu else cpu.matrix_bytes
        return self._aligned(matrix_bytes(tensor.format, *tensor.matrix_shape))

    def _aligned(self, size_bytes: int) -> int:
        return layouts.aligned(size_bytes) if self._on_gpu else size_bytes
