"""One decoder layer: its weights, its KV cache, and its part of the forward pass."""

from dataclasses import dataclass
from typing import Self

from treadle.kernels.backend import Backend
from treadle.kernels.batch import ForwardBatch
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import Bias, DeviceBuffer, ExpertWeights, RmsNorm, RowCount, WeightMatrix
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.weights import WeightLoader


@dataclass(frozen=True, slots=True)
class Activations:
    """The buffers that the layers on one device work in, in the order of `ModelSpec.activation_widths`."""

    residual: DeviceBuffer  # [rows, hidden_size]
    attended: DeviceBuffer  # [rows, heads * head_dim]: attention's result
    intermediate: DeviceBuffer | None = None  # [rows, intermediate_size], unless the model has experts
    before_post_norm: DeviceBuffer | None = None  # [rows, hidden_size], if it has post-norms

    @classmethod
    def allocate(cls, spec: ModelSpec, backend: Backend, rows: RowCount) -> Self:
        return cls(*(backend.buffer(rows, width) for width in spec.activation_widths))


class DecoderLayer:
    """Attention and a feed-forward block. The forward pass calls `attend`, and then `finish`."""

    def __init__(
        self, spec: ModelSpec, weights: WeightLoader, backend: Backend, index: int, sizes: WorkerSizes
    ) -> None:
        self.index = index
        self._spec = spec
        self._backend = backend
        prefix = f"blk.{index}."
        family = spec.family

        def matrix(name: str) -> WeightMatrix:
            return weights.matrix(backend, prefix + name)

        def norm(name: str) -> RmsNorm:
            return weights.norm(backend, prefix + name)

        def bias(*names: str) -> Bias | None:
            full_names = [prefix + name for name in names]
            return None if spec.biased_matrices.isdisjoint(full_names) else weights.bias(backend, full_names)

        self._attention_norm = norm("attn_norm")
        self._ffn_norm = norm("ffn_norm")
        qkv_names = ["attn_qkv"] if weights.has(prefix + "attn_qkv") else ["attn_q", "attn_k", "attn_v"]
        self._qkv = [matrix(name) for name in qkv_names]
        self._qkv_bias = bias(*qkv_names)
        self._qk_norms = (norm("attn_q_norm"), norm("attn_k_norm")) if family.has_qk_norms else None
        self._output = matrix("attn_output")
        self._output_bias = bias("attn_output")
        self._post_attention_norm = norm("post_attention_norm") if family.has_post_norms else None
        self._post_ffn_norm = norm("post_ffw_norm") if family.has_post_norms else None

        suffix = "_exps" if spec.traits.experts else ""
        self._gate = matrix(f"ffn_gate{suffix}")
        self._up = matrix(f"ffn_up{suffix}")
        self._down = matrix(f"ffn_down{suffix}")
        self._experts: ExpertWeights | None = None
        if spec.traits.experts:
            router = matrix("ffn_gate_inp")
            self._experts = ExpertWeights(router, self._gate, self._up, self._down, spec.traits.used_experts)
        self.kv_cache = backend.cache(sizes.pages, spec.num_kv_heads, spec.head_dim, sizes.key_type, sizes.value_type)

    def attend(self, activations: Activations, qkv: DeviceBuffer, rope: Rope, batch: ForwardBatch) -> None:
        """Store K and V, and attend. It runs for every row, with logits or not. `qkv` is scratch, [rows, qkv_size]."""
        backend = self._backend
        spec = self._spec
        backend.project(qkv, activations.residual, self._qkv, self._attention_norm, bias=self._qkv_bias)
        backend.rope_store(qkv, self.kv_cache, rope, batch, self._qk_norms)
        scale = spec.traits.attention_scale or spec.head_dim**-0.5
        window = spec.sliding_window(self.index)
        backend.attend(activations.attended, qkv, self.kv_cache, scale, batch, window, spec.traits.attention_softcap)

    def finish(self, activations: Activations) -> None:
        """Add attention's output to the residual, and then the feed-forward block's. Each row is independent here."""
        self._add_projection(
            activations, activations.attended, self._output, self._output_bias, self._post_attention_norm
        )
        if self._experts:
            self._backend.add_experts(activations.residual, self._experts, self._ffn_norm)
            return
        intermediate = activations.intermediate
        assert intermediate
        self._backend.project_gated(
            intermediate, activations.residual, self._gate, self._up, self._ffn_norm, self._spec.family.activation
        )
        self._add_projection(activations, intermediate, self._down, None, self._post_ffn_norm)

    def _add_projection(
        self,
        activations: Activations,
        inputs: DeviceBuffer,
        matrix: WeightMatrix,
        bias: Bias | None,
        post_norm: RmsNorm | None,
    ) -> None:
        """residual += post_norm(matrix · inputs + bias), where the norm and the bias may be absent."""
        if post_norm is None:
            self._backend.project(activations.residual, inputs, [matrix], add=True, bias=bias)
            return
        assert activations.before_post_norm
        self._backend.project(activations.before_post_norm, inputs, [matrix], bias=bias)
        self._backend.add_normed(activations.residual, activations.before_post_norm, post_norm)
