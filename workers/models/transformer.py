"""The forward pass, written once against `Backend`.

Its operations are recorded once, on buffers that stay in place. A step refills the `ForwardBatch` and replays them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import ArrayLike

from treadle.kernels.backend import Backend
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import DeviceBuffer, Floats, RmsNorm, WeightMatrix
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.models.layers import Activations, DecoderLayer
from treadle.workers.models.rope import RopeSettings
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ROPE_FACTORS_LONG, ROPE_FACTORS_SHORT, ROPE_FREQS, ModelSpec, RopeKind
from treadle.workers.models.weights import WeightLoader

RopesByKind = dict[RopeKind, Rope]


@dataclass(frozen=True, slots=True)
class _LmHead:
    """The end of the model, which only the rows that need logits go through."""

    norm: RmsNorm
    output: WeightMatrix  # [vocab_size, hidden_size]
    activations: Activations  # of the rows that need logits
    logits: DeviceBuffer  # [outputs, vocab_size]


class Transformer:
    """A model with its KV cache. Fill `batch`, call `forward`, and `logits` has a row for each of its outputs.

    `backends` gives each layer's backend. The attribute `backend` is the last layer's, which holds the logits.
    """

    def __init__(self, spec: ModelSpec, weights: WeightLoader, backends: Sequence[Backend], sizes: WorkerSizes) -> None:
        self.spec = spec
        self.batch = sizes.new_batch()
        self._move_source = sizes.new_batch() if sizes.context_shift else None  # where `move_kv` reads from
        self._max_positions = sizes.request_tokens
        self._rope_factors = _load_rope_factors(weights, sizes.has_long_rope)
        self.segments = [
            Segment(spec, weights, backend, list(layers), self.batch, sizes)
            for backend, layers in groupby(range(spec.num_layers), key=lambda layer: backends[layer])
        ]
        last_segment = self.segments[-1]
        assert last_segment.head
        self._head = last_segment.head
        self.backend = last_segment.backend
        self.logits = self._head.logits
        self._final_norm_weights = weights.vector("output_norm")
        self.use_rope(spec.rope)

    def use_rope(self, settings: RopeSettings) -> None:
        """Record the forward pass with these RoPE settings. Keys cached under earlier settings become invalid."""
        spec = self.spec
        style = spec.family.rope_style
        rope = settings.build_rope(spec.rope_dims, self._max_positions, style, factors=self._rope_factors)
        ropes: RopesByKind = {"default": rope, "no_rope": Rope(np.zeros_like(rope.frequencies), self._max_positions)}
        if base := spec.traits.sliding_window_rope_base:
            ropes["sliding_window"] = RopeSettings(freq_base=base).build_rope(
                spec.rope_dims, self._max_positions, style
            )
        # `move_kv` rotates cached keys back with these. The keys are already multiplied by `mscale`, so it is 1 here.
        # Every pair reads its distance from M-RoPE axis 0, where `move_kv` writes it.
        axes = np.zeros(len(rope.frequencies), np.int32)
        inverse_ropes = {kind: replace(ropes[kind].inverse(), mscale=1.0, mrope_axes=axes) for kind in ropes}
        for segment in self.segments:
            segment.record(ropes, inverse_ropes, self._move_source)

    def forward(self) -> None:
        """Run `batch` through the model, carrying the residual from each device to the next."""
        self.segments[0].forward()
        for previous, segment in pairwise(self.segments):
            segment.backend.write(segment.residual, previous.backend.read(previous.residual))
            segment.forward()

    def compute_logits(self, rows: ArrayLike) -> None:
        """Replace `logits` with the logits of any `rows` [n] of the last `forward`. n must fit in `logits`."""
        self._finish_rows(rows)
        self.segments[-1].project_logits()

    def hidden_states(self, rows: ArrayLike) -> Floats:
        """Return [n, hidden_size] after the final norm, for `rows` [n] as in `compute_logits`."""
        self._finish_rows(rows)
        residual = self.backend.read(self._head.activations.residual)
        # Unlike `sum`, `cumsum` adds in the same order for any number of rows, which keeps this batch-invariant.
        sum_of_squares = np.square(residual, dtype=np.float64).cumsum(axis=1)[:, -1:]
        scales = (sum_of_squares / self.spec.hidden_size + self.spec.norm_epsilon) ** -0.5
        return np.asarray(residual * scales * self._final_norm_weights, np.float32)

    def move_kv(self, move: KvMove) -> None:
        """Move K and V for a context shift. It goes in order of position, so nothing is overwritten unread."""
        target = self.batch
        source = self._move_source
        assert source
        for start in range(0, len(move.source_positions), target.rows.capacity):
            positions = move.source_positions[start : start + target.rows.capacity]
            count = len(positions)
            for batch, pages in ((target, move.target_pages), (source, move.source_pages)):
                batch.clear()
                batch.add([0] * count, move.first_target_position + start, pages, outputs=0)
            source.positions[:count] = positions
            target.mrope_positions[0, :count] = source.positions[:count] - target.positions[:count]
            for segment in self.segments:
                segment.move_kv()

    def _finish_rows(self, rows: ArrayLike) -> None:
        """Make `rows` the batch's outputs, and take them through the rest of the last layer."""
        self.batch.outputs.count = np.size(rows)
        self.batch.output_rows[: self.batch.outputs.count] = rows
        self.segments[-1].finish_outputs()


