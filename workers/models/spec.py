"""A model's layers and sizes, read from its file's header alone and checked against its tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple, Self, cast

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.architectures import ARCHITECTURES
from treadle.workers.models.blocks.block import Block, buffers_of, declarations_of, on_output_rows
from treadle.workers.models.blocks.declarations import Buffer, Declaration, KvCache, Matrix, State
from treadle.workers.models.blocks.encoder import AddEmbeddings
from treadle.workers.models.blocks.ends import Embedding, GatherOutputs, LmHead
from treadle.workers.models.blocks.feed_forward import Experts
from treadle.workers.models.blocks.mtp import store_hidden_states
from treadle.workers.models.families import bert, standard
from treadle.workers.models.families.architecture import Architecture
from treadle.workers.models.families.reader import ModelReader
from treadle.workers.models.keys import ArchitectureKeys
from treadle.workers.models.rope import MAX_CONTEXT_TOKENS, RopeOptions, RopeSettings
from treadle.workers.models.rope_resolution import read_rope_options, resolve_rope
from treadle.workers.models.tensors import ModelTensor, arrange_tensors, conversion_notice
from treadle.workers.models.vision.inputs import ImageRules
from treadle.workers.models.vision.spec import VisionSpec
from treadle.workers.protocol.errors import ModelError

# Optional tensors with a divisor for each RoPE frequency: Llama 3.1's, and LongRoPE's two.
ROPE_FREQS = "rope_freqs"
ROPE_FACTORS_LONG = "rope_factors_long"
ROPE_FACTORS_SHORT = "rope_factors_short"


class CacheKind(NamedTuple):
    """The layers that keep one kind of state. They share page tables, or the numbers of their state slots.

    Latent attention counts as "full".
    """

    kind: Literal["full", "window", "recurrent"]
    window_tokens: int = 0


@dataclass(frozen=True)
class LayerSpec:
    """One layer's blocks, in order: its mixer's, and then its feed-forward half's.

    The model's first layer also has the embedding, and its last has the output matrix.
    """

    blocks: tuple[Block, ...]

    @cached_property
    def declarations(self) -> tuple[Declaration[Any], ...]:
        return tuple(declared for declarations in self.block_declarations for declared in declarations)

    @cached_property
    def block_declarations(self) -> tuple[tuple[Declaration[Any], ...], ...]:
        return tuple(tuple(declarations_of(block)) for block in self.blocks)

    @cached_property
    def cache(self) -> KvCache | None:
        """The pages that it attends over, which may be an earlier layer's."""
        caches = (declared for declared in self.declarations if isinstance(declared, KvCache))
        return next((cache for cache in caches if not cache.holds_hidden_states), None)

    @property
    def window_tokens(self) -> int:
        """How many positions it attends to, or 0 if it has no such limit."""
        return self.cache.window_tokens if self.cache else 0

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(declared, State) for declared in self.declarations)

    @property
    def experts(self) -> Experts | None:
        return next((block for block in self.blocks if isinstance(block, Experts)), None)

    @property
    def active_parameters(self) -> int:
        """The weights that a token is multiplied by, apart from the output matrix. Only the experts it uses count."""
        total = 0
        for block in self.blocks:
            matrices = [declared for declared in declarations_of(block) if isinstance(declared, Matrix)]
            parameters = sum(matrix.tensor.size for matrix in matrices if matrix.use != "lookup")
            if isinstance(block, Experts):
                total += parameters // block.count * block.experts_per_token
            elif not isinstance(block, LmHead):
                total += parameters
        return total


