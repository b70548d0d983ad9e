"""The forward pass, written once against `Backend`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from treadle.kernels.backend import Backend, Batch, Buffer, Cache, Matrix, Norm, Rows
from treadle.kernels.rope import Rope
from treadle.workers.config import Sizes
from treadle.workers.model.rope import RopeSettings
from treadle.workers.model.spec import ROPE_FACTORS, ModelSpec
from treadle.workers.model.weights import WeightLoader
from treadle.workers.slots import Move


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Norm
    qkv: tuple[Matrix, ...]
    attention_output: Matrix
    ffn_norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix
    cache: Cache


@dataclass(frozen=True, slots=True)
class _Activations:
    residual: Buffer  # [rows, width]
    attended: Buffer  # [rows, heads * head_dim]
    inner: Buffer  # [rows, inner_width]


@dataclass(frozen=True, slots=True)
class _Head:
    norm: Norm
    output: Matrix
    activations: _Activations  # of the rows that need logits
    logits: Buffer


class Transformer:
    """A model with its KV pages. Fill `batch`, call `forward`, and `logits` has a row for each of its outputs."""

    def __init__(self, spec: ModelSpec, weights: WeightLoader, backends: Sequence[Backend], sizes: Sizes) -> None:
        """`backends` has one for each layer, and `backend` is the last, which holds the logits."""
        self.spec, self.batch = spec, sizes.batch()
        self._source = sizes.batch() if sizes.context_shift else None
        self._positions = sizes.request_tokens
        plain, long, short = ROPE_FACTORS
        names = plain, long if sizes.request_tokens > spec.rope.orig_tokens else short
        self._factors = next((weights.vector(name) for name in names if weights.has(name)), np.ones(1, np.float32))
        self.segments = [
            Segment(spec, weights, backend, list(layers), self.batch, sizes)
            for backend, layers in groupby(range(spec.layers), backends.__getitem__)
        ]
        last = self.segments[-1]
        assert last.head
        self.backend, self.logits = last.backend, last.head.logits
        self.use_rope(spec.rope)

    def use_rope(self, settings: RopeSettings) -> None:
        """Record the step. What the pages held under another setting is of no use afterwards."""
        rope = settings.rope(self.spec.rope_dims, self._positions, factors=self._factors)
        # Keys already have the gain. How far each turns back is in the batch's first stream.
        back = replace(rope.inverse(), gain=1.0, streams=np.zeros(len(rope.frequencies), np.int32))
        for segment in self.segments:
            segment.record(rope, back, self._source)

    def move(self, move: Move) -> None:
        """In order of position, so nothing is written over before it is read."""
        batch, source = self.batch, self._source
        assert source
        for done in range(0, len(move.sources), batch.rows.capacity):
            sources = move.sources[done : done + batch.rows.capacity]
            for each, pages in ((batch, move.pages), (source, move.source_pages)):
                each.clear()
                each.add([0] * len(sources), move.first + done, pages, outputs=0)
            source.positions[: len(sources)] = sources
            batch.streams[0, : len(sources)] = (source.positions - batch.positions)[: len(sources)]
            for segment in self.segments:
                segment.move()

    def forward(self) -> None:
        self.segments[0].run()
        for done, segment in pairwise(self.segments):
            segment.backend.write(segment.residual, done.backend.read(done.residual))
            segment.run()


class Segment:
    """Consecutive layers on one backend, as one recorded program. workers/footprint.py counts what it allocates."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: WeightLoader,
        backend: Backend,
        layers: list[int],
        batch: Batch,
        sizes: Sizes,
    ) -> None:
        self._spec, self.backend, self._batch = spec, backend, batch
        self._embedding = weights.matrix(backend, "token_embd") if layers[0] == 0 else None
        self._layers = [self._load_layer(weights, f"blk.{index}.", sizes) for index in layers]
        self.head = self._load_head(weights) if layers[-1] == spec.layers - 1 else None
        self._qkv = backend.buffer(batch.rows, spec.qkv_width)
        self._all_rows = self._activations(batch.rows)
        self.residual = self._all_rows.residual  # what it takes from the segment before, and leaves for the next

    def record(self, rope: Rope, back: Rope, source: Batch | None) -> None:
        self.run = self.backend.record(lambda: self._operations(rope))
        if source:
            self.move = self.backend.record(lambda: self._moves(back, source))

    def _moves(self, back: Rope, source: Batch) -> None:
        for layer in self._layers:
            self.backend.fetch(self._qkv, layer.cache, source)
            self.backend.rope_store(self._qkv, layer.cache, back, self._batch)

    def _operations(self, rope: Rope) -> None:
        backend, batch, head, x = self.backend, self._batch, self.head, self._all_rows
        if self._embedding:
            backend.embed(x.residual, self._embedding, batch)
        for layer in self._layers:
            backend.project(self._qkv, x.residual, layer.qkv, layer.attention_norm)
            backend.rope_store(self._qkv, layer.cache, rope, batch)
            backend.attend(x.attended, self._qkv, layer.cache, self._spec.head_dim**-0.5, batch)
            if head and layer is self._layers[-1]:  # Every K and V is stored, so only the rows that need logits go on.
                backend.gather(head.activations.residual, x.residual, batch)
                backend.gather(head.activations.attended, x.attended, batch)
                x = head.activations
            backend.project(x.residual, x.attended, [layer.attention_output], add=True)
            backend.project_gated(x.inner, x.residual, layer.gate, layer.up, layer.ffn_norm)
            backend.project(x.residual, x.inner, [layer.down], add=True)
        if head:
            backend.project(head.logits, x.residual, [head.output], head.norm)

    def _load_layer(self, weights: WeightLoader, prefix: str, sizes: Sizes) -> _Layer:
        backend, spec = self.backend, self._spec
        return _Layer(
            attention_norm=weights.norm(backend, prefix + "attn_norm"),
            qkv=tuple(weights.matrix(backend, prefix + name) for name in ("attn_q", "attn_k", "attn_v")),
            attention_output=weights.matrix(backend, prefix + "attn_output"),
            ffn_norm=weights.norm(backend, prefix + "ffn_norm"),
            gate=weights.matrix(backend, prefix + "ffn_gate"),
            up=weights.matrix(backend, prefix + "ffn_up"),
            down=weights.matrix(backend, prefix + "ffn_down"),
            cache=backend.cache(sizes.pages, spec.kv_heads, spec.head_dim, sizes.key_type, sizes.value_type),
        )

    def _load_head(self, weights: WeightLoader) -> _Head:
        backend, outputs = self.backend, self._batch.outputs
        if weights.has("output"):
            output = weights.matrix(backend, "output")
        else:
            output = self._embedding or weights.matrix(backend, "token_embd")
        logits = backend.buffer(outputs, self._spec.vocab_size)
        return _Head(weights.norm(backend, "output_norm"), output, self._activations(outputs), logits)

    def _activations(self, rows: Rows) -> _Activations:
        widths = self._spec.width, self._spec.heads * self._spec.head_dim, self._spec.inner_width
        return _Activations(*(self.backend.buffer(rows, width) for width in widths))
