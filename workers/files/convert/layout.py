"""Plans the GGUF file that a checkpoint's config.json implies: its keys, and where each of its tensors comes from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from treadle.workers.files.convert.checkpoint import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, read_settings
from treadle.workers.files.convert.config import HfConfig, model_keys, text_config
from treadle.workers.files.convert.families import bert, deepseek, gemma4, gpt_oss, granite, lfm2, mtp, qwen35, standard
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping
from treadle.workers.files.convert.model_types import MODEL_TYPES, HfModelType
from treadle.workers.files.convert.rope import convert_rope
from treadle.workers.protocol.errors import ModelError

EMBEDDING_WEIGHT = "model.embed_tokens.weight"
LM_HEAD_WEIGHT = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class _Family:
    """The code that converts an architecture, where the fields of `HfModelType` are not enough."""

    extra_keys: Callable[[Checkpoint], dict[str, Any]] = lambda _: {}  # which add to the usual keys, or replace them
    layer_tensors: Callable[[Checkpoint, int], Iterable[TensorMapping]] = standard.layer_tensors
    model_tensors: Callable[[Checkpoint], Iterable[TensorMapping]] = lambda _: ()  # beside the embedding and the head
    unused_weights: Callable[[Checkpoint], Iterable[str]] = lambda _: ()  # by the starts of their names
    mtp_names: mtp.MtpNames | None = None  # if its checkpoints may have an MTP head


# By GGUF's name for the architecture.
_FAMILIES = {
    **dict.fromkeys(
        ["qwen35", "qwen35moe", "qwen3next"], _Family(qwen35.extra_keys, qwen35.layer_tensors, mtp_names=mtp.QWEN_NAMES)
    ),
    "gemma4": _Family(gemma4.extra_keys, gemma4.layer_tensors, gemma4.model_tensors, gemma4.unused_weights),
    "gpt-oss": _Family(gpt_oss.extra_keys, gpt_oss.layer_tensors),
    **dict.fromkeys(
        ["deepseek2", "glm4moe"],
        _Family(
            deepseek.extra_keys,
            deepseek.layer_tensors,
            unused_weights=deepseek.unused_weights,
            mtp_names=mtp.DEEPSEEK_NAMES,
        ),
    ),
    **dict.fromkeys(["lfm2", "lfm2moe"], _Family(lfm2.extra_keys, lfm2.layer_tensors)),
    **dict.fromkeys(["granite", "granitemoe"], _Family(granite.extra_keys, granite.layer_tensors)),
}


@dataclass(frozen=True, slots=True)
class GgufLayout:
    """What a converted file holds, apart from its tokenizer and its sampling defaults."""

    model_type: HfModelType
    metadata: dict[str, Any]  # without the architecture's prefix, which Treadle's own keys do not get
    tensors: list[TensorMapping]  # the token embedding first
    computed_tensors: dict[str, NDArray[Any]]  # the tensors that come from the settings, and not from weights
    unused_weights: tuple[str, ...] = ()  # the starts of the names of weights that the checkpoint may have to spare
    has_output_head: bool = True  # its own, or tied to the embedding. Only an embedding model may have none
    mtp_head: mtp.MtpLayout | None = None  # to be added, if the checkpoint has all of its weights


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
    quantisation = full_config.get("quantization_config")
    is_mxfp4 = type_name == "gpt_oss" and isinstance(quantisation, dict) and quantisation.get("quant_method") == "mxfp4"
    if quantisation and not is_mxfp4:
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
    if model_type.is_encoder:
        return _plan_encoder_layout(full_config, model_type)
    if model_type.text_types:
        text_type = (full_config.get("text_config") or {}).get("model_type", model_type.text_types[0])
        if text_type not in model_type.text_types:
            raise ValueError(f"text_config's model_type should be one of {', '.join(model_type.text_types)}")
        model_type = replace(MODEL_TYPES[text_type], is_multimodal=True)
        full_config = {"tie_word_embeddings": True, **full_config}
    family = _FAMILIES.get(model_type.architecture, _Family())
    config = text_config(full_config, model_type)
    keys = model_keys(config, model_type)
    keys |= family.extra_keys(Checkpoint(config, model_type, keys))
    rope = convert_rope(config, model_type, keys.get("rope.dimension_count", keys["attention.key_length"]))
    keys |= rope.keys
    vision_config = full_config.get("vision_config") or {}
    if deepstack_layers := vision_config.get("deepstack_visual_indexes"):
        keys["n_deepstack_layers"] = len(deepstack_layers)  # for servers that pair the file with its projector
    checkpoint = Checkpoint(config, model_type, keys)
    unused_weights = "mtp.", *family.unused_weights(checkpoint)  # A model is whole without its MTP heads.
    mtp_head = mtp.plan_mtp_head(checkpoint, family.mtp_names, family.layer_tensors) if family.mtp_names else None
    tensors = list(_model_tensors(checkpoint, family))
    return GgufLayout(model_type, keys, tensors, rope.tensors, unused_weights, mtp_head=mtp_head)


def _plan_encoder_layout(full_config: HfConfig, model_type: HfModelType) -> GgufLayout:
    config = {key: value for key, value in full_config.items() if value is not None}
    keys = bert.encoder_keys(config, model_type)
    tensors = list(bert.encoder_tensors(Checkpoint(config, model_type, keys)))
    return GgufLayout(model_type, keys, tensors, {}, bert.unused_weights(config))


def _model_tensors(checkpoint: Checkpoint, family: _Family) -> Iterator[TensorMapping]:
    """Every tensor, in the file's order."""
    embedding_shape = (checkpoint.keys["vocab_size"], checkpoint.hidden_size)
    yield TensorMapping("token_embd.weight", EMBEDDING_WEIGHT, embedding_shape)
    yield from family.model_tensors(checkpoint)
    for layer in range(checkpoint.keys["block_count"]):
        for tensor in family.layer_tensors(checkpoint, layer):
            yield replace(tensor, name=f"blk.{layer}.{tensor.name}", source=f"model.layers.{layer}.{tensor.source}")
    yield checkpoint.norm(checkpoint.model_type.output_norm_name, "model.norm")
    if not checkpoint.config.get("tie_word_embeddings"):
        yield TensorMapping("output.weight", LM_HEAD_WEIGHT, embedding_shape)
