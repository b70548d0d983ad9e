"""What a model is, from its file's header alone."""

from collections import Counter
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal, Self

from treadle.kernels.backend import EXPERT_ALIGNMENT, MAX_HEAD_DIM
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.architectures import ARCHITECTURES, Architecture, Traits, read_traits
from treadle.workers.models.keys import Keys
from treadle.workers.models.rope import MAX_CONTEXT_TOKENS, RopeChoices, RopeSettings, declared_by, resolve
from treadle.workers.models.tensors import Tensor, arrange, conversion_notice, is_loadable
from treadle.workers.protocol.errors import ModelError

RopeKind = Literal["own", "window", "none"]  # by the model's settings, by the base for windows, or not at all
Shapes = dict[str, tuple[int, ...]]

ROPE_FACTORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")
VECTOR_FORMATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class ModelSpec:
    architecture: str
    layers: int
    hidden_size: int
    inner_width: int  # of the feed-forward block, or of one expert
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
    traits: Traits = field(default_factory=Traits)
    biased: frozenset[str] = frozenset()  # the matrices that have a bias
    conversion_notice: str = ""

    @property
    def row(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def context_tokens(self) -> int:
        """The most that a request may use."""
        return self.rope.context_tokens

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def activation_widths(self) -> list[int]:
        """The residual, attention's result, then without experts the feed-forward block's, then any post-norm's."""
        inner, added = [self.inner_width] * (not self.traits.experts), [self.hidden_size] * self.row.post_norms
        return [self.hidden_size, self.heads * self.head_dim, *inner, *added]

    def window(self, layer: int) -> int:
        """0 if the layer sees every position."""
        return min(self.traits.windows[layer], MAX_CONTEXT_TOKENS) if self.traits.windows else 0

    def rope_kind(self, layer: int) -> RopeKind:
        if self.row.unturned_period and (layer + 1) % self.row.unturned_period == 0:
            return "none"
        return "window" if self.window(layer) and self.traits.window_rope_base else "own"

    @classmethod
    def from_file(cls, file: ModelFile, rope: RopeChoices | None = None, request_tokens: int = 0) -> Self:
        """Read and check the header, so that loading cannot fail on it later."""
        architecture = file.text("general.architecture")
        if architecture not in ARCHITECTURES:
            raise ModelError(
                f"{file.path}: the architecture {architecture!r} is not supported (only {', '.join(ARCHITECTURES)})"
            )
        keys, tensors = Keys(file, architecture), arrange(file.tensors)
        width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
        head_dim = keys.count("attention.key_length", width // heads, MAX_HEAD_DIM)
        trained_tokens, rope_dims = rope_shape(file)
        weights: Counter[str] = Counter()
        for tensor in file.tensors.values():
            weights[tensor.type] += prod(tensor.shape)
        if "token_embd.weight" not in file.tensors:
            raise ModelError(f"{file.path}: the tensor token_embd.weight is missing")
        layers = keys.count("block_count", most=len(file.tensors))
        traits = read_traits(keys, layers, width / heads)
        has_expert_width = traits.experts and keys.has("expert_feed_forward_length")
        spec = cls(
            architecture=architecture,
            layers=layers,
            hidden_size=width,
            inner_width=keys.count("expert_feed_forward_length" if has_expert_width else "feed_forward_length"),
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
            traits=traits,
            biased=frozenset(name.removesuffix(".bias") for name in tensors if name.endswith(".bias")),
        )
        spec._check_sizes(file)
        spec._check_tensors(file, tensors)
        return replace(spec, conversion_notice=conversion_notice(tensors))

    def _check_sizes(self, file: ModelFile) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{file.path}: {self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.rope_dims % 2:
            raise ModelError(f"{file.path}: RoPE turns pairs, but is to cover {self.rope_dims} values")
        if len(tokens := file.texts("tokenizer.ggml.tokens", ())) != self.vocab_size:
            raise ModelError(f"{file.path}: {len(tokens)} tokens in the vocabulary, but {self.vocab_size} embeddings")
        if self.traits.experts and (self.hidden_size % EXPERT_ALIGNMENT or self.inner_width % EXPERT_ALIGNMENT):
            raise ModelError(
                f"{file.path}: experts of {self.inner_width} by {self.hidden_size} are not supported, "
                f"only multiples of {EXPERT_ALIGNMENT}"
            )

    def _check_tensors(self, file: ModelFile, tensors: dict[str, Tensor]) -> None:
        required: Shapes = {
            "token_embd.weight": (self.vocab_size, self.hidden_size),
            "output_norm.weight": (self.hidden_size,),
        }
        known: Shapes = {f"{name}.weight": (self.rope_dims // 2,) for name in ROPE_FACTORS}
        known["output.weight"] = required["token_embd.weight"]
        for layer in range(self.layers):
            for name, shape in self._layer_shapes(f"blk.{layer}.attn_qkv.weight" in tensors).items():
                required[f"blk.{layer}.{name}.weight"] = shape
                if name.startswith("attn_") and len(shape) == 2:
                    known[f"blk.{layer}.{name}.bias"] = shape[:1]
            if missing := [name for name in required if name not in tensors]:
                raise ModelError(f"{file.path}: the tensor {missing[0]} is missing")
            known |= required
            required.clear()
        for name, tensor in tensors.items():
            # To pass over a tensor would be to give wrong answers in silence.
            if name not in known:
                raise ModelError(f"{file.path}: the tensor {name!r} is not supported in a {self.architecture} model")
            if tensor.shape != known[name]:
                raise ModelError(f"{file.path}: the tensor {name} has shape {tensor.shape}, not {known[name]}")
            if not (is_loadable(tensor.type) if len(tensor.shape) > 1 else tensor.type in VECTOR_FORMATS):
                raise ModelError(f"{file.path}: the tensor {name} is {tensor.type}, a type that is not supported")

    def _layer_shapes(self, is_fused: bool) -> Shapes:
        width, inner, experts = self.hidden_size, self.inner_width, self.traits.experts
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv = {"qkv": self.qkv_width} if is_fused else {"q": q_width, "k": kv_width, "v": kv_width}
        ffn: Shapes = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
        if experts:
            ffn = {"ffn_gate_inp": (experts, width)} | {f"{name}_exps": (experts, *each) for name, each in ffn.items()}
        return {
            "attn_norm": (width,),
            **{f"attn_{name}": (rows, width) for name, rows in qkv.items()},
            **dict.fromkeys(["attn_q_norm", "attn_k_norm"] * self.row.qk_norms, (self.head_dim,)),
            "attn_output": (width, q_width),
            "ffn_norm": (width,),
            **ffn,
            **dict.fromkeys(["post_attention_norm", "post_ffw_norm"] * self.row.post_norms, (width,)),
        }


def rope_shape(file: ModelFile) -> tuple[int, int]:
    """The context that a file declares, and how many of a head's values rotate, in any architecture."""
    keys = Keys(file, file.text("general.architecture"))
    head_dim = keys.count("attention.key_length", keys.count("embedding_length") // keys.count("attention.head_count"))
    return keys.count("context_length", most=MAX_CONTEXT_TOKENS), keys.count("rope.dimension_count", head_dim, head_dim)
