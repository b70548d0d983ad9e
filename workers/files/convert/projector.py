"""Converts a checkpoint's vision tower and projector to a standard `mmproj` file."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.convert.checkpoint import CONFIG_FILE, PROCESSOR_FILES, read_settings
from treadle.workers.files.convert.config import HfConfig, read_positive, read_size
from treadle.workers.files.convert.weights import CheckpointWeight, read_weights
from treadle.workers.files.gguf import own_keys
from treadle.workers.files.private_files import FILE_MODE
from treadle.workers.protocol.errors import ModelError

_Renames = tuple[tuple[str, str], ...]
_VISION = "clip.vision."


@dataclass(frozen=True, slots=True)
class _TowerType:
    """How to convert the tower of one `model_type`."""

    projector_type: str
    prefixes: str  # a pattern for the starts of its weights' names
    renames: _Renames  # in turn, from a weight's name without "model." to its tensor's
    own_keys: Callable[[HfConfig, HfConfig], dict[str, Any]]  # from config.json and the image processor's settings


def _idefics3_keys(config: HfConfig, processor: HfConfig) -> dict[str, Any]:
    side = read_size(config["vision_config"], "image_size")
    longest = read_size(processor.get("size", {}), "longest_edge", 4 * side)
    return {
        f"{_VISION}projector.scale_factor": read_size(config, "scale_factor", 2),
        f"{_VISION}preproc_image_size": longest if processor.get("do_image_splitting", True) else side,
    }


def _gemma3_keys(config: HfConfig, processor: HfConfig) -> dict[str, Any]:
    vision = config["vision_config"]
    side_patches = read_size(vision, "image_size", 224) // read_size(vision, "patch_size", 16)
    return {f"{_VISION}projector.scale_factor": side_patches // isqrt(read_size(config, "mm_tokens_per_image", 256))}


def _gemma4_keys(config: HfConfig, processor: HfConfig) -> dict[str, Any]:
    vision = config["vision_config"]
    if (vision.get("rope_parameters") or {}).get("rope_theta", 100) != 100:
        raise ValueError("the tower's rope_theta must be 100")
    return {
        f"{_VISION}projector.scale_factor": read_size(vision, "pooling_kernel_size", 3),
        f"{_VISION}attention.layer_norm_epsilon": read_positive(vision, "rms_norm_eps", 1e-6),
        own_keys.HAS_BIDIRECTIONAL_IMAGES: config["text_config"].get("use_bidirectional_attention") == "vision",
    }


def _qwen3_keys(config: HfConfig, processor: HfConfig) -> dict[str, Any]:
    vision = config["vision_config"]
    layers = read_size(vision, "depth", 27, limit=4096)
    side_patches = isqrt(read_size(vision, "num_position_embeddings", 2304))
    return {
        f"{_VISION}block_count": layers,
        f"{_VISION}attention.head_count": read_size(vision, "num_heads", 16),
        f"{_VISION}image_size": side_patches * read_size(vision, "patch_size", 16),
        f"{_VISION}spatial_merge_size": read_size(vision, "spatial_merge_size", 2),
        f"{_VISION}is_deepstack_layers": [layer in _deepstack_layers(config) for layer in range(layers)],
    }


def _deepstack_layers(config: HfConfig) -> list[int]:
    usual = [8, 16, 24] if config["model_type"] == "qwen3_vl" else []
    return list(config["vision_config"].get("deepstack_visual_indexes", usual))


_LAYER_RENAMES = (
    (r"^vision_(tower|model)\.(vision_model\.)?", "v."),
    (r"encoder\.layers\.", "blk."),
    (r"self_attn\.(out|o)_proj", "attn_out"),
    (r"self_attn\.([qkv])_proj", r"attn_\1"),
)
_SIGLIP_RENAMES = (
    *_LAYER_RENAMES,
    (r"embeddings\.(patch|position)_embedding", r"\1_embd"),
    (r"layer_norm([12])", r"ln\1"),
    (r"mlp\.fc1", "ffn_up"),
    (r"mlp\.fc2", "ffn_down"),
    (r"post_layernorm", "post_ln"),
    (r"^connector\.modality_projection\.proj", "mm.model.fc"),
    (r"^multi_modal_projector\.mm_input_projection_weight", "mm.input_projection.weight"),
    (r"^multi_modal_projector\.mm_", "mm."),
)
_GEMMA4_RENAMES = (
    *_LAYER_RENAMES,
    (r"\.linear\.", "."),
    (r"patch_embedder\.input_proj", "patch_embd"),
    (r"patch_embedder\.position_embedding_table", "position_embd.weight"),
    (r"self_attn\.([qk])_norm", r"attn_\1_norm"),
    (r"mlp\.(gate|up|down)_proj", r"ffn_\1"),
    (r"input_layernorm", "ln1"),
    (r"post_attention_layernorm", "attn_post_norm"),
    (r"pre_feedforward_layernorm", "ln2"),
    (r"post_feedforward_layernorm", "ffn_post_norm"),
    (r"^embed_vision\.embedding_projection", "mm.input_projection"),
)
_QWEN3_RENAMES = (
    (r"^visual\.merger\.linear_fc1", "mm.0"),
    (r"^visual\.merger\.linear_fc2", "mm.2"),
    (r"^visual\.", "v."),
    (r"merger\.norm", "post_ln"),
    (r"patch_embed\.proj", "patch_embd"),
    (r"pos_embed", "position_embd"),
    (r"blocks\.", "blk."),
    (r"norm([12])", r"ln\1"),
    (r"attn\.qkv", "attn_qkv"),
    (r"attn\.proj", "attn_out"),
    (r"mlp\.linear_fc1", "ffn_up"),
    (r"mlp\.linear_fc2", "ffn_down"),
    (r"linear_fc", "fc"),
)
_IDEFICS3 = _TowerType("idefics3", r"(vision_model|connector)\.", _SIGLIP_RENAMES, _idefics3_keys)
_QWEN3 = _TowerType("qwen3vl_merger", r"visual\.", _QWEN3_RENAMES, _qwen3_keys)
_TOWER_TYPES = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "gemma3": _TowerType(
        "gemma3", r"(vision_tower(?!.*\.head\.)|multi_modal_projector)\.", _SIGLIP_RENAMES, _gemma3_keys
    ),
    "gemma4": _TowerType("gemma4v", r"(vision_tower|embed_vision)\.", _GEMMA4_RENAMES, _gemma4_keys),
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "qwen3_5_moe"], _QWEN3),
}


def has_tower(folder: Path) -> bool:
    """Whether the checkpoint's settings describe a vision tower, of any type."""
    return bool(read_settings(folder / CONFIG_FILE).get("vision_config"))


