"""Counts the bytes that consecutive layers take on a device, from what their blocks declare.

It adds what the `Sampler` and the backends allocate for themselves. Tests check that a GPU allocates exactly this.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cpu import backend as cpu
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.sampling.device_sampler import device_sampler_words, sampled_token_words
from treadle.kernels.lora import LoraBatch
from treadle.kernels.rope import FINE_POSITIONS
from treadle.workers.models.blocks.block import Block, declarations_of
from treadle.workers.models.blocks.declarations import (
    Buffer,
    Declaration,
    KvCache,
    LayerRope,
    Matrix,
    Norm,
    State,
    Table,
    Vector,
)
from treadle.workers.models.blocks.ends import Embedding, GatherOutputs, LmHead
from treadle.workers.models.blocks.feed_forward import Experts
from treadle.workers.models.blocks.mtp import SHARED_WITH_MTP_HEAD
from treadle.workers.models.lora import lora_buffer_widths
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import CacheKind, ModelSpec
from treadle.workers.models.stage_contents import head_blocks, holds_head, layer_blocks

_VALUE_BYTES = 4  # of a float32 or an int32
# The C kernels' scratch space is twice their widest input, as floats (4 bytes) and quantised (2).
# This is an upper bound, whereas the other counts are exact.
_CPU_SCRATCH_BYTES_PER_VALUE = 2 * (4 + 2)


@dataclass(frozen=True, slots=True)
class Footprint:
    """The memory that some layers take on one device."""

    weight_bytes: int  # with the pool of adapters
    pool_bytes: int  # their KV cache and their recurrent state
    state_bytes: int  # the part of `pool_bytes` that holds windows and recurrent state
    compute_bytes: int  # activations, logits, scratch space, staging and tables

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.pool_bytes + self.compute_bytes


@dataclass(frozen=True, slots=True)
class _AttentionShape:
    """What a KV cache's memory depends on, and that of attention over it."""

    group: CacheKind
    heads: int
    kv_heads: int
    head_dim: int
    is_latent: bool
    holds_hidden_states: bool


@dataclass(frozen=True, slots=True)
class _MatmulShape:
    """What the scratch space of a matmul depends on."""

    format: str
    columns: int
    heads: int  # 1, unless each head has a matrix of its own
    on_outputs: bool  # It takes only the rows that need logits.


@dataclass(frozen=True, slots=True)
class _ExpertsShape:
    """What the scratch space of a mixture of experts depends on."""

    formats: tuple[str, str, str]
    width: int
    inner_width: int
    experts: int
    used: int
    on_outputs: bool


@dataclass(slots=True)
class _Needs:
    """All that some blocks need on one device, whatever the worker's sizes."""

    weight_bytes: dict[object, int] = field(default_factory=dict)  # by declaration, and for a codebook by format
    caches: dict[KvCache, _AttentionShape] = field(default_factory=dict)
    states: set[State] = field(default_factory=set)
    buffers: set[Buffer] = field(default_factory=set)
    ropes: set[LayerRope] = field(default_factory=set)
    attentions: set[tuple[_AttentionShape, bool]] = field(default_factory=set)  # with whether it is on outputs alone
    matmuls: set[_MatmulShape] = field(default_factory=set)
    mixtures: set[_ExpertsShape] = field(default_factory=set)
    has_embedding: bool = False
    has_head: bool = False
    has_output_batch: bool = False
    blocks: int = 0

    def add(self, other: Self) -> None:
        """Add what other blocks need. What both need is counted once."""
        self.weight_bytes |= other.weight_bytes
        self.caches |= other.caches
        self.states |= other.states
        self.buffers |= other.buffers
        self.ropes |= other.ropes
        self.attentions |= other.attentions
        self.matmuls |= other.matmuls
        self.mixtures |= other.mixtures
        self.has_embedding |= other.has_embedding
        self.has_head |= other.has_head
        self.has_output_batch |= other.has_output_batch
        self.blocks += other.blocks


