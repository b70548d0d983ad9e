"""Plans the GGUF file that a checkpoint's config.json implies: its keys, and where each of its tensors comes from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from treadle.workers.files.convert.checkpoint import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, read_settings
from treadle.workers.files.convert.config import HfConfig, model_keys, text_config
from treadle.workers.files.convert.model_types import MODEL_TYPES, HfModelType
from treadle.workers.files.convert.rope import convert_rope
from treadle.workers.protocol.errors import ModelError

EMBEDDING_WEIGHT = "model.embed_tokens.weight"
LM_HEAD_WEIGHT = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class TensorMapping:
    """One tensor of the GGUF file, and the checkpoint's weight that it comes from."""

    name: str
    source: str  # with {} for an expert's number, if the tensor stacks experts
    shape: tuple[int, ...]  # [size], [rows, columns] or [experts, rows, columns]
    interleaved_head_dim: int = (
        0  # If not 0, each head of this many rows has its first half interleaved with its second.
    )
    addend: float = 0  # added to each value

    @property
    def sources(self) -> list[str]:
        """The names of the weights whose rows fill the tensor, in order."""
        num_weights = self.shape[0] if len(self.shape) == 3 else 1
        return [self.source.format(expert) for expert in range(num_weights)]


@dataclass(frozen=True, slots=True)
class GgufLayout:
    """What a converted file holds, apart from its tokenizer and its sampling defaults."""

    model_type: HfModelType
    metadata: dict[str, Any]  # without the architecture's prefix
    tensors: list[TensorMapping]  # the token embedding first
    computed_tensors: dict[str, NDArray[Any]]  # the tensors that come from the settings, and not from weights
    has_output_head: bool = True  # its own, or tied to the embedding. Only an embedding model may have none


def read_layout(folder: Path) -> GgufLayout:
    """Plan the file from config.json alone, so that a model can be refused before its weights are downloaded."""
    path = folder / CONFIG_FILE
    full_config = read_settings(path)
    if not full_config:
        raise ModelError(f"{folder} has no {CONFIG_FILE}: give a GGUF file, or a folder with a model in safetensors")
    type_name = str(full_config.get("model_type"))
    if type_name not in MODEL_TYPES:
        raise ModelError(
            f"{path}: the model_type {type_name[:80]!r} cannot be converted, only {', '.join(MODEL_TYPES)}"
        )
    if full_config.get("quantization_config"):
        raise ModelError(f"{path}: weights that are already quantised cannot be converted; use a GGUF copy")
    if full_config.get("transformers_weights") not in (None, WEIGHTS_FILE, INDEX_FILE):
        raise ModelError(f"{path}: transformers_weights is not supported: name the weights {WEIGHTS_FILE}")
    try:
        return _plan_layout(full_config, MODEL_TYPES[type_name])
    except KeyError as error:
        raise ModelError(f"{path} lacks the key {error.args[0]}") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(f"{path}: {error}") from None


def _plan_layout(full_config: HfConfig, model_type: HfModelType) -> GgufLayout:
    config = text_config(full_config, model_type)
    keys = model_keys(config, model_type)
    rope = convert_rope(config, model_type, keys["attention.key_length"])
    keys |= {f"rope.{key}": value for key, value in rope.keys.items()}
    vision_config = full_config.get("vision_config") or {}
    if deepstack_layers := vision_config.get("deepstack_visual_indexes"):
        keys["n_deepstack_layers"] = len(deepstack_layers)  # for servers that pair the file with its projector
    return GgufLayout(model_type, keys, list(_model_tensors(config, model_type, keys)), rope.tensors)


