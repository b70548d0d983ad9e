"""The forward pass, written once against `Backend`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import ArrayLike

from treadle.kernels.backend import Backend, Batch, Buffer, Floats, Matrix, Norm
from treadle.kernels.rope import Rope
from treadle.workers.config.worker_config import WorkerSizes
from treadle.workers.engine.sequences import Move
from treadle.workers.models.layers import Activations, Layer
from treadle.workers.models.rope import Mode, RopeSettings
from treadle.workers.models.spec import ROPE_FACTORS, ModelSpec, RopeKind
from treadle.workers.models.weights import WeightLoader

Ropes = dict[RopeKind, Rope]


@dataclass(frozen=True, slots=True)
class _Head:
    norm: Norm
    output: Matrix
    activations: Activations  # of the rows that need logits
    logits: Buffer


class Transformer:
    """A model with its KV pages. Fill `batch`, call `forward`, and `logits` has a row for each of its outputs."""

    def __init__(self, spec: ModelSpec, weights: WeightLoader, backends: Sequence[Backend], sizes: WorkerSizes) -> None:
        """`backends` has one for each layer, and `backend` is the last, which holds the logits."""
        self.spec, self.batch = spec, sizes.batch()
        self._source = sizes.batch() if sizes.context_shift else None
        self._positions = sizes.request_tokens
        plain, long, short = ROPE_FACTORS
        names = plain, long if sizes.has_long_rope else short
        self._factors = next((weights.vector(name) for name in names if weights.has(name)), np.ones(1, np.float32))
        self.segments = [
            Segment(spec, weights, backend, list(layers), self.batch, sizes)
            for backend, layers in groupby(range(spec.layers), backends.__getitem__)
        ]
        last = self.segments[-1]
        assert last.head
        self.backend, self.logits = last.backend, last.head.logits
        self._final_weights = weights.vector("output_norm")
        self.use_rope(spec.rope)

    def use_rope(self, settings: RopeSettings) -> None:
        """Record the step. What the pages held under another setting is of no use afterwards."""
        spec = self.spec
        mode: Mode = "neox" if spec.row.halves else "norm"
        rope = settings.rope(spec.rope_dims, self._positions, mode, factors=self._factors)
        ropes: Ropes = {"own": rope, "none": Rope(np.zeros_like(rope.frequencies), self._positions)}
        if base := spec.traits.window_rope_base:
            ropes["window"] = RopeSettings(freq_base=base).rope(spec.rope_dims, self._positions, mode)
        # Keys already have the gain. How far each turns back is in the batch's first stream.
        streams = np.zeros(len(rope.frequencies), np.int32)
        backs = {kind: replace(each.inverse(), gain=1.0, streams=streams) for kind, each in ropes.items()}
        for segment in self.segments:
            segment.record(ropes, backs, self._source)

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

    # These two take any rows of the last `forward`, as many as the batch has room for outputs.

    def score(self, rows: ArrayLike) -> None:
        """Replace `logits` with those of these rows."""
        self._finish(rows)
        self.segments[-1].score()

    def states(self, rows: ArrayLike) -> Floats:
        """[rows, width] after the final norm."""
        residual = self.backend.read(self._finish(rows).residual)
        squares = np.square(residual, dtype=np.float64).cumsum(axis=1)[:, -1:]  # in one order, for any number of rows
        scales = (squares / self.spec.hidden_size + self.spec.norm_epsilon) ** -0.5
        return np.asarray(residual * scales * self._final_weights, np.float32)

    def _finish(self, rows: ArrayLike) -> Activations:
        batch, last = self.batch, self.segments[-1]
        batch.outputs.count = np.size(rows)
        batch.output_rows[: batch.outputs.count] = rows
        last.finish()
        assert last.head
        return last.head.activations


class Segment:
    """Consecutive layers on one backend, as one recorded program. footprint.py counts what it allocates."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: WeightLoader,
        backend: Backend,
        layers: list[int],
        batch: Batch,
        sizes: WorkerSizes,
    ) -> None:
        self._spec, self.backend, self._batch = spec, backend, batch
        self._embedding = weights.matrix(backend, "token_embd") if layers[0] == 0 else None
        self._layers = [Layer(spec, weights, backend, index, sizes) for index in layers]
        self.head = self._load_head(weights) if layers[-1] == spec.layers - 1 else None
        self._qkv = backend.buffer(batch.rows, spec.qkv_width)
        self._all_rows = Activations.allocate(spec, backend, batch.rows)
        self.residual = self._all_rows.residual  # what it takes from the segment before, and leaves for the next

    def record(self, ropes: Ropes, backs: Ropes, source: Batch | None) -> None:
        self.run = self.backend.record(lambda: self._step(ropes))
        if source:
            self.move = self.backend.record(lambda: self._moves(backs, source))
        if head := self.head:
            self.finish = self.backend.record(lambda: self._finish(head))
            self.score = self.backend.record(lambda: self._score(head))

    def _moves(self, backs: Ropes, source: Batch) -> None:
        for layer in self._layers:
            self.backend.fetch(self._qkv, layer.cache, source)
            self.backend.rope_store(self._qkv, layer.cache, backs[self._spec.rope_kind(layer.index)], self._batch)

    def _step(self, ropes: Ropes) -> None:
        spec, x = self._spec, self._all_rows
        if self._embedding:
            scale = spec.hidden_size**0.5 if spec.row.scales_embedding else 1.0
            self.backend.embed(x.residual, self._embedding, self._batch, scale)
        for layer in self._layers:
            layer.attend(x, self._qkv, ropes[spec.rope_kind(layer.index)], self._batch)
            if self.head and layer is self._layers[-1]:
                self._finish(self.head)
                self._score(self.head)
            else:
                layer.finish(x)

    def _finish(self, head: _Head) -> None:
        """Every K and V is stored, so only the rows that need logits go through the rest of the last layer."""
        self.backend.gather(head.activations.residual, self._all_rows.residual, self._batch)
        self.backend.gather(head.activations.attended, self._all_rows.attended, self._batch)
        self._layers[-1].finish(head.activations)

    def _score(self, head: _Head) -> None:
        x, cap = head.activations.residual, self._spec.traits.logit_cap
        self.backend.project(head.logits, x, [head.output], head.norm, cap=cap)

    def _load_head(self, weights: WeightLoader) -> _Head:
        spec, backend, outputs = self._spec, self.backend, self._batch.outputs
        if weights.has("output"):
            output = weights.matrix(backend, "output")
        else:
            output = self._embedding or weights.matrix(backend, "token_embd")
        activations, logits = Activations.allocate(spec, backend, outputs), backend.buffer(outputs, spec.vocab_size)
        return _Head(weights.norm(backend, "output_norm"), output, activations, logits)
