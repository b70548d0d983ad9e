"""Describes a GGUF file for `treadle inspect`: what it is, and whether it can be served.

A file that cannot be served is described as far as it can be read.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite, prod
from pathlib import Path
from typing import Any

from treadle.workers.files.gguf.header import read_header
from treadle.workers.files.gguf.model_file import ModelFile, open_gguf, part_names
from treadle.workers.files.gguf.overrides import Overrides, apply_overrides, unused_override_warnings
from treadle.workers.files.gguf.sampling_defaults import sampling_defaults
from treadle.workers.models.pooling import read_pooling
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import arrange_tensors, format_conversion
from treadle.workers.protocol.errors import InputError, ModelError
from treadle.workers.protocol.requests import Pooling
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.tokenizer import Tokenizer


@dataclass(slots=True)
class _CheckedModel:
    """What could be read of a model, and why the rest could not."""

    file: ModelFile
    spec: ModelSpec | None = None
    tokenizer: Tokenizer | None = None
    pooling: Pooling | None = None
    problems: list[str] = field(default_factory=list)


def describe_model(path: Path, overrides: Overrides = ()) -> dict[str, Any]:
    """Return a description as JSON, with None for whatever the file does not say.

    It makes the checks of a start-up, and reads no weight.
    """
    return _describe(_check(path, overrides))


def describe_refused_model(name: str, problem: str) -> dict[str, Any]:
    """Return the same description for a model that was refused before there was a GGUF header to read."""
    return _describe(_CheckedModel(ModelFile(Path(name), 0, {}, {}), problems=[problem]))


def _describe(model: _CheckedModel) -> dict[str, Any]:
    file = model.file
    template_problem = _template_problem(file, model.tokenizer) if model.tokenizer else None
    warnings = [] if model.problems else unused_override_warnings(file)  # before anything else reads the keys

    architecture = _stated(file, "general.architecture", str)
    if model.spec and model.spec.is_encoder and model.spec.can_rank and model.spec.conversion_notice:
        warnings.append(model.spec.conversion_notice)
    heads = _stated(file, f"{architecture}.attention.head_count")
    formats = _formats(file)
    is_split = (_stated(file, "split.count") or 1) > 1
    if model.spec:
        context_tokens = model.spec.context_tokens
        window_tokens = max(layer.window_tokens for layer in model.spec.layers)
    else:
        context_tokens = _stated(file, f"{architecture}.context_length")
        window_tokens = _stated(file, f"{architecture}.attention.sliding_window")
    return {
        "servable": not model.problems,
        "problems": list(dict.fromkeys(model.problems)),
        "warnings": warnings,
        "path": str(file.path),
        "parts": part_names(file.path.name) if is_split else [file.path.name],
        "bytes": file.size_bytes or None,
        "name": _stated(file, "general.name", str),
        "architecture": architecture,
        "is_encoder": model.spec.is_encoder if model.spec else None,
        "pooling": model.pooling,
        "parameters": sum(entry["parameters"] for entry in formats) or None,
        "layers": _stated(file, f"{architecture}.block_count"),
        "width": _stated(file, f"{architecture}.embedding_length"),
        "heads": heads,
        "kv_heads": _most_kv_heads(model.spec) or _stated(file, f"{architecture}.attention.head_count_kv") or heads,
        "experts": _stated(file, f"{architecture}.expert_count") or None,
        "experts_used": _stated(file, f"{architecture}.expert_used_count") or None,
        "context_tokens": context_tokens,
        "window_tokens": window_tokens or None,
        "formats": formats,
        "conversion": _conversion(file) if model.spec else None,
        "rope": _rope(file, model.spec, architecture),
        "tokenizer": _tokenizer(file, model.tokenizer),
        "chat_template": {"source": _stated(file, "tokenizer.chat_template", str), "problem": template_problem},
    }


def _most_kv_heads(spec: ModelSpec | None) -> int:
    """Layers may differ in their KV heads, and the file then has a list."""
    return max((cache.kv_heads for cache in spec.caches), default=0) if spec else 0


def _check(path: Path, overrides: Overrides) -> _CheckedModel:
    """Open the model as a start-up would, but go on after each problem."""
    try:
        model = _CheckedModel(apply_overrides(open_gguf(path), overrides))
    except ModelError as error:
        return _CheckedModel(_metadata_only(path), problems=[str(error)])
    try:
        model.spec = ModelSpec.from_file(model.file)
        model.pooling = read_pooling(model.file, model.spec)
    except ModelError as error:
        model.problems.append(str(error))
    try:
        model.tokenizer = Tokenizer.from_file(model.file)
        sampling_defaults(model.file)
    except ModelError as error:
        model.problems.append(str(error))
    return model


def _metadata_only(path: Path) -> ModelFile:
    """For a model that does not open, return a `ModelFile` with no tensors and whatever metadata can be read."""
    file = ModelFile(path, 0, {}, {})
    first_part = path.parent / part_names(path.name)[0]  # Of a split model, only this has the model's keys.
    for part in (path, first_part):
        with suppress(ModelError):
            file = ModelFile(path, 0, read_header(part, keys_only=True).metadata, {})
    return file


def _stated(file: ModelFile, key: str, expected_type: type = int) -> Any:
    """Return a key's value, or None if it is missing, of another type, or a number that JSON cannot hold."""
    value = file.metadata.get(key)
    if type(value) is not expected_type:
        return None
    if isinstance(value, float) and not isfinite(value):
        return None
    return value


