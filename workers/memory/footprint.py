"""Counts the bytes that consecutive layers take on a device, from the file's header alone.

It follows what `Transformer`, `Sampler` and the backends allocate, array by array, and tests check that they agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cpu import backend as cpu
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.sampling.device_sampler import device_sampler_words, sampled_token_words
from treadle.kernels.rope import FINE_POSITIONS
from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import ModelTensor, arrange_tensors

_VALUE_BYTES = 4  # of a float32 or an int32
_QKV_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_qkv")
_EXPERT_MATRICES = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
# The C kernels' scratch space is twice their widest input, as floats (4 bytes) and quantised (2).
# This is an upper bound, whereas the other counts are exact.
_CPU_SCRATCH_BYTES_PER_VALUE = 2 * (4 + 2)


@dataclass(frozen=True, slots=True)
class Footprint:
    """The memory that some layers take on one device."""

    weight_bytes: int
    pool_bytes: int  # their KV cache
    compute_bytes: int  # activations, logits, scratch space, staging and tables

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.pool_bytes + self.compute_bytes


class FootprintCalculator:
    """Works out the footprint of any range of one model's layers, on the CPU or on a GPU."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, TensorInfo], on_gpu: bool) -> None:
        self._spec = spec
        self._on_gpu = on_gpu
        self._tensors = {name.removesuffix(".weight"): tensor for name, tensor in arrange_tensors(tensors).items()}
        self._output_name = "output" if "output" in self._tensors else "token_embd"
        self._layer_tensors: list[dict[str, ModelTensor]] = [{} for _ in range(spec.num_layers)]
        for name, tensor in self._tensors.items():
            if name.startswith("blk.") and not name.endswith(".bias"):
                _, layer, short_name = name.split(".")
                self._layer_tensors[int(layer)][short_name] = tensor
        self._layer_bytes = [
            sum(map(self._tensor_bytes, by_name.values())) + self._bias_bytes(layer)
            for layer, by_name in enumerate(self._layer_tensors)
        ]
        self._layer_formats = [{tensor.format for tensor in by_name.values()} for by_name in self._layer_tensors]

    def footprint(self, layers: range, sizes: WorkerSizes) -> Footprint:
        """Return what `layers` take. The model's first layer brings the embedding, and its last the output."""
        compute_bytes = self._gpu_compute_bytes if self._on_gpu else self._cpu_compute_bytes
        return Footprint(
            weight_bytes=self._weight_bytes(layers),
            pool_bytes=self._pool_bytes(layers, sizes),
            compute_bytes=compute_bytes(layers, sizes, sizes.new_batch()),
        )

    def _has_output(self, layers: range) -> bool:
        return layers.stop == self._spec.num_layers

    def _weight_bytes(self, layers: range) -> int:
        other_names = set()  # a set, since tied embeddings are loaded once on a device
        if layers.start == 0:
            other_names.add("token_embd")
        if self._has_output(layers):
            other_names |= {"output_norm", self._output_name}
        other_tensors = [self._tensors[name] for name in other_names]
        size_bytes = sum(self._layer_bytes[layers.start : layers.stop]) + sum(map(self._tensor_bytes, other_tensors))
        if self._on_gpu:  # A GPU holds one copy of the codebook of each format that has a codebook.
            formats = {tensor.format for tensor in other_tensors}
            formats.update(*self._layer_formats[layers.start : layers.stop])
            size_bytes += sum(layouts.aligned(layouts.codebook_bytes(format)) for format in formats)
        return size_bytes

    def _pool_bytes(self, layers: range, sizes: WorkerSizes) -> int:
        count_page_bytes = layouts.page_bytes if self._on_gpu else cpu.page_bytes
        page_bytes = count_page_bytes(self._spec.num_kv_heads, self._spec.head_dim, sizes.key_type, sizes.value_type)
        return len(layers) * self._aligned(sizes.pages * page_bytes)

    def _common_array_lengths(self, layers: range, sizes: WorkerSizes, batch: ForwardBatch) -> list[int]:
        """Return how many values are in each of the working arrays that every kind of device has."""
        spec = self._spec
        lengths = [batch.rows.capacity * width for width in (spec.qkv_size, *spec.activation_widths)]
        rope_table = (FINE_POSITIONS + layouts.divide_up(sizes.request_tokens, FINE_POSITIONS)) * spec.rope_dims
        rope_count = len({spec.rope_kind(layer) for layer in layers})
        lengths += [rope_table] * rope_count
        if sizes.context_shift:
            mrope_axes = spec.rope_dims // 2  # `Rope.mrope_axes` has one for each pair
            lengths += [rope_table, mrope_axes] * rope_count  # for rotating keys back
            lengths.append(batch.data.size + 1)  # the second batch, which says where keys and values move from
        if self._has_output(layers):
            logit_widths = (spec.vocab_size, spec.vocab_size)  # The sampler keeps a second copy, for logprobs.
            lengths += [batch.outputs.capacity * width for width in (*spec.activation_widths, *logit_widths)]
        return lengths

    def _cpu_compute_bytes(self, layers: range, sizes: WorkerSizes, batch: ForwardBatch) -> int:
        spec = self._spec
        array_bytes = _VALUE_BYTES * (sum(self._common_array_lengths(layers, sizes, batch)) + batch.data.size)
        used_expert_values = spec.traits.used_experts * (spec.hidden_size + spec.intermediate_size)
        routing_values = spec.hidden_size + spec.traits.experts
        widest_input = max(*spec.activation_widths, used_expert_values + routing_values)
        if self._has_output(layers):  # `LateMasks` may keep every sequence's logits. For a GPU, it keeps them in RAM.
            array_bytes += _VALUE_BYTES * 2 * sizes.slots * spec.vocab_size
        return array_bytes + batch.rows.capacity * widest_input * _CPU_SCRATCH_BYTES_PER_VALUE

    def _gpu_compute_bytes(self, layers: range, sizes: WorkerSizes, batch: ForwardBatch) -> int:
        lengths = self._common_array_lengths(layers, sizes, batch)
        # Each step uploads the batch, attention's list of tasks, and how many rows and outputs it has.
        heads_per_kv_head = self._spec.num_heads // self._spec.num_kv_heads
        lengths.append(batch.data.size + 1)  # with the length of the page tables
        lengths.append(
            layouts.attention_task_list_ints(heads_per_kv_head, batch.rows.capacity, *batch.page_tables.shape)
        )
        lengths.append(1)
        if self._has_output(layers):
            lengths.append(1)
        if layers.start == 0:
            lengths.append(sampled_token_words(batch.outputs.capacity))
        if len(layers) == self._spec.num_layers:  # Only then does it overlap its steps.
            lengths += device_sampler_words(batch.outputs.capacity, self._spec.vocab_size)
        array_bytes = [_VALUE_BYTES * length for length in lengths]
        array_bytes += [layouts.STAGING_BYTES, self._gpu_scratch_bytes(layers, batch)]
        return sum(map(layouts.aligned, array_bytes))

    def _gpu_scratch_bytes(self, layers: range, batch: ForwardBatch) -> int:
        """Return the size of the scratch space. Operations share it, so it is the most that any of them needs."""
        spec = self._spec
        all_rows = batch.rows.capacity
        output_rows = batch.outputs.capacity
        needed_bytes = [layouts.attention_scratch_bytes(spec.num_kv_heads, spec.head_dim, *batch.page_tables.shape)]
        matmul_inputs = set()  # (the matrix's format, the input's rows, its columns)
        if self._has_output(layers):
            output = self._tensors[self._output_name]
            matmul_inputs.add((output.format, output_rows, output.shape[1]))
        for layer in layers:
            tensors = self._layer_tensors[layer]
            rows_after_attention = output_rows if layer == spec.num_layers - 1 else all_rows
            for name, tensor in tensors.items():
                if len(tensor.shape) == 2:
                    rows = all_rows if name in _QKV_MATRICES else rows_after_attention
                    matmul_inputs.add((tensor.format, rows, tensor.shape[1]))
            if spec.traits.experts:
                formats = [tensors[name].format for name in _EXPERT_MATRICES]
                shape = spec.hidden_size, spec.intermediate_size, spec.traits.experts, spec.traits.used_experts
                needed_bytes.append(layouts.experts_scratch_bytes(formats, rows_after_attention, *shape))
        needed_bytes += [layouts.matmul_scratch_bytes(format, rows, columns) for format, rows, columns in matmul_inputs]
        return max(needed_bytes)

    def _bias_bytes(self, layer: int) -> int:
        """Return the size of a layer's biases. Those of Q, K and V are one array, if any of them has one."""
        spec = self._spec
        size_bytes = 0
        if any(f"blk.{layer}.{name}" in spec.biased_matrices for name in _QKV_MATRICES):
            size_bytes += self._aligned(_VALUE_BYTES * spec.qkv_size)
        if f"blk.{layer}.attn_output" in spec.biased_matrices:
            size_bytes += self._aligned(_VALUE_BYTES * spec.hidden_size)
        return size_bytes

    def _tensor_bytes(self, tensor: ModelTensor) -> int:
        if len(tensor.shape) == 1:
            return self._aligned(_VALUE_BYTES * tensor.shape[0])
        count_matrix_bytes = layouts.matrix_bytes if self._on_gpu else cpu.matrix_bytes
        return self._aligned(count_matrix_bytes(tensor.format, *tensor.matrix_shape))

    def _aligned(self, size_bytes: int) -> int:
        return layouts.aligned(size_bytes) if self._on_gpu else size_bytes
