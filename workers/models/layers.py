"""One layer's weights, and its part of the forward pass."""

from dataclasses import dataclass
from typing import Self

from treadle.kernels.backend import Backend, Batch, Bias, Buffer, Experts, Matrix, Norm, Rows
from treadle.kernels.rope import Rope
from treadle.workers.config.worker_config import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.weights import WeightLoader


@dataclass(frozen=True, slots=True)
class Activations:
    residual: Buffer
    attended: Buffer
    inner: Buffer | None = None
    added: Buffer | None = None

    @classmethod
    def allocate(cls, spec: ModelSpec, backend: Backend, rows: Rows) -> Self:
        return cls(*(backend.buffer(rows, width) for width in spec.activation_widths))


class Layer:
    def __init__(
        self, spec: ModelSpec, weights: WeightLoader, backend: Backend, index: int, sizes: WorkerSizes
    ) -> None:
        self._spec, self._backend, self.index = spec, backend, index
        prefix, row = f"blk.{index}.", spec.row

        def matrix(name: str) -> Matrix:
            return weights.matrix(backend, prefix + name)

        def norm(name: str) -> Norm:
            return weights.norm(backend, prefix + name)

        def bias(*names: str) -> Bias | None:
            full = [prefix + name for name in names]
            return None if spec.biased.isdisjoint(full) else weights.bias(backend, full)

        qkv = ["attn_qkv"] if weights.has(prefix + "attn_qkv") else ["attn_q", "attn_k", "attn_v"]
        self._attention_norm, self._ffn_norm = norm("attn_norm"), norm("ffn_norm")
        self._qkv, self._qkv_bias = [matrix(name) for name in qkv], bias(*qkv)
        self._qk_norms = (norm("attn_q_norm"), norm("attn_k_norm")) if row.qk_norms else None
        self._output, self._output_bias = matrix("attn_output"), bias("attn_output")
        self._after_attention = norm("post_attention_norm") if row.post_norms else None
        self._after_ffn = norm("post_ffw_norm") if row.post_norms else None
        suffix = "_exps" if spec.traits.experts else ""
        self._gate, self._up, self._down = ffn = [matrix(f"ffn_{name}{suffix}") for name in ("gate", "up", "down")]
        self._experts = (
            Experts(matrix("ffn_gate_inp"), ffn[0], ffn[1], ffn[2], spec.traits.used_experts) if suffix else None
        )
        self.cache = backend.cache(sizes.pages, spec.kv_heads, spec.head_dim, sizes.key_type, sizes.value_type)

    def attend(self, x: Activations, qkv: Buffer, rope: Rope, batch: Batch) -> None:
        """The part that every row needs, since it stores K and V."""
        backend, spec, traits = self._backend, self._spec, self._spec.traits
        backend.project(qkv, x.residual, self._qkv, self._attention_norm, bias=self._qkv_bias)
        backend.rope_store(qkv, self.cache, rope, batch, self._qk_norms)
        scale = traits.attention_scale or spec.head_dim**-0.5
        backend.attend(x.attended, qkv, self.cache, scale, batch, spec.window(self.index), traits.attention_cap)

    def finish(self, x: Activations) -> None:
        self._add(x, x.attended, self._output, self._output_bias, self._after_attention)
        if self._experts:
            self._backend.add_experts(x.residual, self._experts, self._ffn_norm)
            return
        assert x.inner
        self._backend.project_gated(
            x.inner, x.residual, self._gate, self._up, self._ffn_norm, self._spec.row.activation
        )
        self._add(x, x.inner, self._down, None, self._after_ffn)

    def _add(self, x: Activations, inputs: Buffer, matrix: Matrix, bias: Bias | None, norm: Norm | None) -> None:
        self._backend.project(x.added or x.residual, inputs, [matrix], add=not norm, bias=bias)
        if x.added and norm:
            self._backend.add_normed(x.residual, x.added, norm)
