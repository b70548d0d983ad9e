"""A model's hyperparameters, read from its file's header alone and checked against its tensors."""

from collections import Counter
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal, NamedTuple, Self

from treadle.kernels.tensors import EXPERT_ALIGNMENT, MAX_HEAD_DIM
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.architectures import ARCHITECTURES, Architecture, ModelTraits, read_traits
from treadle.workers.models.keys import ArchitectureKeys
from treadle.workers.models.rope import MAX_CONTEXT_TOKENS, RopeOptions, RopeSettings
from treadle.workers.models.rope_resolution import read_rope_options, resolve_rope
from treadle.workers.models.tensors import ModelTensor, arrange_tensors, conversion_notice, is_loadable_matrix_type
from treadle.workers.protocol.errors import ModelError

# Which RoPE a layer applies to Q and K: the model's settings, the sliding-window layers' own base, or none.
RopeKind = Literal["default", "sliding_window", "no_rope"]
TensorShapes = dict[str, tuple[int, ...]]

# Optional tensors with a divisor for each RoPE frequency: Llama 3.1's, and LongRoPE's two.
ROPE_FREQS = "rope_freqs"
ROPE_FACTORS_LONG = "rope_factors_long"
ROPE_FACTORS_SHORT = "rope_factors_short"

VECTOR_FORMATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """All that the planner and the forward pass need to know of a model, without its weights."""

    architecture: str  # a key of `ARCHITECTURES`
    num_layers: int
    hidden_size: int
    intermediate_size: int  # of the feed-forward block, or of one expert
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    trained_tokens: int  # the context that the file declares
    norm_epsilon: float
    rope_dims: int  # how many of a head's values rotate
    rope: RopeSettings
    weight_bytes: int  # in the file
    parameters: int
    quantisation: str  # the format that holds the most weights
    traits: ModelTraits = field(default_factory=ModelTraits)
    biased_matrices: frozenset[str] = frozenset()  # the names of the matrices that have a bias
    conversion_notice: str = ""  # for the user, if some weights are converted at each start

    @classmethod
    def from_file(cls, file: ModelFile, rope: RopeOptions | None = None, request_tokens: int = 0) -> Self:
        """Read and check the header, so that loading cannot fail on it later. Raises ModelError.

        `rope` has the RoPE flags, and `request_tokens` is a context that the RoPE settings must cover.
        """
        architecture = file.text("general.architecture")
        if architecture not in ARCHITECTURES:
            raise ModelError(
                f"{file.path}: the architecture {architecture!r} is not supported (only {', '.join(ARCHITECTURES)})"
            )
        keys = ArchitectureKeys(file, architecture)
        tensors = arrange_tensors(file.tensors)
        hidden_size = keys.integer("embedding_length")
        heads = keys.integer("attention.head_count")
        head_dim = keys.integer("attention.key_length", default=hidden_size // heads, maximum=MAX_HEAD_DIM)
        trained_tokens, rope_dims = rope_shape(file)
        if "token_embd.weight" not in file.tensors:
            raise ModelError(f"{file.path}: the tensor token_embd.weight is missing")
        layer_count = keys.integer("block_count", maximum=len(file.tensors))
        traits = read_traits(keys, layer_count, hidden_size / heads)
        has_expert_size = traits.experts and keys.has("expert_feed_forward_length")
        parameters_by_type: Counter[str] = Counter()
        for tensor in file.tensors.values():
            parameters_by_type[tensor.type] += prod(tensor.shape)
        [(commonest_type, _)] = parameters_by_type.most_common(1)

        spec = cls(
            architecture=architecture,
            num_layers=layer_count,
            hidden_size=hidden_size,
            intermediate_size=keys.integer("expert_feed_forward_length" if has_expert_size else "feed_forward_length"),
            num_heads=heads,
            num_kv_heads=keys.integer("attention.head_count_kv", default=heads),
            head_dim=head_dim,
            vocab_size=file.tensors["token_embd.weight"].shape[0],
            trained_tokens=trained_tokens,
            norm_epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
            rope_dims=rope_dims,
            rope=resolve_rope(
                rope or RopeOptions(), read_rope_options(file, architecture), trained_tokens, rope_dims, request_tokens
            ),
            weight_bytes=sum(tensor.size_bytes for tensor in file.tensors.values()),
            parameters=parameters_by_type.total(),
            quantisation=commonest_type,
            traits=traits,
            biased_matrices=frozenset(name.removesuffix(".bias") for name in tensors if name.endswith(".bias")),
        )
        spec._check_sizes(file)
        spec._check_tensors(file, tensors)
        return replace(spec, conversion_notice=conversion_notice(tensors))

    @property
    def family(self) -> Architecture:
        """The model's entry in `ARCHITECTURES`."""
        return ARCHITECTURES[self.architecture]

    @property
    def context_tokens(self) -> int:
        """The most tokens that a request may use."""
        return self.rope.context_tokens

    @property
    def qkv_size(self) -> int:
        """How many values a token's Q, K and V have together."""
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    @property
    def active_layer_parameters(self) -> int:
        """The weights that a token is multiplied by in one layer. Of the experts, only those that it uses count."""
        attention = self.hidden_size * (self.qkv_size + self.num_heads * self.head_dim)
        feed_forward = 3 * self.hidden_size * self.intermediate_size * (self.traits.used_experts or 1)
        return attention + feed_forward

    @property
    def activation_widths(self) -> list[int]:
        """The widths of the buffers that this model needs, in the order of the fields of `Activations`."""
        widths = [self.hidden_size, self.num_heads * self.head_dim]
        if not self.traits.experts:
            widths.append(self.intermediate_size)
        if self.family.has_post_norms:  # No model has both post-norms and experts.
            widths.append(self.hidden_size)
        return widths

    def sliding_window(self, layer: int) -> int:
        """Return how many positions a layer attends to, or 0 for all."""
        if not self.traits.sliding_windows:
            return 0
        return min(self.traits.sliding_windows[layer], MAX_CONTEXT_TOKENS)

    def rope_kind(self, layer: int) -> RopeKind:
        period = self.family.no_rope_period
        if period and (layer + 1) % period == 0:
            return "no_rope"
        if self.sliding_window(layer) and self.traits.sliding_window_rope_base:
            return "sliding_window"
        return "default"

    def layer_shapes(self, has_fused_qkv: bool) -> TensorShapes:
        """Return the weights that each layer must have, by their GGUF names without the layer's prefix."""
        hidden_size = self.hidden_size
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        shapes: TensorShapes = {"attn_norm": (hidden_size,)}
        if has_fused_qkv:
            shapes["attn_qkv"] = (self.qkv_size, hidden_size)
        else:
            shapes["attn_q"] = (q_size, hidden_size)
            shapes["attn_k"] = (kv_size, hidden_size)
            shapes["attn_v"] = (kv_size, hidden_size)
        if self.family.has_qk_norms:
            shapes["attn_q_norm"] = (self.head_dim,)
            shapes["attn_k_norm"] = (self.head_dim,)
        shapes["attn_output"] = (hidden_size, q_size)

        shapes["ffn_norm"] = (hidden_size,)
        feed_forward: TensorShapes = {
            "ffn_gate": (self.intermediate_size, hidden_size),
            "ffn_up": (self.intermediate_size, hidden_size),
            "ffn_down": (hidden_size, self.intermediate_size),
        }
        if experts := self.traits.experts:
            shapes["ffn_gate_inp"] = (experts, hidden_size)
            shapes |= {f"{name}_exps": (experts, *shape) for name, shape in feed_forward.items()}
        else:
            shapes |= feed_forward
        if self.family.has_post_norms:
            shapes["post_attention_norm"] = (hidden_size,)
            shapes["post_ffw_norm"] = (hidden_size,)
        return shapes

    def _check_sizes(self, file: ModelFile) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelError(f"{file.path}: {self.num_heads} heads cannot share {self.num_kv_heads} KV heads evenly")
        if self.rope_dims % 2:
            raise ModelError(f"{file.path}: RoPE turns pairs, but is to cover {self.rope_dims} values")
        token_count = len(file.texts("tokenizer.ggml.tokens", ()))
        if token_count != self.vocab_size:
            raise ModelError(f"{file.path}: {token_count} tokens in the vocabulary, but {self.vocab_size} embeddings")
        if self.traits.experts and (self.hidden_size % EXPERT_ALIGNMENT or self.intermediate_size % EXPERT_ALIGNMENT):
            raise ModelError(
                f"{file.path}: experts of {self.intermediate_size} by {self.hidden_size} are not supported, "
                f"only multiples of {EXPERT_ALIGNMENT}"
            )

    def _check_tensors(self, file: ModelFile, tensors: dict[str, ModelTensor]) -> None:
        """Raise ModelError if a tensor is missing, unknown, or of the wrong shape or type."""
        known: TensorShapes = {}

        def require(name: str, shape: tuple[int, ...]) -> None:
            if name not in tensors:
                raise ModelError(f"{file.path}: the tensor {name} is missing")
            known[name] = shape

        require("token_embd.weight", (self.vocab_size, self.hidden_size))
        require("output_norm.weight", (self.hidden_size,))
        known["output.weight"] = known["token_embd.weight"]
        for name in (ROPE_FREQS, ROPE_FACTORS_LONG, ROPE_FACTORS_SHORT):
            known[f"{name}.weight"] = (self.rope_dims // 2,)
        for layer in range(self.num_layers):
            has_fused_qkv = f"blk.{layer}.attn_qkv.weight" in tensors
            for name, shape in self.layer_shapes(has_fused_qkv).items():
                require(f"blk.{layer}.{name}.weight", shape)
                if name.startswith("attn_") and len(shape) == 2:
                    known[f"blk.{layer}.{name}.bias"] = shape[:1]

        for name, tensor in tensors.items():
            # Ignoring an unknown tensor would silently give wrong answers.
            if name not in known:
                raise ModelError(f"{file.path}: the tensor {name!r} is not supported in a {self.architecture} model")
            if tensor.shape != known[name]:
                raise ModelError(f"{file.path}: the tensor {name} has shape {tensor.shape}, not {known[name]}")
            is_matrix = len(tensor.shape) > 1
            is_supported = is_loadable_matrix_type(tensor.type) if is_matrix else tensor.type in VECTOR_FORMATS
            if not is_supported:
                raise ModelError(f"{file.path}: the tensor {name} is {tensor.type}, a type that is not supported")


class RopeShape(NamedTuple):
    """What the RoPE formulas need to know of a model."""

    context_tokens: int  # that the file declares
    dims: int  # how many of a head's values rotate


def rope_shape(file: ModelFile) -> RopeShape:
    """Read a file's `RopeShape`. It need not be of an architecture that can be served."""
    keys = ArchitectureKeys(file, file.text("general.architecture"))
    usual_head_dim = keys.integer("embedding_length") // keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", default=usual_head_dim)
    return RopeShape(
        context_tokens=keys.integer("context_length", maximum=MAX_CONTEXT_TOKENS),
        dims=keys.integer("rope.dimension_count", default=head_dim, maximum=head_dim),
    )