def _formats(file: ModelFile) -> list[dict[str, Any]]:
    """Describe each quantisation type in the file, from the one with the most weights."""
    parameters: Counter[str] = Counter()
    size_bytes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        parameters[tensor.type] += prod(tensor.shape)
        size_bytes[tensor.type] += tensor.size_bytes
    return [
        {"type": name, "parameters": count, "share": count / parameters.total(), "bytes": size_bytes[name]}
        for name, count in parameters.most_common()
    ]


def _conversion(file: ModelFile) -> dict[str, Any] | None:
    conversion = format_conversion(arrange_tensors(file.tensors))
    if conversion is None:
        return None
    return {
        "from": conversion.file_types,
        "to": conversion.memory_format,
        "file_bytes": conversion.file_bytes,
        "memory_bytes": conversion.memory_bytes,
    }


def _rope(file: ModelFile, spec: ModelSpec | None, architecture: str | None) -> dict[str, Any]:
    if spec and not spec.family.has_rope:
        return {"freq_base": None, "scaling": None, "factor": None, "factor_tensors": []}
    return {
        "freq_base": spec.rope.freq_base if spec else _stated(file, f"{architecture}.rope.freq_base", float),
        "scaling": spec.rope.scaling if spec else _stated(file, f"{architecture}.rope.scaling.type", str),
        "factor": 1 / spec.rope.freq_scale if spec else _stated(file, f"{architecture}.rope.scaling.factor", float),
        "factor_tensors": [name for name in file.tensors if name.startswith("rope_")],
    }


def _tokenizer(file: ModelFile, tokenizer: Tokenizer | None) -> dict[str, Any]:
    tokens = _stated(file, "tokenizer.ggml.tokens", list)
    end_tokens = None
    if tokenizer:
        end_tokens = [tokenizer.decode([token]) for token in sorted(tokenizer.vocabulary.end_token_ids)]
    return {
        "model": _stated(file, "tokenizer.ggml.model", str),
        "pre": _stated(file, "tokenizer.ggml.pre", str),
        "tokens": tokens and len(tokens),
        "end_tokens": end_tokens,
    }


def _template_problem(file: ModelFile, tokenizer: Tokenizer) -> str | None:
    """Return why the file's chat template cannot render a greeting, or None if it can or there is no template."""
    try:
        if template := ChatTemplate.from_file(file, tokenizer):
            template.render([{"role": "user", "content": "Hello"}])
    except InputError as error:
        return str(error)
    return None