@dataclass(frozen=True)
class ModelSpec:
    """All that the planner and the forward pass need to know of a model, without its weights."""

    architecture: str  # a key of `ARCHITECTURES`
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    trained_tokens: int  # the context that the file declares
    rope_dims: int  # how many of a head's values rotate
    rope: RopeSettings
    rope_factor_tensors: dict[str, ModelTensor]  # those of `ROPE_FREQS` and its like that the file has
    weight_bytes: int  # in the file
    parameters: int
    quantisation: str  # the format that holds the most weights
    conversion_notice: str = ""  # for the user, if some weights are converted at each start, or were lost on the way
    # If a decoder can rerank: the weights [2, hidden_size] of its logits for "yes" and "no", in one or two tensors.
    yes_no_rows: tuple[ModelTensor, ...] = ()
    draft: "ModelSpec | None" = None  # its draft model or MTP head, which goes on the device of its `head`
    draft_notice: str = ""  # for the user, if it has an MTP head that cannot be used
    is_mtp_head: bool = False
    # If it sees images. vision/attach.py sets both. The tower goes on the device of its `head`.
    vision: VisionSpec | None = None
    image_rules: ImageRules | None = None

    @classmethod
    def from_file(
        cls,
        file: ModelFile,
        rope: RopeOptions | None = None,
        request_tokens: int = 0,
        stores_hidden_states: bool = False,
    ) -> Self:
        """Read and check the header, so that loading cannot fail on it later. Raises ModelError.

        `rope` has the RoPE flags, and `request_tokens` is a context that the RoPE settings must cover.
        `stores_hidden_states` is for a model with an MTP head. drafts/served_spec.py reads both.
        """
        reader = open_reader(file, rope or RopeOptions(), request_tokens)
        trained_tokens, rope_dims = rope_shape(file)
        vocab_size = _vocab_size(reader)
        layers = _read_layers(reader, vocab_size, stores_hidden_states)
        factor_names = filter(reader.has, (ROPE_FREQS, ROPE_FACTORS_LONG, ROPE_FACTORS_SHORT))
        rope_factor_tensors = {name: reader.floats(f"{name}.weight", rope_dims // 2) for name in factor_names}
        yes_no_rows = _yes_no_rows(reader, layers) if reader.family.ranks_by_yes_and_no else ()
        reader.check_all_known()

        parameters_by_type: Counter[str] = Counter()
        for tensor in reader.tensors.values():
            parameters_by_type[tensor.type] += prod(tensor.shape)
        [(commonest_type, _)] = parameters_by_type.most_common(1)
        return cls(
            architecture=reader.keys.architecture,
            layers=layers,
            hidden_size=reader.hidden_size,
            vocab_size=vocab_size,
            trained_tokens=trained_tokens,
            rope_dims=rope_dims,
            rope=reader.rope,
            rope_factor_tensors=rope_factor_tensors,
            weight_bytes=sum(tensor.file_bytes for tensor in reader.tensors.values()),
            parameters=parameters_by_type.total(),
            quantisation=commonest_type,
            conversion_notice=conversion_notice(reader.tensors) or bert.lost_pooler_notice(reader),
            yes_no_rows=yes_no_rows,
        )

    @property
    def family(self) -> Architecture:
        """The model's entry in `ARCHITECTURES`."""
        return ARCHITECTURES[self.architecture]

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def is_encoder(self) -> bool:
        """Whether it takes each input whole, with no KV cache, and gives embeddings or scores and no tokens."""
        return self.family.is_encoder

    @property
    def can_rank(self) -> bool:
        """Whether it can score a pair of texts: a cross-encoder with its head, or a decoder by `yes_no_rows`."""
        return bool(self.yes_no_rows) or bert.SCORE in self.layers[-1].declarations

    @property
    def token_type_count(self) -> int:
        """How many types of token an encoder has embeddings for."""
        tables = (block.token_types for block in self.layers[0].blocks if isinstance(block, AddEmbeddings))
        return next((table.tensor.shape[0] for table in tables if table), 0)

    @property
    def head(self) -> LmHead:
        """A decoder's last block."""
        return cast(LmHead, self.layers[-1].blocks[-1])

    @property
    def context_tokens(self) -> int:
        """The most tokens that a request may use."""
        return self.rope.context_tokens

    @property
    def whole_span_tokens(self) -> int:
        """The most tokens of an image that must share a step, whatever its budget. It is 0 if images are causal."""
        return (
            self.vision.max_span_tokens if self.vision and self.image_rules and self.image_rules.is_bidirectional else 0
        )

    @cached_property
    def active_parameters(self) -> int:
        """How many weights each token is multiplied by in the layers."""
        return sum(layer.active_parameters for layer in self.layers)

    @property
    def draft_description(self) -> str:
        """What its draft is, for the user."""
        return "the MTP head" if self.draft and self.draft.is_mtp_head else "the draft model"

    @cached_property
    def bytes_read_for_a_token(self) -> float:
        """About how many bytes of weights a decode step of one row reads."""
        return self.active_parameters * self.weight_bytes / self.parameters + self.head.output.tensor.memory_bytes

    @cached_property
    def expert_layers(self) -> tuple[int, ...]:
        """The layers that have a mixture of experts."""
        return tuple(index for index, layer in enumerate(self.layers) if layer.experts)

    @property
    def has_experts(self) -> bool:
        return bool(self.expert_layers)

    @cached_property
    def caches(self) -> tuple[KvCache, ...]:
        """Each KV cache once, however many layers read it."""
        return tuple(dict.fromkeys(layer.cache for layer in self.layers if layer.cache))

    @cached_property
    def paged_groups(self) -> tuple[CacheKind, ...]:
        """The cache groups that have pages, in the order of `ForwardBatch.page_tables`.

        Full attention is first. It is there even if no layer has it, since a worker's context is counted in its pages.
        """
        return tuple(sorted({CacheKind("full"), *map(_group_with, self.caches)}))

    @cached_property
    def cache_groups(self) -> tuple[CacheKind, ...]:
        """The paged groups, and then the recurrent one if any layer is recurrent."""
        return (*self.paged_groups, CacheKind("recurrent")) if self.is_recurrent else self.paged_groups

    @cached_property
    def is_recurrent(self) -> bool:
        return any(layer.is_recurrent for layer in self.layers)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether some layer keeps less than the whole sequence: a window, or a recurrent state."""
        return len(self.cache_groups) > 1

    def group_of(self, cache: KvCache) -> int:
        """Return the index of a cache's group."""
        return self.paged_groups.index(_group_with(cache))

    @cached_property
    def attends_with_outputs(self) -> bool:
        """Whether the last layer reads an earlier layer's cache. It then attends only for the rows that need logits."""
        cache = self.layers[-1].cache
        return cache is not None and cache.layer < self.num_layers - 1

    @cached_property
    def split_points(self) -> tuple[int, ...]:
        """The layers at which a device's layers may begin, and `num_layers`. A layer stays with the cache it reads."""
        points = [self.num_layers]
        first_read = self.num_layers  # the first layer whose cache this layer or a later one reads
        for index, layer in reversed(list(enumerate(self.layers))):
            first_read = min(first_read, layer.cache.layer if layer.cache else index)
            if first_read == index:
                points.append(index)
        return tuple(reversed(points))

    def rope_factors(self, has_long_rope: bool) -> ModelTensor | None:
        """Return the tensor that divides the RoPE frequencies, [rope_dims / 2], if the file has one."""
        tensors = self.rope_factor_tensors
        return tensors.get(ROPE_FREQS) or tensors.get(ROPE_FACTORS_LONG if has_long_rope else ROPE_FACTORS_SHORT)


def _group_with(cache: KvCache) -> CacheKind:
    return CacheKind("window", cache.window_tokens) if cache.window_tokens else CacheKind("full")


def open_reader(file: ModelFile, rope_flags: RopeOptions, request_tokens: int) -> ModelReader:
    """Return a reader of a file's keys, and of its tensors except for those of MTP heads."""
    architecture = file.text("general.architecture")
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path}: the architecture {architecture!r} is not supported (only {', '.join(ARCHITECTURES)})"
        )
    keys = ArchitectureKeys(file, architecture)
    family = ARCHITECTURES[architecture]
    is_causal = not family.is_encoder
    if keys.flag("attention.causal", is_causal) != is_causal:
        kind = "not causal" if is_causal else "causal"
        raise ModelError(f"{file.path}: attention that is {kind} is not supported in a {architecture} model")
    hidden_size = keys.integer("embedding_length")
    trained_tokens, rope_dims = rope_shape(file)
    if "token_embd.weight" not in file.tensors:
        raise ModelError(f"{file.path}: the tensor token_embd.weight is missing")
    blocks = keys.integer("block_count", maximum=len(file.tensors))
    layers = blocks - keys.integer("nextn_predict_layers", default=0, minimum=0, maximum=blocks - 1)
    drafting_prefixes = tuple(f"blk.{block}." for block in range(layers, blocks))
    tensors = arrange_tensors(file.tensors)
    rope = resolve_rope(rope_flags, read_rope_options(file, architecture), trained_tokens, rope_dims, request_tokens)
    if not family.has_rope:  # Learned positions cannot be stretched.
        rope = resolve_rope(RopeOptions(), RopeOptions(), trained_tokens, rope_dims)
    if family.is_encoder and (usual_tokens := file.integer(own_keys.MAX_INPUT_TOKENS, 0)) > 0:
        rope = replace(rope, context_tokens=min(rope.context_tokens, max(usual_tokens, request_tokens)))
    return ModelReader(
        keys=keys,
        family=family,
        tensors={name: tensor for name, tensor in tensors.items() if not name.startswith(drafting_prefixes)},
        num_layers=layers,
        hidden_size=hidden_size,
        norm_epsilon=keys.positive(f"attention.layer_norm_{'' if family.is_encoder else 'rms_'}epsilon"),
        rope_dims=rope_dims,
        rope=rope,
    )