class Segment:
    """Consecutive layers on one backend. workers/memory/footprint.py counts what it allocates.

    `record` creates the functions that replay its operations: `forward`, `move_kv` if contexts may shift, and in the
    last segment `finish_outputs` and `project_logits`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: WeightLoader,
        backend: Backend,
        layers: list[int],
        batch: ForwardBatch,
        sizes: WorkerSizes,
    ) -> None:
        self.backend = backend
        self._spec = spec
        self._batch = batch
        self._embedding = weights.matrix(backend, "token_embd") if layers[0] == 0 else None
        self._layers = [DecoderLayer(spec, weights, backend, index, sizes) for index in layers]
        self.head = self._load_head(weights) if layers[-1] == spec.num_layers - 1 else None
        self._qkv = backend.buffer(batch.rows, spec.qkv_size)
        self._activations = Activations.allocate(spec, backend, batch.rows)
        self.residual = self._activations.residual  # the input from the previous segment, and the output for the next

    def record(self, ropes: RopesByKind, inverse_ropes: RopesByKind, move_source: ForwardBatch | None) -> None:
        """Record the segment's operations for replay, replacing any earlier recording."""
        self.forward = self.backend.record(lambda: self._forward(ropes))
        if move_source:
            self.move_kv = self.backend.record(lambda: self._move_kv(inverse_ropes, move_source))
        if head := self.head:
            self.finish_outputs = self.backend.record(lambda: self._finish_outputs(head))
            self.project_logits = self.backend.record(lambda: self._project_logits(head))

    def _forward(self, ropes: RopesByKind) -> None:
        spec = self._spec
        if self._embedding:
            scale = spec.hidden_size**0.5 if spec.family.scales_embedding else 1.0
            self.backend.embed(self.residual, self._embedding, self._batch, scale)
        for layer in self._layers:
            layer.attend(self._activations, self._qkv, ropes[spec.rope_kind(layer.index)], self._batch)
            if self.head and layer is self._layers[-1]:
                self._finish_outputs(self.head)
                self._project_logits(self.head)
            else:
                layer.finish(self._activations)

    def _finish_outputs(self, head: _LmHead) -> None:
        """Run the rest of the last layer. Every K and V is stored by now, so only the rows that need logits go on."""
        self.backend.gather(head.activations.residual, self._activations.residual, self._batch)
        self.backend.gather(head.activations.attended, self._activations.attended, self._batch)
        self._layers[-1].finish(head.activations)

    def _project_logits(self, head: _LmHead) -> None:
        softcap = self._spec.traits.logit_softcap
        self.backend.project(head.logits, head.activations.residual, [head.output], head.norm, cap=softcap)

    def _move_kv(self, inverse_ropes: RopesByKind, source: ForwardBatch) -> None:
        for layer in self._layers:
            inverse_rope = inverse_ropes[self._spec.rope_kind(layer.index)]
            self.backend.fetch(self._qkv, layer.kv_cache, source)
            self.backend.rope_store(self._qkv, layer.kv_cache, inverse_rope, self._batch)

    def _load_head(self, weights: WeightLoader) -> _LmHead:
        backend = self.backend
        if weights.has("output"):
            output = weights.matrix(backend, "output")
        else:  # The embeddings are tied. A segment that lacks the first layer needs a copy of its own.
            output = self._embedding or weights.matrix(backend, "token_embd")
        activations = Activations.allocate(self._spec, backend, self._batch.outputs)
        logits = backend.buffer(self._batch.outputs, self._spec.vocab_size)
        return _LmHead(weights.norm(backend, "output_norm"), output, activations, logits)


def _load_rope_factors(weights: WeightLoader, has_long_rope: bool) -> Floats:
    """Return the divisors of the RoPE frequencies: [rope_dims / 2], or a single 1 if the file has none."""
    for name in (ROPE_FREQS, ROPE_FACTORS_LONG if has_long_rope else ROPE_FACTORS_SHORT):
        if weights.has(name):
            return weights.vector(name)
    return np.ones(1, np.float32)