def _model_tensors(config: HfConfig, model_type: HfModelType, keys: Mapping[str, Any]) -> Iterator[TensorMapping]:
    """Every tensor, in the file's order."""
    hidden_size = keys["embedding_length"]
    embedding_shape = (keys["vocab_size"], hidden_size)
    with_bias = model_type.biases + (model_type.optional_biases if config.get("attention_bias") else ())
    layer_tensors = [*_attention_tensors(model_type, keys), *_feed_forward_tensors(model_type, keys)]

    yield TensorMapping("token_embd.weight", EMBEDDING_WEIGHT, embedding_shape)
    for layer in range(keys["block_count"]):
        for tensor in layer_tensors:
            name = f"blk.{layer}.{tensor.name}"
            source = f"model.layers.{layer}.{tensor.source}"
            yield replace(tensor, name=f"{name}.weight", source=f"{source}.weight")
            if tensor.name in with_bias:
                yield replace(tensor, name=f"{name}.bias", source=f"{source}.bias", shape=tensor.shape[:1])
    yield _norm(model_type, "output_norm.weight", "model.norm.weight", hidden_size)
    if not config.get("tie_word_embeddings"):
        yield TensorMapping("output.weight", LM_HEAD_WEIGHT, embedding_shape)


def _attention_tensors(model_type: HfModelType, keys: Mapping[str, Any]) -> Iterator[TensorMapping]:
    """The tensors of a layer's attention, named without the layer's prefix and without ".weight"."""
    hidden_size = keys["embedding_length"]
    head_dim = keys["attention.key_length"]
    q_size = head_dim * keys["attention.head_count"]
    kv_size = head_dim * keys["attention.head_count_kv"]

    yield _norm(model_type, "attn_norm", "input_layernorm", hidden_size)
    if model_type.has_fused_projections:
        yield TensorMapping("attn_qkv", "self_attn.qkv_proj", (q_size + 2 * kv_size, hidden_size))
    else:
        interleaved_head_dim = head_dim if model_type.has_interleaved_rope else 0
        yield TensorMapping("attn_q", "self_attn.q_proj", (q_size, hidden_size), interleaved_head_dim)
        yield TensorMapping("attn_k", "self_attn.k_proj", (kv_size, hidden_size), interleaved_head_dim)
        yield TensorMapping("attn_v", "self_attn.v_proj", (kv_size, hidden_size))
    if model_type.has_qk_norm:
        yield _norm(model_type, "attn_q_norm", "self_attn.q_norm", head_dim)
        yield _norm(model_type, "attn_k_norm", "self_attn.k_norm", head_dim)
    yield TensorMapping("attn_output", "self_attn.o_proj", (hidden_size, q_size))
    if model_type.is_gemma:
        yield _norm(model_type, "post_attention_norm", "post_attention_layernorm", hidden_size)


def _feed_forward_tensors(model_type: HfModelType, keys: Mapping[str, Any]) -> Iterator[TensorMapping]:
    """The tensors of a layer's feed-forward block, named without the layer's prefix and without ".weight"."""
    hidden_size = keys["embedding_length"]
    intermediate_size = keys.get("expert_feed_forward_length", keys["feed_forward_length"])

    if model_type.is_gemma:
        yield _norm(model_type, "post_ffw_norm", "post_feedforward_layernorm", hidden_size)
        yield _norm(model_type, "ffn_norm", "pre_feedforward_layernorm", hidden_size)
    else:
        yield _norm(model_type, "ffn_norm", "post_attention_layernorm", hidden_size)

    shapes = {
        "gate": (intermediate_size, hidden_size),
        "up": (intermediate_size, hidden_size),
        "down": (hidden_size, intermediate_size),
    }
    if model_type.has_experts:
        num_experts = keys["expert_count"]
        yield TensorMapping("ffn_gate_inp", "mlp.gate", (num_experts, hidden_size))
        for name, shape in shapes.items():
            yield TensorMapping(f"ffn_{name}_exps", f"mlp.experts.{{}}.{name}_proj", (num_experts, *shape))
    elif model_type.has_fused_projections:
        yield TensorMapping("ffn_up", "mlp.gate_up_proj", (2 * intermediate_size, hidden_size))
        yield TensorMapping("ffn_down", "mlp.down_proj", shapes["down"])
    else:
        for name, shape in shapes.items():
            yield TensorMapping(f"ffn_{name}", f"mlp.{name}_proj", shape)


def _norm(model_type: HfModelType, name: str, source: str, size: int) -> TensorMapping:
    """A norm's weight. Gemma's checkpoints store the weight minus 1, and GGUF files store the weight itself."""
    return TensorMapping(name, source, (size,), addend=1 if model_type.is_gemma else 0)