def _vocab_size(reader: ModelReader) -> int:
    vocab_size = reader.shape_of("token_embd")[0]
    token_count = len(reader.keys.file.texts("tokenizer.ggml.tokens", ()))
    if token_count != vocab_size:
        reader.refuse(f"{token_count} tokens in the vocabulary, but {vocab_size} embeddings")
    return vocab_size


def _read_layers(reader: ModelReader, vocab_size: int, stores_hidden_states: bool) -> tuple[LayerSpec, ...]:
    family = reader.family
    if family.is_encoder:
        return tuple(LayerSpec(tuple(blocks)) for blocks in bert.read_layers(reader, vocab_size))
    hidden_size = reader.hidden_size
    table = reader.matrix("token_embd", vocab_size, hidden_size, use="lookup")
    embedding_scale = hidden_size**0.5 if family.scales_embedding else reader.scale("embedding_scale")
    embedding = Embedding(table, reader.residual, embedding_scale)
    head = LmHead(
        residual=reader.residual,
        norm=reader.norm(family.output_norm_name),
        output=reader.matrix("output" if reader.has("output") else "token_embd", vocab_size, hidden_size),
        logits=Buffer("logits", vocab_size),
        bias=reader.bias(output=vocab_size),
        scale=1 / reader.scale("logit_scale"),
        softcap=reader.keys.non_negative("final_logit_softcapping", family.logit_softcap),
    )
    read_layer = family.read_layer or standard.read_layer
    layers = [read_layer(reader.for_layer(layer)) for layer in range(reader.num_layers)]
    layers[0].insert(0, embedding)
    if stores_hidden_states:
        layers[-1].append(store_hidden_states(head.residual, head.norm))
    layers[-1].append(head)
    return narrow_to_outputs(layers)


