"""A transformers checkpoint on disk: JSON settings, and weights in one or more safetensors files.

A safetensors file is the length of a JSON directory in 8 bytes, that directory, and then the tensors' data.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.gguf.model_file import map_bytes
from treadle.workers.protocol.errors import ModelError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
GENERATION_CONFIG = "generation_config.json"
MODULES = "modules.json"  # This and the next two are sentence-transformers' files.
SENTENCE_CONFIG = "sentence_bert_config.json"
SENTENCE_PROMPTS = "config_sentence_transformers.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
# Everything that a conversion reads, apart from the weights: files in subfolders by pattern, and the others by name.
SETTINGS_PATTERNS = (NAMED_TEMPLATES, "*Pooling/config.json")
SETTINGS_FILES = (
    CONFIG,
    INDEX,
    GENERATION_CONFIG,
    MODULES,
    SENTENCE_CONFIG,
    SENTENCE_PROMPTS,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_DIRECTORY_BYTES = 100 << 20
_COMPARED_ROWS = 256


@dataclass(frozen=True, slots=True)
class Weight:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """`self[start:stop]` in float32, mapping no more of the file than that."""
        dtype = np.dtype(_DTYPES[self.dtype])
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        stored = map_bytes(self.path, self.offset_bytes + start * row_bytes, (stop - start) * row_bytes).view(dtype)
        if self.dtype == "BF16":  # the upper half of a float32
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(stop - start, *self.shape[1:])

    def equals(self, other: "Weight") -> bool:
        """Whether the two have the same values."""
        if self.shape != other.shape:
            return False
        for start in range(0, self.shape[0], _COMPARED_ROWS):
            stop = min(start + _COMPARED_ROWS, self.shape[0])
            if not np.array_equal(self.rows(start, stop), other.rows(start, stop)):
                return False
        return True

    def cut(self, shape: tuple[int, ...], count: int) -> list["Weight"]:
        """The same bytes as consecutive weights of one shape."""
        step = math.prod(shape) * np.dtype(_DTYPES[self.dtype]).itemsize
        return [replace(self, shape=shape, offset_bytes=self.offset_bytes + index * step) for index in range(count)]


def settings_among(names: Iterable[str]) -> list[str]:
    """Those of a repository's files that a conversion reads, apart from the weights."""
    patterns = (*SETTINGS_FILES, *SETTINGS_PATTERNS)
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def read_json(path: Path) -> Any:
    """A JSON file's value, or an empty object if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON file's object, which is empty if there is no such file."""
    settings = read_json(path)
    if not isinstance(settings, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return settings


def weight_names(folder: Path) -> list[str]:
    """The files that should hold the weights."""
    # As in transformers, a single file wins over an index, which an earlier save may have left.
    if (folder / WEIGHTS).is_file() or not (index := read_settings(folder / INDEX)):
        return [WEIGHTS]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(type(name) is str and "/" not in name for name in shards.values()):
        raise ModelError(f"{folder / INDEX} should map each weight to a file beside it")
    return sorted(set(shards.values()))


def read_weights(folder: Path) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name in weight_names(folder):
        try:
            weights |= _read_directory(folder / name)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ModelError(f"{folder / name} is malformed: {type(error).__name__}: {error}") from error
    return weights


def own_precision(folder: Path) -> str:
    """The smallest of F16, BF16 and F32 that holds all of the checkpoint's matrices exactly."""
    weights = read_weights(folder).items()
    # Vectors and experts' routers are stored as F32 whatever is chosen.
    dtypes = {weight.dtype for name, weight in weights if len(weight.shape) > 1 and not name.endswith(".gate.weight")}
    return dtypes.pop() if len(dtypes) == 1 else "F32"


def _read_directory(path: Path) -> dict[str, Weight]:
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    with path.open("rb") as stream:
        lead = stream.read(8)
        if lead == b"version ":
            raise ModelError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        length = int.from_bytes(lead, "little")
        try:
            directory = json.loads(stream.read(min(length, _MAX_DIRECTORY_BYTES)))
        except (ValueError, RecursionError):
            raise ModelError(f"{path} is cut short or is not a safetensors file") from None
    directory.pop("__metadata__", None)
    weights, needed_bytes = {}, 0
    for name, entry in directory.items():
        dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if dtype not in _DTYPES:
            raise ModelError(f"{path} stores {name!r} as {dtype!r}; only F32, F16 and BF16 can be converted")
        if start < 0 or stop - start != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
            raise ModelError(f"{path} is damaged: the size of {name!r} does not match its shape")
        weights[name] = Weight(path, dtype, shape, 8 + length + start)
        needed_bytes = max(needed_bytes, 8 + length + stop)
    if needed_bytes > (size := path.stat().st_size):
        raise ModelError(f"{path} is cut short: it should have {needed_bytes:,} bytes and has {size:,}")
    return weights
