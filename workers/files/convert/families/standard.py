"""The tensors of the usual layer: attention, and then a feed-forward block or a mixture of experts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.convert.config import HfConfig
from treadle.workers.files.convert.model_types import HfModelType

WeightTransform = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True, slots=True)
class TensorMapping:
    """One tensor of the GGUF file, and the checkpoint's weight that it comes from."""

    name: str
    source: str  # with {} for an expert's number, if the tensor stacks experts
    shape: tuple[int, ...]  # [size], [rows, columns] or a stack of those
    interleaved_head_dim: int = 0  # If not 0, each head of this many rows has its two halves interleaved.
    addend: float = 0  # added to each value
    # Rearranges a whole weight, or one expert's, whose shape in the checkpoint is then `stored_shape`.
    transform: WeightTransform | None = None
    stored_shape: tuple[int, ...] = ()
    fixed_type: str = ""  # the type that it has in the GGUF file, whatever is asked for

    @property
    def sources(self) -> list[str]:
        """The names of the weights whose rows fill the tensor, in order."""
        return [self.source.format(expert) for expert in range(self.shape[0] if "{}" in self.source else 1)]

    @property
    def source_shape(self) -> tuple[int, ...]:
        """The shape of each of those weights."""
        return self.stored_shape or (self.shape[1:] if "{}" in self.source else self.shape)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A checkpoint's settings, and the GGUF keys that they gave, without the architecture's prefix."""

    config: HfConfig
    model_type: HfModelType
    keys: Mapping[str, Any]

    @property
    def hidden_size(self) -> int:
        return int(self.keys["embedding_length"])

    def norm(self, name: str, source: str, size: int = 0) -> TensorMapping:
        """A norm's weight. Some checkpoints store the weight minus 1, and GGUF files store the weight itself."""
        return weight(name, source, size or self.hidden_size, addend=self.model_type.norm_addend)


def weight(name: str, source: str, *shape: int, **options: Any) -> TensorMapping:
    """A tensor whose two names both end in ".weight"."""
    return TensorMapping(f"{name}.weight", f"{source}.weight", shape, **options)


def interleave_heads(rows: NDArray[np.float32], head_dim: int) -> NDArray[np.float32]:
    """Reorder [heads * head_dim, ...] so that rows i and i + head_dim / 2 of each head become neighbours."""
    order = np.arange(len(rows)).reshape(-1, 2, head_dim // 2).transpose(0, 2, 1).ravel()
    return rows[order]


def layer_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    """A layer's tensors, named without the layer's prefix."""
    yield from attention_tensors(checkpoint)
    yield from feed_forward_tensors(checkpoint, layer)


def attention_tensors(checkpoint: Checkpoint, query_copies: int = 1) -> Iterator[TensorMapping]:
    """`query_copies` is 2 where Q's matrix holds a gate too."""
    model_type, keys, hidden_size = checkpoint.model_type, checkpoint.keys, checkpoint.hidden_size
    head_dim = keys["attention.key_length"]
    kv_heads = keys["attention.head_count_kv"]
    q_size = head_dim * keys["attention.head_count"]
    kv_size = head_dim * (max(kv_heads) if isinstance(kv_heads, list) else kv_heads)
    biased = model_type.biases + (model_type.optional_biases if checkpoint.config.get("attention_bias") else ())

    yield checkpoint.norm("attn_norm", "input_layernorm")
    if model_type.has_fused_projections:
        yield weight("attn_qkv", "self_attn.qkv_proj", q_size + 2 * kv_size, hidden_size)
    else:
        interleaved = {"interleaved_head_dim": head_dim if model_type.has_interleaved_rope else 0}
        q = weight("attn_q", "self_attn.q_proj", query_copies * q_size, hidden_size, **interleaved)
        k = weight("attn_k", "self_attn.k_proj", kv_size, hidden_size, **interleaved)
        yield from _with_biases([q, k, weight("attn_v", "self_attn.v_proj", kv_size, hidden_size)], biased)
    if model_type.has_qk_norm or (checkpoint.config.get("use_qk_norm") and "use_qk_norm" in model_type.defaults):
        yield checkpoint.norm("attn_q_norm", "self_attn.q_norm", head_dim)
        yield checkpoint.norm("attn_k_norm", "self_attn.k_norm", head_dim)
    yield from _with_biases([weight("attn_output", "self_attn.o_proj", hidden_size, q_size)], biased)
    if model_type.is_gemma:
        yield checkpoint.norm("post_attention_norm", "post_attention_layernorm")


def feed_forward_tensors(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    model_type, keys, hidden_size = checkpoint.model_type, checkpoint.keys, checkpoint.hidden_size
    if model_type.is_gemma:
        yield checkpoint.norm("post_ffw_norm", "post_feedforward_layernorm")
        yield checkpoint.norm("ffn_norm", "pre_feedforward_layernorm")
    else:
        yield checkpoint.norm(model_type.ffn_norm_name, "post_attention_layernorm")

    if has_experts(checkpoint, layer):
        yield router_tensor(checkpoint, "mlp.gate")
        yield from expert_tensors(checkpoint, "mlp.experts")
        return
    width = keys["feed_forward_length"]
    if model_type.has_fused_projections:
        yield weight("ffn_up", "mlp.gate_up_proj", 2 * width, hidden_size)
        yield weight("ffn_down", "mlp.down_proj", hidden_size, width)
    else:
        biased = ("ffn_gate", "ffn_up", "ffn_down") if checkpoint.config.get("mlp_bias") else ()
        yield from _with_biases(gated_block_tensors("", "mlp", width, hidden_size), biased)


def has_experts(checkpoint: Checkpoint, layer: int) -> bool:
    return "expert_count" in checkpoint.keys and layer >= checkpoint.keys.get("leading_dense_block_count", 0)


def router_tensor(checkpoint: Checkpoint, source: str) -> TensorMapping:
    """It is never quantised, since rounding in it would choose other experts."""
    return weight("ffn_gate_inp", source, checkpoint.keys["expert_count"], checkpoint.hidden_size, fixed_type="F32")


def expert_tensors(checkpoint: Checkpoint, source: str) -> Iterator[TensorMapping]:
    keys = checkpoint.keys
    width = keys.get("expert_feed_forward_length", keys["feed_forward_length"])
    for tensor in gated_block_tensors("_exps", f"{source}.{{}}", width, checkpoint.hidden_size):
        yield replace(tensor, shape=(keys["expert_count"], *tensor.shape))


def gated_block_tensors(suffix: str, source: str, width: int, hidden_size: int) -> Iterator[TensorMapping]:
    yield weight(f"ffn_gate{suffix}", f"{source}.gate_proj", width, hidden_size)
    yield weight(f"ffn_up{suffix}", f"{source}.up_proj", width, hidden_size)
    yield weight(f"ffn_down{suffix}", f"{source}.down_proj", hidden_size, width)


def convolution_tensor(name: str, source: str, channels: int, taps: int, order: Any = slice(None)) -> TensorMapping:
    """A convolution by channel. `order` picks the channels."""
    return weight(
        name,
        source,
        channels,
        taps,
        transform=lambda values: values[order, 0],
        stored_shape=(channels, 1, taps),
        fixed_type="F32",
    )


def _with_biases(matrices: Iterable[TensorMapping], biased_names: tuple[str, ...]) -> Iterator[TensorMapping]:
    for matrix in matrices:
        yield matrix
        name, source = matrix.name.removesuffix(".weight"), matrix.source.removesuffix(".weight")
        if name in biased_names:
            yield replace(matrix, name=f"{name}.bias", source=f"{source}.bias", shape=matrix.shape[:1])