def _yes_no_rows(reader: ModelReader, layers: tuple[LayerSpec, ...]) -> tuple[ModelTensor, ...]:
    """Return a reranker's own head, or else the same two rows of the output matrix, if there are such tokens."""
    if reader.has("cls.output"):
        return (reader.matrix("cls.output", 2, reader.hidden_size).tensor,)
    tokens = reader.keys.file.texts("tokenizer.ggml.tokens")
    if "yes" not in tokens or "no" not in tokens:
        return ()
    output = cast(LmHead, layers[-1].blocks[-1]).output
    return tuple(output.tensor.take_rows(tokens.index(word), 1, output.rows) for word in ("yes", "no"))


def narrow_to_outputs(layers: list[list[Block]]) -> tuple[LayerSpec, ...]:
    """Once every K, V and state is stored, only the rows that need logits go on. Return the layers with that change."""
    first_users: dict[Declaration[Any], tuple[int, int]] = {}  # of each cache and state: its layer and its block
    for layer, blocks in enumerate(layers):
        for index, block in enumerate(blocks):
            for declared in declarations_of(block):
                if isinstance(declared, KvCache | State):
                    first_users.setdefault(declared, (layer, index))
    last_layer, last_index = max(first_users.values())
    whole = layers[last_layer][: last_index + 1]
    rest = [layers[last_layer][last_index + 1 :], *layers[last_layer + 1 :]]
    carried = inputs_of([block for blocks in rest for block in blocks])
    narrowed = [[on_output_rows(block) for block in blocks] for blocks in rest]
    gather = GatherOutputs(carried, on_output_rows(carried))
    changed = [*layers[:last_layer], [*whole, gather, *narrowed[0]], *narrowed[1:]]
    return tuple(LayerSpec(tuple(blocks)) for blocks in changed)


def inputs_of(blocks: Sequence[Block]) -> tuple[Buffer, ...]:
    """Return the buffers whose values some blocks take from before the first of them."""
    inputs: list[Buffer] = []
    met: set[Buffer] = set()
    for block in blocks:
        inputs += [buffer for buffer in dict.fromkeys(block.inputs) if buffer not in met]
        met.update(buffers_of(block))
    return tuple(inputs)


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