class FootprintCalculator:
    """Works out the footprint of any range of one model's layers, on the CPU or on a GPU."""

    def __init__(self, spec: ModelSpec, on_gpu: bool) -> None:
        self._spec = spec
        self._on_gpu = on_gpu
        self._draft = FootprintCalculator(spec.draft, on_gpu) if spec.draft else None
        # A plan asks about the same layers many times.
        self._layer_needs: dict[tuple[int, bool], _Needs] = {}
        self._needs: dict[tuple[range, frozenset[int]], _Needs] = {}
        self._stage_needs: dict[range, _Needs] = {}

    def footprint(self, layers: range, sizes: WorkerSizes, cpu_experts: frozenset[int] = frozenset()) -> Footprint:
        """Return what `layers` take. The model's first layer brings the embedding, and its last the output and draft.

        The experts of the layers in `cpu_experts` count for the CPU, and not for a GPU.
        """
        if (layers, cpu_experts) not in self._needs:
            self._needs[layers, cpu_experts] = self._find_needs(layers, cpu_experts)
        return self._footprint_with_companions(self._needs[layers, cpu_experts], sizes)

    def stage_footprint(self, layers: range, sizes: WorkerSizes) -> Footprint:
        """Return what the pipeline stage of these layers takes. There the first layer brings the output and draft."""
        if layers not in self._stage_needs:
            spec = self._spec
            needs = self._stage_needs[layers] = self._find_needs(layers[:-1], frozenset())
            # The last layer is added block by block, since it may end with the head.
            for block in (*layer_blocks(spec, layers[-1:]), *(head_blocks(spec) if holds_head(layers) else ())):
                self._add_block(needs, block, tuple(declarations_of(block)))
        return self._footprint_with_companions(self._stage_needs[layers], sizes)

    def _footprint_with_companions(self, needs: _Needs, sizes: WorkerSizes) -> Footprint:
        """Return what some blocks take, with the vision tower and the draft if the head is among them."""
        batch = sizes.new_batch(self._spec)
        own = self._footprint_of(needs, sizes, batch)
        scratch_bytes = self._device_bytes(needs, batch)
        if self._spec.vision and needs.has_head:
            tower, tower_scratch_bytes = self._tower_footprint
            own = replace(
                own,
                weight_bytes=own.weight_bytes + tower.weight_bytes,
                compute_bytes=own.compute_bytes + tower.compute_bytes,
            )
            scratch_bytes = max(scratch_bytes, tower_scratch_bytes)
        if self._draft is None or not needs.has_head:
            return replace(own, compute_bytes=own.compute_bytes + scratch_bytes)
        draft_needs, draft_sizes = self._draft._needs_beside(needs), sizes.for_draft()
        draft_batch = draft_sizes.new_batch(self._draft._spec)
        draft = self._draft._footprint_of(draft_needs, draft_sizes, draft_batch)
        scratch_bytes = max(scratch_bytes, self._draft._device_bytes(draft_needs, draft_batch))
        return Footprint(
            weight_bytes=own.weight_bytes + draft.weight_bytes,
            pool_bytes=own.pool_bytes + draft.pool_bytes,
            state_bytes=own.state_bytes
            + self._draft._recurrent_bytes(draft_needs, draft_sizes),  # Its windows are whole.
            compute_bytes=own.compute_bytes + draft.compute_bytes + scratch_bytes,
        )

    @cached_property
    def _tower_footprint(self) -> tuple[Footprint, int]:
        """What the vision tower takes for the largest image, and apart from that its `_device_bytes`."""
        vision = self._spec.vision
        assert vision
        needs = _Needs()
        self._add_declarations(needs, vision.declarations, on_outputs=False)
        batch = vision.new_batch()
        lengths = [_capacity(batch, buffer.holds_outputs) * buffer.width for buffer in needs.buffers]
        rope_rows = FINE_POSITIONS + layouts.divide_up(batch.rows.capacity, FINE_POSITIONS)
        head_dim = vision.layers[0].attention.head_dim
        lengths += [layouts.batch_ints(batch), 1, 1, *2 * [rope_rows * head_dim, head_dim]]  # counts, and two RoPEs
        compute_bytes = sum(self._aligned(_VALUE_BYTES * length) for length in lengths)
        # The projector's matmuls have only a row for each token.
        token_widths = {buffer.width for buffer in needs.buffers if buffer.holds_outputs}
        token_widths -= {buffer.width for buffer in needs.buffers if not buffer.holds_outputs}
        needs.matmuls = {replace(matmul, on_outputs=matmul.columns in token_widths) for matmul in needs.matmuls}
        device_bytes = self._device_bytes(needs, batch)
        if not self._on_gpu:
            inputs = max(_capacity(batch, matmul.on_outputs) * matmul.columns for matmul in needs.matmuls)
            compute_bytes += inputs * _CPU_SCRATCH_BYTES_PER_VALUE + vision.embedding_bytes
        weight_bytes = sum(needs.weight_bytes.values())
        return Footprint(
            weight_bytes=weight_bytes, pool_bytes=0, state_bytes=0, compute_bytes=compute_bytes
        ), device_bytes

    def _footprint_of(self, needs: _Needs, sizes: WorkerSizes, batch: ForwardBatch) -> Footprint:
        """Return all but the `_device_bytes`."""
        compute_bytes = self._gpu_compute_bytes if self._on_gpu else self._cpu_compute_bytes
        state_bytes = self._paged_bytes(needs, sizes, "window") + self._recurrent_bytes(needs, sizes)
        return Footprint(
            weight_bytes=sum(needs.weight_bytes.values()) + self._aligned(sizes.adapter_bytes if needs.blocks else 0),
            pool_bytes=self._paged_bytes(needs, sizes, "full") + state_bytes,
            state_bytes=state_bytes,
            compute_bytes=compute_bytes(needs, sizes, batch),
        )

    def _device_bytes(self, needs: _Needs, batch: ForwardBatch) -> int:
        """Return what a GPU has once, for a model and its draft: the backend's own arrays, and scratch space."""
        if not self._on_gpu:
            return 0
        return layouts.aligned(layouts.BACKEND_BYTES) + layouts.aligned(_gpu_scratch_bytes(needs, batch))

    def _needs_beside(self, main_model: _Needs) -> _Needs:
        """Return what this model needs as a draft, beyond what the main model has on the device. It has no sampler."""
        needs = self._find_needs(range(self._spec.num_layers), frozenset())
        shared_kinds = (str, *SHARED_WITH_MTP_HEAD) if self._spec.is_mtp_head else (str,)  # A `str` names a codebook.
        shared = {key for key in (*main_model.weight_bytes, *main_model.caches) if isinstance(key, shared_kinds)}
        return replace(
            needs,
            weight_bytes={key: size for key, size in needs.weight_bytes.items() if key not in shared},
            caches={cache: shape for cache, shape in needs.caches.items() if cache not in shared},
            has_head=False,
        )

    def _find_needs(self, layers: range, cpu_experts: frozenset[int]) -> _Needs:
        needs = _Needs()
        for layer in layers:
            needs.add(self._needs_of_layer(layer, of_experts=False))
        for layer in self._spec.expert_layers:
            is_here = layer in layers
            if layer in cpu_experts:
                is_here = not self._on_gpu
            if is_here:
                needs.add(self._needs_of_layer(layer, of_experts=True))
        return needs

    def _needs_of_layer(self, index: int, of_experts: bool) -> _Needs:
        """Return what a layer's experts need, or what its other blocks do."""
        if (index, of_experts) not in self._layer_needs:
            needs = self._layer_needs[index, of_experts] = _Needs()
            layer = self._spec.layers[index]
            for block, declarations in zip(layer.blocks, layer.block_declarations, strict=True):
                if isinstance(block, Experts) == of_experts:
                    self._add_block(needs, block, declarations)
        return self._layer_needs[index, of_experts]

    def _add_block(self, needs: _Needs, block: Block, declarations: Sequence[Declaration[Any]]) -> None:
        first_buffer = next(declared for declared in declarations if isinstance(declared, Buffer))
        on_outputs = first_buffer.holds_outputs and not isinstance(block, GatherOutputs)
        needs.blocks += 1
        needs.has_embedding |= isinstance(block, Embedding)
        needs.has_head |= isinstance(block, LmHead)
        if isinstance(block, Experts):
            needs.mixtures.add(_experts_shape(block, on_outputs))
        self._add_declarations(needs, declarations, on_outputs)

    def _add_declarations(self, needs: _Needs, declarations: Sequence[Declaration[Any]], on_outputs: bool) -> None:
        for declared in declarations:
            match declared:
                case Buffer():
                    needs.buffers.add(declared)
                case Matrix(tensor=tensor, use=use):
                    needs.weight_bytes[declared] = self._weight_bytes(declared)
                    if self._on_gpu:  # A GPU holds one copy of the codebook of each format that has a codebook.
                        needs.weight_bytes[tensor.format] = layouts.aligned(layouts.codebook_bytes(tensor.format))
                    if use in ("matmul", "heads"):
                        heads = tensor.shape[0] if use == "heads" else 1
                        needs.matmuls.add(_MatmulShape(tensor.format, declared.columns, heads, on_outputs))
                case Vector() | Norm() | Table():
                    needs.weight_bytes[declared] = self._weight_bytes(declared)
                case LayerRope():
                    needs.ropes.add(declared)
                case State():
                    needs.states.add(declared)
                case KvCache():
                    needs.caches[declared] = self._attention_shape(declared)
                    needs.has_output_batch |= on_outputs
                    if not declared.holds_hidden_states:
                        needs.attentions.add((needs.caches[declared], on_outputs))

    def _attention_shape(self, cache: KvCache) -> _AttentionShape:
        group = self._spec.cache_groups[self._spec.group_of(cache)]
        return _AttentionShape(
            group, cache.heads, cache.kv_heads, cache.head_dim, cache.is_latent, cache.holds_hidden_states
        )

    def _weight_bytes(self, declared: Matrix | Vector | Norm | Table) -> int:
        if isinstance(declared, Table):
            return self._aligned(_VALUE_BYTES * declared.tensor.size)
        if isinstance(declared, Matrix):
            count_matrix_bytes = layouts.matrix_bytes if self._on_gpu else cpu.matrix_bytes
            return self._aligned(count_matrix_bytes(declared.tensor.format, declared.rows, declared.columns))
        return self._aligned(_VALUE_BYTES * (declared.length if isinstance(declared, Vector) else declared.width))

    def _paged_bytes(self, needs: _Needs, sizes: WorkerSizes, kind: str) -> int:
        """Return the size of the KV caches in the cache groups of one kind."""
        count_page_bytes = layouts.page_bytes if self._on_gpu else cpu.page_bytes
        size_bytes = 0
        examples = {shape: cache for cache, shape in needs.caches.items()}
        for shape, layers in Counter(needs.caches.values()).items():
            if shape.group.kind == kind:
                page_bytes = count_page_bytes(shape.kv_heads, shape.head_dim, *sizes.cache_types(examples[shape]))
                size_bytes += layers * self._aligned(sizes.group_pages(shape.group) * page_bytes)
        return size_bytes

    def _recurrent_bytes(self, needs: _Needs, sizes: WorkerSizes) -> int:
        return sum(self._aligned(sizes.state_slots * state.width * _VALUE_BYTES) for state in needs.states)

    def _common_array_lengths(self, needs: _Needs, sizes: WorkerSizes, batch: ForwardBatch) -> list[int]:
        """Return how many values are in each of the working arrays that every kind of device has."""
        lengths = [_capacity(batch, buffer.holds_outputs) * buffer.width for buffer in needs.buffers]
        for rope in needs.ropes:
            table = (FINE_POSITIONS + layouts.divide_up(sizes.request_tokens, FINE_POSITIONS)) * rope.dims
            lengths += [table, rope.query_scale_count(sizes.request_tokens)]
            if sizes.context_shift:  # Keys are rotated back by another table, with an M-RoPE axis for each pair.
                lengths += [table, rope.dims // 2]
        if sizes.context_shift and needs.caches:
            lengths.append(layouts.batch_ints(batch))  # the second batch, which says where keys and values move from
        if sizes.adapter_bytes and needs.blocks:
            lengths.append(LoraBatch(batch).data.size)
            for on_outputs in {buffer.holds_outputs for buffer in needs.buffers}:
                lengths += [_capacity(batch, on_outputs) * width for width in self._lora_widths[on_outputs]]
        if needs.has_head:  # The sampler keeps a second copy of the logits, for logprobs.
            lengths.append(batch.outputs.capacity * self._spec.vocab_size)
        return lengths

    def _cpu_compute_bytes(self, needs: _Needs, sizes: WorkerSizes, batch: ForwardBatch) -> int:
        array_bytes = _VALUE_BYTES * (sum(self._common_array_lengths(needs, sizes, batch)) + batch.data.size)
        if needs.has_head:  # `LateMasks` may keep every sequence's logits. For a GPU, it keeps them in RAM.
            array_bytes += _VALUE_BYTES * 2 * sizes.slots * self._spec.vocab_size
        input_widths = [matmul.heads * matmul.columns for matmul in needs.matmuls]
        input_widths += [mixture.used * (mixture.width + mixture.inner_width) for mixture in needs.mixtures]
        input_widths += [shape.heads * shape.head_dim for shape, _ in needs.attentions]
        return array_bytes + batch.rows.capacity * max(input_widths, default=0) * _CPU_SCRATCH_BYTES_PER_VALUE

    def _gpu_compute_bytes(self, needs: _Needs, sizes: WorkerSizes, batch: ForwardBatch) -> int:
        lengths = self._common_array_lengths(needs, sizes, batch)
        # Each step uploads the batch, attention's plans, and how many rows and outputs it has.
        lengths.append(layouts.batch_ints(batch))
        if needs.has_output_batch:
            lengths.append(layouts.batch_ints(sizes.new_output_batch(self._spec)))
        for shape, on_outputs in needs.attentions:
            group_size = shape.heads // shape.kv_heads
            max_rows = _capacity(batch, on_outputs)
            lengths.append(layouts.attention_plan_ints(group_size, max_rows, *batch.page_tables.shape[1:]))
        lengths += [1 for _ in {buffer.holds_outputs for buffer in needs.buffers}]
        if needs.has_embedding:
            lengths.append(sampled_token_words(batch.outputs.capacity))
        is_whole_model = needs.blocks == sum(len(layer.blocks) for layer in self._spec.layers)
        if is_whole_model and needs.has_head:  # Only a whole decoder overlaps steps.
            lengths += device_sampler_words(batch.outputs.capacity, self._spec.vocab_size)
        return sum(layouts.aligned(_VALUE_BYTES * length) for length in lengths)

    @cached_property
    def _lora_widths(self) -> dict[bool, tuple[int, ...]]:
        return {on_outputs: lora_buffer_widths(self._spec, on_outputs) for on_outputs in (False, True)}

    def _aligned(self, size_bytes: int) -> int:
        return layouts.aligned(size_bytes) if self._on_gpu else size_bytes


def _capacity(batch: ForwardBatch, on_outputs: bool) -> int:
    return batch.outputs.capacity if on_outputs else batch.rows.capacity


def _experts_shape(experts: Experts, on_outputs: bool) -> _ExpertsShape:
    formats = experts.gate.tensor.format, experts.up.tensor.format, experts.down.tensor.format
    widths = experts.gate.columns, experts.down.columns
    return _ExpertsShape(formats, *widths, experts.count, experts.experts_per_token, on_outputs)


def _gpu_scratch_bytes(needs: _Needs, batch: ForwardBatch) -> int:
    """Return the size of the scratch space. Operations share it, so it is the most that any of them needs."""
    needed_bytes = []
    for shape, _ in needs.attentions:
        needed_bytes.append(
            layouts.attention_sizes(shape.kv_heads, shape.head_dim, *batch.page_tables.shape[1:]).scratch_bytes
        )
    for matmul in needs.matmuls:
        rows = _capacity(batch, matmul.on_outputs)
        needed_bytes.append(layouts.matmul_scratch_bytes(matmul.format, rows, matmul.columns, matmul.heads))
    for mixture in needs.mixtures:
        rows = _capacity(batch, mixture.on_outputs)
        widths = mixture.width, mixture.inner_width
        needed_bytes.append(
            layouts.experts_scratch_bytes(mixture.formats, rows, *widths, mixture.experts, mixture.used)
        )
    return max(needed_bytes, default=0)
