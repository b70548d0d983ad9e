"""What a GGUF file is, and whether it can be served. A file that cannot be is described as far as it can be read."""

from collections import Counter
from contextlib import suppress
from math import isfinite, prod
from pathlib import Path
from typing import Any

from treadle.workers.files.gguf.header import read_header
from treadle.workers.files.gguf.model_file import ModelFile, open_gguf, part_names
from treadle.workers.files.gguf.overrides import Overrides, apply_overrides, idle_overrides
from treadle.workers.files.gguf.sampling_defaults import sampling_defaults
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import arrange
from treadle.workers.protocol.errors import InputError, ModelError
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.tokenizer import Tokenizer


def describe(path: Path, overrides: Overrides = ()) -> dict[str, Any]:
    """JSON, in which None is what the file does not say. It makes the checks of a start, and reads no weight."""
    file, spec, tokenizer, problems = ModelFile(path, 0, {}, {}), None, None, []
    try:
        file = apply_overrides(open_gguf(path), overrides)
    except ModelError as error:
        problems.append(str(error))
        for part in (path, path.parent / part_names(path.name)[0]):  # Only the first part has the model's keys.
            with suppress(ModelError):
                file = ModelFile(path, 0, read_header(part, keys_only=True).metadata, {})
    else:
        try:
            spec = ModelSpec.from_file(file)
        except ModelError as error:
            problems.append(str(error))
        try:
            tokenizer = Tokenizer.from_file(file)
            sampling_defaults(file)
        except ModelError as error:
            problems.append(str(error))
    template_problem = tokenizer and _template_problem(file, tokenizer)
    warnings = [] if problems else idle_overrides(file)  # before anything else reads the keys

    def stated(key: str, kind: Any = int) -> Any:
        value: Any = file.metadata.get(key)
        return value if type(value) is kind and (kind is not float or isfinite(value)) else None

    own = stated("general.architecture", str)
    tokens = stated("tokenizer.ggml.tokens", list)
    formats = _formats(file)
    is_split = (stated("split.count") or 1) > 1
    return {
        "servable": not problems,
        "problems": list(dict.fromkeys(problems)),
        "warnings": warnings,
        "path": str(file.path),
        "parts": part_names(file.path.name) if is_split else [file.path.name],
        "bytes": file.size_bytes or None,
        "name": stated("general.name", str),
        "architecture": own,
        "parameters": sum(each["parameters"] for each in formats) or None,
        "layers": stated(f"{own}.block_count"),
        "width": stated(f"{own}.embedding_length"),
        "heads": stated(f"{own}.attention.head_count"),
        "kv_heads": stated(f"{own}.attention.head_count_kv") or stated(f"{own}.attention.head_count"),
        "experts": stated(f"{own}.expert_count") or None,
        "experts_used": stated(f"{own}.expert_used_count") or None,
        "context_tokens": spec.context_tokens if spec else stated(f"{own}.context_length"),
        "window_tokens": (
            max(map(spec.window, range(spec.layers))) if spec else stated(f"{own}.attention.sliding_window")
        )
        or None,
        "formats": formats,
        "conversion": spec and _conversion(file),
        "rope": {
            "freq_base": spec.rope.freq_base if spec else stated(f"{own}.rope.freq_base", float),
            "scaling": spec.rope.scaling if spec else stated(f"{own}.rope.scaling.type", str),
            "factor": 1 / spec.rope.freq_scale if spec else stated(f"{own}.rope.scaling.factor", float),
            "factor_tensors": [name for name in file.tensors if name.startswith("rope_")],
        },
        "tokenizer": {
            "model": stated("tokenizer.ggml.model", str),
            "pre": stated("tokenizer.ggml.pre", str),
            "tokens": tokens and len(tokens),
            "end_tokens": tokenizer and [tokenizer.decode([id]) for id in sorted(tokenizer.vocabulary.end_tokens)],
        },
        "chat_template": {
            "source": stated("tokenizer.chat_template", str),
            "problem": template_problem,
        },
    }


def _formats(file: ModelFile) -> list[dict[str, Any]]:
    parameters: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        parameters[tensor.type] += prod(tensor.shape)
        sizes[tensor.type] += tensor.size_bytes
    return [
        {
            "type": name,
            "parameters": count,
            "share": count / parameters.total(),
            "bytes": sizes[name],
        }
        for name, count in parameters.most_common()
    ]


def _conversion(file: ModelFile) -> dict[str, Any] | None:
    """The matrices that no kernel reads."""
    if not (converted := [tensor for tensor in arrange(file.tensors).values() if tensor.format != tensor.type]):
        return None
    return {
        "from": sorted({each.type for each in converted}),
        "to": converted[0].format,
        "file_bytes": sum(each.file_bytes for each in converted),
        "memory_bytes": sum(each.format_bytes for each in converted),
    }


def _template_problem(file: ModelFile, tokenizer: Tokenizer) -> str | None:
    try:
        if template := ChatTemplate.from_file(file, tokenizer):
            template.render([{"role": "user", "content": "Hello"}])
    except InputError as error:
        return str(error)
    return None
