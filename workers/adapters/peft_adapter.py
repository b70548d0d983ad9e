"""Reads a LoRA adapter that PEFT saved: adapter_config.json and adapter_model.safetensors."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from treadle.kernels.lora import LoraPair
from treadle.workers.adapters.pairs import StoredPair
from treadle.workers.adapters.peft_config import PeftConfig
from treadle.workers.adapters.peft_modules import ModuleTensor, module_tensors
from treadle.workers.files.convert.weights import CheckpointWeight, read_safetensors
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError

PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PICKLE_FILE = "adapter_model.bin"
PICKLE_REFUSAL = f"its weights are a pickle ({PEFT_PICKLE_FILE}), which is unsafe to load: save them as safetensors"

_PAIR_WEIGHT = re.compile(r"(base_model\.model\.)?(?P<module>.+)\.lora_(embedding_)?(?P<letter>[AB])(\.weight)?")
# PEFT saves a copy of the embeddings, or of the output matrix, beside an adapter on them.
_BASE_COPY = re.compile(r".*\b(embed_tokens|lm_head)\.base_layer\.weight")


def read_peft_adapter(folder: Path, file: ModelFile, spec: ModelSpec) -> list[StoredPair]:
    """List an adapter's pairs, for the model in `file`. Raises ModelError."""
    config = PeftConfig.from_folder(folder)
    if not (folder / PEFT_WEIGHTS_FILE).exists() and (folder / PEFT_PICKLE_FILE).exists():
        raise ModelError(PICKLE_REFUSAL)
    pairs = []
    for module, weights in _weights_by_module(folder, spec).items():
        label = repr(module[:200])
        if len(weights) < 2:
            raise ModelError(f"{label} needs both lora_A and lora_B")
        if ".experts" in module:
            raise ModelError(f"{label} is an expert, and adapters on experts are not supported")
        tensors = module_tensors(module, file, spec)
        if tensors is None:
            raise ModelError(f"this {spec.architecture} model has no module {label} that an adapter can change")
        a, b = weights["A"], weights["B"]
        for tensor in tensors:
            read = partial(_read_pair, a, b, tensor, config, module)
            pairs.append(StoredPair(tensor.name, label, a.shape, _b_shape(b, tensor, label), read))
    return pairs


def _weights_by_module(folder: Path, spec: ModelSpec) -> dict[str, dict[str, CheckpointWeight]]:
    """Return each module's A and B, by those letters."""
    by_module: defaultdict[str, dict[str, CheckpointWeight]] = defaultdict(dict)
    for name, weight in read_safetensors(folder / PEFT_WEIGHTS_FILE).items():
        if match := _PAIR_WEIGHT.fullmatch(name):
            by_module[match["module"]][match["letter"]] = weight
        elif not _BASE_COPY.fullmatch(name):
            raise ModelError(f"its weight {name[:200]!r} is not part of a LoRA pair: merge it into its model instead")
        elif weight.shape[:1] != (spec.vocab_size,):
            raise ModelError(f"its weight {name[:200]!r} is for another vocabulary: added tokens are not supported")
    return by_module


def _b_shape(b: CheckpointWeight, tensor: ModuleTensor, label: str) -> tuple[int, ...]:
    """Return the shape of B once it has only the tensor's rows."""
    if not tensor.module_rows or not tensor.take_rows:
        return b.shape
    if b.shape[:1] != (tensor.module_rows,):
        raise ModelError(f"{label} has B of shape {b.shape}, which does not fit this model's {tensor.module_rows} rows")
    return len(tensor.take_rows(np.arange(tensor.module_rows))), *b.shape[1:]


def _read_pair(
    stored_a: CheckpointWeight, stored_b: CheckpointWeight, tensor: ModuleTensor, config: PeftConfig, module: str
) -> LoraPair:
    a, b = (weight.read_rows(0, weight.shape[0]) for weight in (stored_a, stored_b))
    if tensor.take_columns:
        a = tensor.take_columns(a)
    if tensor.take_rows:
        b = tensor.take_rows(b)
    return LoraPair(a, b, config.factor(module, rank=len(a)))