def convert_projector(folder: Path, target: Path, keeps_f32: bool, is_stand_in: bool = False) -> None:
    """Write `target` whole or not at all. Its matrices are F16, unless it `keeps_f32`. Raises ModelError.

    A stand-in is a sparse file with the same header and size, for which no weight is read.
    """
    import gguf  # It is slow to import, and a GGUF model does not need it.

    config = read_settings(folder / CONFIG_FILE)
    tower = _TOWER_TYPES.get(config["model_type"])
    if tower is None:
        raise ModelError(f"the vision tower of {config['model_type']} is not supported, only {', '.join(_TOWER_TYPES)}")
    partial_file = target.with_name(f"{target.name}.{os.urandom(4).hex()}.partial")
    writer = gguf.GGUFWriter(partial_file, "clip")
    try:
        for key, value in _metadata(folder, config, tower).items():
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
        tensors = []
        for name, values in _tensors(folder, config, tower, _zeros_like if is_stand_in else _read_whole):
            is_matrix = values.ndim == 2 and "position_embd" not in name
            dtype = np.dtype(np.float16 if is_matrix and not keeps_f32 else np.float32)
            writer.add_tensor_info(name, values.shape, dtype, values.size * dtype.itemsize)
            tensors.append(np.broadcast_to(dtype.type(0), values.shape) if is_stand_in else values.astype(dtype, "C"))
        partial_file.touch(FILE_MODE)  # The checkpoint may be private.
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in [] if is_stand_in else tensors:
            writer.write_tensor_data(tensor)
        writer.close()
        if is_stand_in:
            sizes = [partial_file.stat().st_size, *(tensor.nbytes for tensor in tensors)]
            os.truncate(partial_file, sum(writer.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT) for size in sizes))
        with partial_file.open("rb") as stream:
            os.fsync(stream.fileno())  # or a power cut could leave the name without the data
        partial_file.replace(target)
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"the vision tower in {folder} cannot be converted: {type(error).__name__}: {error}") from None
    finally:
        writer.close()
        partial_file.unlink(missing_ok=True)


