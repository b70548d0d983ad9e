"""The forward pass, written once against `Backend`."""

from dataclasses import dataclass

import numpy as np

from treadle.kernels.backend import Backend, Batch, Buffer, Cache, Matrix, Norm, Rows
from treadle.kernels.rope import Rope
from treadle.workers.model.spec import ModelSpec
from treadle.workers.model.weights import WeightLoader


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


class Transformer:
    """A model with its KV pages. Fill `batch`, call `forward`, and `logits` has a row for each of its outputs."""

    def __init__(
        self, spec: ModelSpec, weights: WeightLoader, backend: Backend, batch: Batch, pages: int, positions: int
    ) -> None:
        self.spec, self.backend, self.batch = spec, backend, batch
        self._embedding = weights.matrix(backend, "token_embd")
        self._layers = [self._load_layer(weights, f"blk.{index}.", pages) for index in range(spec.layers)]
        self._output_norm = weights.norm(backend, "output_norm")
        self._output = weights.matrix(backend, "output") if weights.has("output") else self._embedding

        frequencies = spec.rope_scale * spec.rope_base ** -(np.arange(0, spec.rope_dims, 2) / spec.rope_dims)
        self._rope = Rope(frequencies / (weights.vector("rope_freqs") if weights.has("rope_freqs") else 1), positions)

        self._qkv = backend.buffer(batch.rows, spec.qkv_width)
        self._all_rows, self._output_rows = self._activations(batch.rows), self._activations(batch.outputs)
        self.logits = backend.buffer(batch.outputs, spec.vocab_size)
        self.forward = backend.record(self._operations)

    def _operations(self) -> None:
        backend, batch, x = self.backend, self.batch, self._all_rows
        backend.embed(x.residual, self._embedding, batch)
        for layer in self._layers:
            backend.project(self._qkv, x.residual, layer.qkv, layer.attention_norm)
            backend.rope_store(self._qkv, layer.cache, self._rope, batch)
            backend.attend(x.attended, self._qkv, layer.cache, self.spec.head_dim**-0.5, batch)
            if layer is self._layers[-1]:  # Every K and V is stored, so only the rows that need logits go on.
                backend.gather(self._output_rows.residual, x.residual, batch)
                backend.gather(self._output_rows.attended, x.attended, batch)
                x = self._output_rows
            backend.project(x.residual, x.attended, [layer.attention_output], add=True)
            backend.project_gated(x.inner, x.residual, layer.gate, layer.up, layer.ffn_norm)
            backend.project(x.residual, x.inner, [layer.down], add=True)
        backend.project(self.logits, x.residual, [self._output], self._output_norm)

    def _load_layer(self, weights: WeightLoader, prefix: str, pages: int) -> _Layer:
        backend = self.backend
        return _Layer(
            attention_norm=weights.norm(backend, prefix + "attn_norm"),
            qkv=tuple(weights.matrix(backend, prefix + name) for name in ("attn_q", "attn_k", "attn_v")),
            attention_output=weights.matrix(backend, prefix + "attn_output"),
            ffn_norm=weights.norm(backend, prefix + "ffn_norm"),
            gate=weights.matrix(backend, prefix + "ffn_gate"),
            up=weights.matrix(backend, prefix + "ffn_up"),
            down=weights.matrix(backend, prefix + "ffn_down"),
            cache=backend.cache(pages, self.spec.kv_heads, self.spec.head_dim),
        )

    def _activations(self, rows: Rows) -> _Activations:
        widths = self.spec.width, self.spec.heads * self.spec.head_dim, self.spec.inner_width
        return _Activations(*(self.backend.buffer(rows, width) for width in widths))
