"""What a model is, from its file's header alone."""

from collections import Counter
from dataclasses import dataclass
from math import isfinite, prod
from typing import Self

from treadle.kernels.backend import FORMATS, MAX_HEAD_DIM
from treadle.workers.errors import ModelError
from treadle.workers.model.gguf_file import ModelFile
from treadle.workers.model.rope import MAX_CONTEXT_TOKENS, RopeChoices, RopeSettings, declared_by, resolve

ARCHITECTURES = ("llama",)
ROPE_FACTORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")
VECTOR_FORMATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class ModelSpec:
    architecture: str
    layers: int
    width: int
    inner_width: int  # of the feed-forward block
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    trained_tokens: int  # the context that the file declares
    norm_epsilon: float
    rope_dims: int  # how many of a head's values rotate
    rope: RopeSettings
    weight_bytes: int
    parameters: int
    quantisation: str  # the format that holds the most weights

    @property
    def context_tokens(self) -> int:
        """The most that a request may use."""
        return self.rope.context_tokens

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @classmethod
    def from_file(cls, file: ModelFile, rope: RopeChoices | None = None, request_tokens: int = 0) -> Self:
        """Read and check the header, so that loading cannot fail on it later."""
        architecture = file.text("general.architecture")
        if architecture not in ARCHITECTURES:
            raise ModelError(
                f"{file.path}: the architecture {architecture!r} is not supported (only {', '.join(ARCHITECTURES)})"
            )
        keys = _Keys(file, architecture)
        if file.integer(f"{architecture}.expert_count", 0) > 1:
            raise ModelError(f"{file.path}: mixtures of experts are not supported ({architecture}.expert_count)")
        width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
        head_dim = keys.count("attention.key_length", width // heads, MAX_HEAD_DIM)
        trained_tokens, rope_dims = rope_shape(file)
        weights: Counter[str] = Counter()
        for tensor in file.tensors.values():
            weights[tensor.type] += prod(tensor.shape)
        if "token_embd.weight" not in file.tensors:
            raise ModelError(f"{file.path}: the tensor token_embd.weight is missing")
        spec = cls(
            architecture=architecture,
            layers=keys.count("block_count", most=len(file.tensors)),
            width=width,
            inner_width=keys.count("feed_forward_length"),
            heads=heads,
            kv_heads=keys.count("attention.head_count_kv", heads),
            head_dim=head_dim,
            vocab_size=file.tensors["token_embd.weight"].shape[0],
            trained_tokens=trained_tokens,
            norm_epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
            rope_dims=rope_dims,
            rope=resolve(
                rope or RopeChoices(), declared_by(file, architecture), trained_tokens, rope_dims, request_tokens
            ),
            weight_bytes=sum(tensor.size_bytes for tensor in file.tensors.values()),
            parameters=weights.total(),
            quantisation=weights.most_common(1)[0][0],
        )
        spec._check(file)
        return spec

    def _check(self, file: ModelFile) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{file.path}: {self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.rope_dims % 2:
            raise ModelError(f"{file.path}: RoPE turns pairs, but is to cover {self.rope_dims} values")
        if len(tokens := file.metadata.get("tokenizer.ggml.tokens", ())) != self.vocab_size:
            raise ModelError(f"{file.path}: {len(tokens)} tokens in the vocabulary, but {self.vocab_size} embeddings")
        optional = {
            "output.weight": (self.vocab_size, self.width),
            **{f"{name}.weight": (self.rope_dims // 2,) for name in ROPE_FACTORS},
        }
        shapes = self._required_shapes()
        if missing := [name for name in shapes if name not in file.tensors]:
            raise ModelError(f"{file.path}: the tensor {missing[0]} is missing")
        shapes |= optional
        for name, tensor in file.tensors.items():
            # To pass over a tensor, such as a bias, would be to give wrong answers in silence.
            if name not in shapes:
                raise ModelError(f"{file.path}: the tensor {name!r} is not supported in a {self.architecture} model")
            if tensor.shape != shapes[name]:
                raise ModelError(f"{file.path}: the tensor {name} has shape {tensor.shape}, not {shapes[name]}")
            formats = FORMATS if len(tensor.shape) > 1 else VECTOR_FORMATS
            if tensor.type not in formats:
                raise ModelError(
                    f"{file.path}: the tensor {name} is {tensor.type}, not a supported type ({', '.join(formats)})"
                )

    def _required_shapes(self) -> dict[str, tuple[int, ...]]:
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "attn_norm": (self.width,),
            "attn_q": (q_width, self.width),
            "attn_k": (kv_width, self.width),
            "attn_v": (kv_width, self.width),
            "attn_output": (self.width, q_width),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.inner_width, self.width),
            "ffn_up": (self.inner_width, self.width),
            "ffn_down": (self.width, self.inner_width),
        }
        return {"token_embd.weight": (self.vocab_size, self.width), "output_norm.weight": (self.width,)} | {
            f"blk.{index}.{name}.weight": shape for index in range(self.layers) for name, shape in layer.items()
        }


@dataclass(frozen=True, slots=True)
class _Keys:
    """The metadata under an architecture's prefix."""

    file: ModelFile
    prefix: str

    def count(self, name: str, default: int | None = None, most: int = 1 << 20) -> int:
        key = f"{self.prefix}.{name}"
        value = self.file.integer(key) if default is None else self.file.integer(key, default)
        if not 1 <= value <= most:
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be from 1 to {most}")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        key = f"{self.prefix}.{name}"
        value = self.file.number(key) if default is None else self.file.number(key, default)
        if not (isfinite(value) and value > 0):
            raise ModelError(f"{self.file.path}: {key} is {value}, but must be above 0")
        return value


def rope_shape(file: ModelFile) -> tuple[int, int]:
    """The context that a file declares, and how many of a head's values rotate, in any architecture."""
    keys = _Keys(file, file.text("general.architecture"))
    head_dim = keys.count("attention.key_length", keys.count("embedding_length") // keys.count("attention.head_count"))
    return keys.count("context_length", most=MAX_CONTEXT_TOKENS), keys.count("rope.dimension_count", head_dim, head_dim)