def _metadata(folder: Path, config: HfConfig, tower: _TowerType) -> dict[str, Any]:
    vision = config["vision_config"]
    own_settings, all_settings = (read_settings(folder / name) for name in PROCESSOR_FILES)
    processor = all_settings.get("image_processor") or own_settings
    activation = vision.get("hidden_act") or vision.get("hidden_activation", "gelu_pytorch_tanh")
    if activation != "gelu_pytorch_tanh":
        raise ValueError(f"the activation {activation!r:.40} is not supported")
    vision_keys = {
        "projection_dim": read_size(config["text_config"], "hidden_size"),
        "image_size": read_size(vision, "image_size", 224),
        "patch_size": read_size(vision, "patch_size", 16),
        "embedding_length": read_size(vision, "hidden_size", 1152),
        "feed_forward_length": read_size(vision, "intermediate_size", 3072),
        "block_count": read_size(vision, "num_hidden_layers", 12),
        "attention.head_count": read_size(vision, "num_attention_heads", 16),
        "attention.layer_norm_epsilon": read_positive(vision, "layer_norm_eps", 1e-6),
        **{name: [float(value) for value in processor.get(name, [0.5] * 3)] for name in ("image_mean", "image_std")},
    }
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": tower.projector_type,
        "clip.use_gelu": True,
        **{_VISION + key: value for key, value in vision_keys.items()},
        **tower.own_keys(config, processor),
    }


def _tensors(
    folder: Path, config: HfConfig, tower: _TowerType, read: Callable[[CheckpointWeight], NDArray[np.float32]]
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for source, weight in read_weights(folder).items():
        name = source.removeprefix("model.")
        if not re.match(tower.prefixes, name):
            continue
        for pattern, replacement in tower.renames:
            name = re.sub(pattern, replacement, name)
        if tap := re.fullmatch(
            r"v\.deepstack_merger_list\.(\d+)\.(.*)", name
        ):  # It is named by the layer that it taps.
            name = f"v.deepstack.{_deepstack_layers(config)[int(tap[1])]}.{tap[2]}"
        values = read(weight)
        if name == "mm.soft_emb_norm.weight":
            values = values + 1
        elif name == "v.patch_embd.weight" and values.ndim == 5:  # Qwen's: [width, channels, two frames, side, side]
            values, second_frame = values.transpose(2, 0, 1, 3, 4)
            yield f"{name}.1", second_frame
        elif name == "v.patch_embd.weight" and values.ndim == 2:  # Gemma 4's, which has the channels last
            side = isqrt(values.shape[1] // 3)
            values = values.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
        yield name, values


def _read_whole(weight: CheckpointWeight) -> NDArray[np.float32]:
    """A single number becomes a vector of one."""
    shape = weight.shape or (1,)
    return replace(weight, shape=shape).read_rows(0, shape[0])


def _zeros_like(weight: CheckpointWeight) -> NDArray[np.float32]:
    """They take no memory."""
    return np.broadcast_to(np.float32(0), weight.shape or (1,))
