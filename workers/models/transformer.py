"""The forward pass, written once against `Backend`.

Its operations are recorded once, on buffers that stay in place. A step refills the `ForwardBatch` and replays them.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile
from math import log
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.kernels.backend import Backend
from treadle.kernels.batch import NO_SLOT, pages_for
from treadle.kernels.lora import LoraUse
from treadle.kernels.page_copier import PageCopier
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import Floats
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.models.blocks.block import Block, LoadedDevice, declarations_of
from treadle.workers.models.blocks.declarations import (
    Buffer,
    Declaration,
    KvCache,
    LayerRope,
    Matrix,
    Norm,
    Scalar,
    State,
    Vector,
)
from treadle.workers.models.blocks.ends import GatherOutputs, LmHead
from treadle.workers.models.blocks.feed_forward import Experts
from treadle.workers.models.blocks.mtp import SHARED_WITH_MTP_HEAD
from treadle.workers.models.kv_mover import KvMover
from treadle.workers.models.lora import ModelLora
from treadle.workers.models.page_copiers import page_copiers_for
from treadle.workers.models.rope import RopeSettings, RopeStyle
from treadle.workers.models.segments import BufferHomes, PlacedBlock, Segment, record_segments
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec, inputs_of
from treadle.workers.models.vision.inputs import ImageInputs, SequenceImages
from treadle.workers.models.weights import WeightLoader


class _RecordedPass(NamedTuple):
    """The forward pass, and its end recorded again in two parts, so that the end can be run for other rows."""

    segments: list[Segment]
    finishing_segments: list[Segment]  # from the choice of the output rows up to the head
    homes: BufferHomes  # after those
    head_segments: list[Segment]


class Transformer:
    """A model with its KV cache. Fill `batch`, call `forward`, and `logits` has a row for each of its outputs.

    `backends` gives each layer's backend, and `expert_backends` the backend of each layer's experts, if any differs.
    The attribute `backend` holds the output matrix and the logits. `backends` has each once, the CPU's first.
    An MTP head is given its `main_model`, whose weights and hidden states it shares where they are on its device.
    A pipeline stage has one backend, and only some `parts`: runs of consecutive blocks. workers/stages/ builds on that.
    """

    stage_count = 1  # how many processes a step passes through

    def __init__(
        self,
        spec: ModelSpec,
        weights: WeightLoader,
        backends: Sequence[Backend],
        sizes: WorkerSizes,
        expert_backends: Sequence[Backend] = (),
        main_model: "Transformer | None" = None,
        parts: Sequence[Sequence[Block]] = (),
    ) -> None:
        self.spec = spec
        self.sizes = sizes
        self.batch = sizes.new_batch(spec)
        self._output_batch = sizes.new_output_batch(spec)
        self._move_source = sizes.new_batch(spec) if sizes.context_shift else None  # where `move_kv` reads from
        self.backends = sorted(dict.fromkeys([*backends, *expert_backends]), key=lambda each: each.device != "cpu")
        self._devices = {backend: LoadedDevice(backend, self.batch, self._output_batch) for backend in self.backends}
        self._parts = [[PlacedBlock(block, self._devices[backends[0]]) for block in part] for part in parts]
        if not parts:
            self._parts.append(self._place_layers(backends, expert_backends or backends))
        self._blocks = [placed for part in self._parts for placed in part]
        for block, device in self._blocks:
            shared = main_model._devices[device.backend].loaded if main_model else {}
            for declaration in declarations_of(block):
                if isinstance(declaration, SHARED_WITH_MTP_HEAD) and declaration in shared:
                    device.loaded[declaration] = shared[declaration]
                elif declaration not in device.loaded:
                    device.loaded[declaration] = self._load(declaration, device.backend, weights)

        self.backend = backends[-1]
        if self.has_head:
            self.logits = self._devices[self.backend][spec.head.logits]
            self._final_norm_weights = weights.norm_weights(spec.head.norm)
            self.yes_no_weights = np.array([weights.floats(rows) for rows in spec.yes_no_rows])  # on the host
        factors = spec.rope_factors(sizes.has_long_rope)
        self._rope_factors = weights.floats(factors) if factors else np.ones(1, np.float32)
        self.lora = None
        if sizes.adapter_bytes:
            self.lora = ModelLora(spec, self._devices.values(), self.batch, sizes.adapter_bytes)
        self._images = ImageInputs(spec.image_rules, self._blocks, self.batch) if spec.image_rules else None
        self.use_rope(spec.rope)

    @property
    def has_head(self) -> bool:
        return isinstance(self._blocks[-1].block, LmHead)

    @property
    def segments(self) -> list[Segment]:
        return self._pass.segments

    def use_adapters(self, uses_by_sequence: Sequence[Sequence[LoraUse]] | None) -> None:
        """Give each sequence in `batch` its adapters. With None, steps run the recording that has no trace of them.

        A sequence with no adapters gets the same bits either way.
        """
        self._pass = self._plain_pass
        if uses_by_sequence is not None:
            assert self.lora
            self.lora.batch.fill(uses_by_sequence)
            self._pass = self._adapted_pass

    def write_adapter(self, offset_bytes: int, packed: NDArray[np.uint8]) -> None:
        """Copy some bytes of a packed adapter into the pool of adapters."""
        assert self.lora
        self.lora.write(offset_bytes, packed)

    def use_rope(self, settings: RopeSettings) -> None:
        """Record the forward pass with these RoPE settings. Keys cached under earlier settings become invalid."""
        for device in self._devices.values():
            for declaration in device.loaded:
                if isinstance(declaration, LayerRope):
                    device.loaded[declaration] = self._build_rope(declaration, settings)

        self._pass = self._plain_pass = _record_pass(self._parts)
        if self.lora:
            adapted = {device: replace(device, lora=lora) for device, lora in self.lora.by_device.items()}
            parts = [[PlacedBlock(block, adapted[device]) for block, device in part] for part in self._parts]
            self._adapted_pass = _record_pass(parts)
        if self._move_source:
            self._mover = KvMover(self.spec, self._parts, self.batch, self._move_source)

    def forward(self, images: Sequence[SequenceImages] = ()) -> None:
        """Run `batch` through the model. `images` has an entry for each of its sequences that has any, in order."""
        if self._images:
            self._images.fill(images)
        self._select_outputs()
        for segment in self.segments:
            segment.run()

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Say, straight after a `forward`, which of its rows `compute_logits` and `hidden_states` will be asked for.

        Only a model of several stages needs to know.
        """

    def finish_forward(self, later_steps: int) -> None:
        """Make `batch` and `logits` those of the `forward` that came before the last `later_steps`.

        Only a model of several stages has anything to do for that.
        """

    def catch_up(self, awaited_steps: int) -> None:
        """Do any work that other stages have passed on, short of the last `awaited_steps` calls of `forward`."""

    def rehearse(self) -> None:
        """Run `batch` on just the devices that need a warm-up, and wait for them, so that a failure shows here."""
        if self._images:
            self._images.fill(())
        self._select_outputs()
        for segment in self.segments:
            if segment.backend.warm_up_rows:
                segment.replay()
                segment.backend.read(segment.device[Buffer("residual", self.spec.hidden_size)])

    def add_lone_sequence(self, tokens: Sequence[int], position: int, outputs: int) -> None:
        """Make `batch` the next chunk of a sequence that has the whole cache to itself, as when no scheduler runs."""
        page_numbers = np.arange(pages_for(position + len(tokens)), dtype=np.int32)
        tables = np.stack([page_numbers % self.sizes.group_pages(group) for group in self.spec.paged_groups])
        self.batch.clear()
        self.batch.add(tokens, position, tables, outputs, source_slot=0 if position else NO_SLOT, target_slots=[0])

    def compute_logits(self, rows: ArrayLike) -> None:
        """Replace `logits` with the logits of any `rows` [n] of the last `forward`. n must fit in `logits`."""
        self._finish_rows(rows)
        for segment in self._pass.head_segments:
            segment.run()

    def hidden_states(self, rows: ArrayLike) -> Floats:
        """Return [n, hidden_size] after the final norm, for `rows` [n] as in `compute_logits`."""
        self._finish_rows(rows)
        head = self.spec.head
        home = self._pass.homes[head.residual]
        residual = home.backend.read(home[head.residual])
        # Unlike `sum`, `cumsum` adds in the same order for any number of rows, which keeps this batch-invariant.
        sum_of_squares = np.square(residual, dtype=np.float64).cumsum(axis=1)[:, -1:]
        scales = (sum_of_squares / self.spec.hidden_size + head.norm.epsilon) ** -0.5
        return np.asarray(residual * scales * self._final_norm_weights, np.float32)

    def move_kv(self, move: KvMove) -> None:
        """Move one cache group's K and V for a context shift. It overwrites `batch`."""
        for part in range(len(self._parts)):
            self._mover.move(move, part)

    def page_copiers(self) -> list[PageCopier]:
        """Return what copies pages out of the KV cache and into it, for each of `spec.cache_groups`."""
        return page_copiers_for(self.spec, self._devices.values(), self._blocks)

    def _finish_rows(self, rows: ArrayLike) -> None:
        """Make `rows` the batch's outputs, and take them through the blocks that only outputs go through."""
        self.batch.outputs.count = np.size(rows)
        self.batch.output_rows[: self.batch.outputs.count] = rows
        self._select_outputs()
        for segment in self._pass.finishing_segments:
            segment.run()

    def _select_outputs(self) -> None:
        if self.spec.attends_with_outputs:
            self._output_batch.select_outputs(self.batch)
        elif self.spec.is_mtp_head:
            self._output_batch.select_outputs(self.batch, positions_ahead=1)

    def _place_layers(self, backends: Sequence[Backend], expert_backends: Sequence[Backend]) -> list[PlacedBlock]:
        return [
            PlacedBlock(block, self._devices[expert_backend if isinstance(block, Experts) else backend])
            for layer, backend, expert_backend in zip(self.spec.layers, backends, expert_backends, strict=True)
            for block in layer.blocks
        ]

    def _load(self, declaration: Declaration[Any], backend: Backend, weights: WeightLoader) -> object:
        """Load or allocate one declaration. workers/memory/footprint.py counts what each kind takes."""
        sizes = self.sizes
        match declaration:
            case Matrix() | Vector() | Norm() | Scalar():
                return weights.load(backend, declaration)
            case Buffer():
                rows = self.batch.outputs if declaration.holds_outputs else self.batch.rows
                return backend.buffer(rows, declaration.width)
            case KvCache(kv_heads=kv_heads, head_dim=head_dim):
                group = self.spec.group_of(declaration)
                pages = sizes.group_pages(self.spec.cache_groups[group])
                return backend.cache(pages, kv_heads, head_dim, *sizes.cache_types(declaration), group)
            case State():
                return backend.state(sizes.state_slots, declaration.width)
        return None  # A `LayerRope` is built by `use_rope`.

    def _build_rope(self, layer_rope: LayerRope, settings: RopeSettings) -> Rope:
        positions = self.sizes.request_tokens
        sections = self.spec.image_rules.mrope_sections if self.spec.image_rules else ()
        style: RopeStyle = "interleaved" if sections else self.spec.family.rope_style
        if layer_rope.is_off:
            return Rope(np.zeros(layer_rope.dims // 2), positions)
        if layer_rope.own_base:
            return RopeSettings(freq_base=layer_rope.own_base).build_rope(layer_rope.dims, positions, style, sections)
        rope = settings.build_rope(
            layer_rope.dims, positions, style, sections, self._rope_factors, rounds_ramp=layer_rope.rounds_yarn_ramp
        )
        if settings.ext_factor:
            divisor = 1 + 0.1 * layer_rope.amplitude_divisor_slope * log(1 / settings.freq_scale)
            rope = replace(rope, mscale=rope.mscale / divisor)
        if layer_rope.query_temperature:
            periods = np.arange(layer_rope.query_scale_count(positions), dtype=np.float32)
            scales = 1 + np.float32(layer_rope.query_temperature) * np.log1p(periods)
            rope = replace(rope, query_scales=scales, query_scale_tokens=layer_rope.query_temperature_tokens)
        return rope


def _record_pass(parts: Sequence[Sequence[PlacedBlock]]) -> _RecordedPass:
    """Record the forward pass, and its end again. No segment spans two parts."""
    blocks = [placed for part in parts for placed in part]
    homes: BufferHomes = dict.fromkeys(inputs_of([block for block, _ in blocks]), blocks[0].device)
    segments = [segment for part in parts for segment in record_segments(part, homes)]
    head = [placed for placed in blocks if isinstance(placed.block, LmHead)]
    from_gather = list(dropwhile(lambda placed: not isinstance(placed.block, GatherOutputs), blocks))
    finishing_segments = record_segments(from_gather[: len(from_gather) - len(head)], homes)
    return _RecordedPass(segments, finishing_segments, homes.copy(), record_segments(head, homes))
