"""Which of a GGUF model's tensors each of transformers' modules became, and how its rows or columns were reordered."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from treadle.workers.files.convert.families.qwen35 import delta_net_tensors
from treadle.workers.files.convert.families.standard import Checkpoint, WeightTransform, interleave_heads
from treadle.workers.files.convert.model_types import MODEL_TYPES, HfModelType
from treadle.workers.files.convert.weights import standard_weight_name
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.spec import ModelSpec

_MODEL_MODULES = {
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
}
_LAYER_MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_b_proj": "attn_kv_b",
    "mlp.gate_up_proj": "ffn_up",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
}
_LAYER_MODULE = re.compile(r"model\.layers\.(?P<layer>[0-9]{1,4})\.(?P<module>.+)")


class ModuleTensor(NamedTuple):
    """A tensor that holds some or all of a module's rows."""

    name: str
    take_rows: WeightTransform | None = None  # from the module's rows to the tensor's, which applies to B too
    take_columns: WeightTransform | None = None  # likewise, for A
    module_rows: int = 0  # if the tensor has only some of them


def module_tensors(module: str, file: ModelFile, spec: ModelSpec) -> list[ModuleTensor] | None:
    """Return the tensors that a module became: none if it is in a vision or audio tower, and None if it is unknown."""
    model_type = next((each for each in MODEL_TYPES.values() if each.architecture == spec.architecture), None)
    if model_type is None:
        return None
    name = standard_weight_name(f"{module}.weight", model_type, may_have_towers=True)
    if name is None:
        return []
    module = name.removesuffix(".weight")
    if module in _MODEL_MODULES:
        return [ModuleTensor(f"{_MODEL_MODULES[module]}.weight")]
    match = _LAYER_MODULE.fullmatch(module)
    if not match or int(match["layer"]) >= spec.num_layers:
        return None
    layer = int(match["layer"])
    tensors = _layer_tensors(match["module"], layer, file, spec, model_type)
    return [tensor._replace(name=f"blk.{layer}.{tensor.name}.weight") for tensor in tensors] or None


def _layer_tensors(
    module: str, layer: int, file: ModelFile, spec: ModelSpec, model_type: HfModelType
) -> Iterator[ModuleTensor]:
    cache = spec.layers[layer].cache
    if module in ("self_attn.q_proj", "self_attn.k_proj") and model_type.has_interleaved_rope and cache:
        yield ModuleTensor(_LAYER_MODULES[module], partial(interleave_heads, head_dim=cache.head_dim))
    elif module in _LAYER_MODULES:
        yield ModuleTensor(_LAYER_MODULES[module])
    elif module.startswith("linear_attn.") and f"{spec.architecture}.ssm.group_count" in file.metadata:
        yield from _delta_net_tensors(module, file, model_type)
    elif module.startswith("shared_mlp."):
        yield from _granite_tensors(module, layer, file)


def _delta_net_tensors(module: str, file: ModelFile, model_type: HfModelType) -> Iterator[ModuleTensor]:
    keys = {key.removeprefix(f"{model_type.architecture}."): value for key, value in file.metadata.items()}
    for tensor in delta_net_tensors(Checkpoint({}, model_type, keys)):
        name = tensor.name.removesuffix(".weight")
        if tensor.source == f"{module}.weight" and name == "ssm_out":
            yield ModuleTensor(name, take_columns=tensor.transform)
        elif tensor.source == f"{module}.weight":
            yield ModuleTensor(name, take_rows=tensor.transform, module_rows=tensor.source_shape[0])


def _granite_tensors(module: str, layer: int, file: ModelFile) -> Iterator[ModuleTensor]:
    """Granite's dense block, or its shared expert, has the gate's rows and then up's in one module."""
    suffix = "_shexp" if f"blk.{layer}.ffn_down_shexp.weight" in file.tensors else ""
    down = file.tensors.get(f"blk.{layer}.ffn_down{suffix}.weight")
    if down and module == "shared_mlp.output_linear":
        yield ModuleTensor(f"ffn_down{suffix}")
    elif down and module == "shared_mlp.input_linear":
        width = down.shape[1]
        yield ModuleTensor(f"ffn_gate{suffix}", lambda rows: rows[:width], module_rows=2 * width)
        yield ModuleTensor(f"ffn_up{suffix}", lambda rows: rows[width:], module_rows=2 * width)
