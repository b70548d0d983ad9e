"""The GGUF file that a checkpoint's config.json implies, and which of the checkpoint's weights fill it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from treadle.workers.files.convert.checkpoint import CONFIG, INDEX, WEIGHTS, Weight, read_settings, read_weights
from treadle.workers.files.convert.config import Config, model_keys, text_config
from treadle.workers.files.convert.model_types import MODEL_TYPES, ModelType
from treadle.workers.files.convert.rope import rope_settings
from treadle.workers.protocol.errors import ModelError

# Published checkpoints and transformers 5 name some weights differently. Each of these leads to the name in `_block`.
_RENAMES = (
    (r"^(model\.)?language_model\.(?=lm_head)", ""),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),  # a model that was saved without its head
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)
_VISION = r"(model\.)?(visual|vision_tower|multi_modal_projector)\."
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Mapped:
    """One tensor of the GGUF file, and where it comes from."""

    name: str
    source: str  # with {} for an expert's number, if the tensor stacks them
    shape: tuple[int, ...]
    rotary_head_size: int = 0  # if not 0, the two halves of each head of this many rows are interleaved
    added: float = 0  # to each value

    @property
    def sources(self) -> Iterator[str]:
        return map(self.source.format, range(self.shape[0] if len(self.shape) == 3 else 1))


@dataclass(frozen=True, slots=True)
class Layout:
    kind: ModelType
    metadata: dict[str, Any]  # without the architecture's prefix
    tensors: list[Mapped]
    computed: dict[str, NDArray[Any]]  # tensors that come from the settings
    has_head: bool = True  # its own or a tied one. Only a model that embeds may have none


def read_layout(folder: Path) -> Layout:
    """Needs only config.json, so that a model which cannot be converted is refused before its weights are fetched."""
    path = folder / CONFIG
    if not (whole := read_settings(path)):
        raise ModelError(f"{folder} has no {CONFIG}: give a GGUF file, or a folder with a model in safetensors")
    name = str(whole.get("model_type"))
    if not (kind := MODEL_TYPES.get(name)):
        raise ModelError(f"{path}: the model_type {name[:80]!r} cannot be converted, only {', '.join(MODEL_TYPES)}")
    if whole.get("quantization_config"):
        raise ModelError(f"{path}: weights that are already quantised cannot be converted; use a GGUF copy")
    if whole.get("transformers_weights") not in (None, WEIGHTS, INDEX):
        raise ModelError(f"{path}: transformers_weights is not supported: name the weights {WEIGHTS}")
    try:
        config = text_config(whole, kind)
        keys = model_keys(config, kind)
        rope, computed = rope_settings(config, kind, keys["attention.key_length"])
        keys |= {f"rope.{key}": value for key, value in rope.items()}
        if layers := (whole.get("vision_config") or {}).get("deepstack_visual_indexes"):
            keys["n_deepstack_layers"] = len(layers)  # for servers that pair the file with its projector
        return Layout(kind, keys, list(_tensors(config, kind, keys)), computed)
    except KeyError as error:
        raise ModelError(f"{path} lacks the key {error.args[0]}") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(f"{path}: {error}") from None


def _tensors(config: Config, kind: ModelType, keys: Mapping[str, Any]) -> Iterator[Mapped]:
    table = keys["vocab_size"], keys["embedding_length"]
    biased = kind.biases + (kind.optional_biases if config.get("attention_bias") else ())
    block = list(_block(kind, keys))
    yield Mapped("token_embd.weight", _EMBEDDING, table)
    for layer in range(keys["block_count"]):
        for each in block:
            name, source = f"blk.{layer}.{each.name}", f"model.layers.{layer}.{each.source}"
            yield replace(each, name=f"{name}.weight", source=f"{source}.weight")
            if each.name in biased:
                yield replace(each, name=f"{name}.bias", source=f"{source}.bias", shape=each.shape[:1])
    yield Mapped("output_norm.weight", "model.norm.weight", table[1:], added=kind.gemma)
    if not config.get("tie_word_embeddings"):
        yield Mapped("output.weight", _HEAD, table)


def _block(kind: ModelType, keys: Mapping[str, Any]) -> Iterator[Mapped]:
    width, head = keys["embedding_length"], keys["attention.key_length"]
    queries, values = head * keys["attention.head_count"], head * keys["attention.head_count_kv"]
    inner = keys.get("expert_feed_forward_length", keys["feed_forward_length"])

    def norm(name: str, source: str, size: int = width) -> Mapped:
        return Mapped(name, source, (size,), added=kind.gemma)

    yield norm("attn_norm", "input_layernorm")
    if kind.fused:
        yield Mapped("attn_qkv", "self_attn.qkv_proj", (queries + 2 * values, width))
    else:
        yield Mapped("attn_q", "self_attn.q_proj", (queries, width), head * kind.rotates_neighbours)
        yield Mapped("attn_k", "self_attn.k_proj", (values, width), head * kind.rotates_neighbours)
        yield Mapped("attn_v", "self_attn.v_proj", (values, width))
    if kind.head_norms:
        yield norm("attn_q_norm", "self_attn.q_norm", head)
        yield norm("attn_k_norm", "self_attn.k_norm", head)
    yield Mapped("attn_output", "self_attn.o_proj", (width, queries))
    if kind.gemma:
        yield norm("post_attention_norm", "post_attention_layernorm")
        yield norm("post_ffw_norm", "post_feedforward_layernorm")
    yield norm("ffn_norm", "pre_feedforward_layernorm" if kind.gemma else "post_attention_layernorm")

    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    if kind.experts:
        yield Mapped("ffn_gate_inp", "mlp.gate", (keys["expert_count"], width))
        for name, shape in shapes.items():
            yield Mapped(f"ffn_{name}_exps", f"mlp.experts.{{}}.{name}_proj", (keys["expert_count"], *shape))
    elif kind.fused:
        yield Mapped("ffn_up", "mlp.gate_up_proj", (2 * inner, width))
        yield Mapped("ffn_down", "mlp.down_proj", shapes["down"])
    else:
        yield from (Mapped(f"ffn_{name}", f"mlp.{name}_proj", shape) for name, shape in shapes.items())


def match_weights(folder: Path, layout: Layout, embeds: bool) -> tuple[Layout, dict[str, Weight]]:
    """The layout with the output head that the weights call for, and every source of it, checked against it."""
    weights: dict[str, Weight] = {}
    for name, weight in read_weights(folder).items():
        if not (layout.kind.multimodal and re.match(_VISION, name)):
            for pattern, plain in _RENAMES:
                name = re.sub(pattern, plain, name)
            weights |= _unstacked(name, weight, layout.metadata.get("expert_count"))
    is_tied = all(tensor.source != _HEAD for tensor in layout.tensors)
    if is_tied and _HEAD in weights:
        head = weights.pop(_HEAD)
        embedding = weights.setdefault(_EMBEDDING, head)  # Either name may be the one that was saved.
        if head is not embedding and not head.equals(embedding):  # It was trained apart, and transformers uses it.
            weights[_HEAD] = head
            layout = replace(layout, tensors=[*layout.tensors, Mapped("output.weight", _HEAD, layout.tensors[0].shape)])
    elif not is_tied and embeds and _HEAD not in weights:
        layout = replace(
            layout, tensors=[tensor for tensor in layout.tensors if tensor.source != _HEAD], has_head=False
        )
    _check_weights(folder, layout, weights)
    return layout, weights


def _check_weights(folder: Path, layout: Layout, weights: Mapping[str, Weight]) -> None:
    unused = set(weights)
    for tensor in layout.tensors:
        for source in tensor.sources:
            if source not in weights:
                raise ModelError(f"{folder} lacks the weight {source}")
            if (shape := weights[source].shape) != (implied := tensor.shape[-2:]):
                raise ModelError(f"{folder}: {source} has the shape {shape}, and config.json implies {implied}")
            unused.remove(source)
    # Dropping a weight would change the model. Old checkpoints do hold RoPE's table.
    if extra := sorted(name for name in unused if not name.endswith("inv_freq")):
        architecture = layout.kind.architecture
        raise ModelError(f"{folder} has the weight {extra[0]!r}, which {architecture} models have no place for")


def _unstacked(name: str, weight: Weight, experts: int | None) -> dict[str, Weight]:
    """transformers 5 can keep a layer's experts in two weights, with each expert's gate before its up."""
    stem, _, last = name.rpartition(".")
    parts = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.get(last)
    if not parts or len(weight.shape) != 3 or weight.shape[0] != experts or weight.shape[1] % len(parts):
        return {name: weight}
    names = [f"{stem}.{expert}.{part}_proj.weight" for expert in range(weight.shape[0]) for part in parts]
    return dict(zip(names, weight.cut((weight.shape[1] // len(parts), weight.shape[2]), len(names)), strict=True))
