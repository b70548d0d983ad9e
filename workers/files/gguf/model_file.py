"""Opens a model on disk, which is one GGUF file or several parts. All are checked before any weight is read."""

import mmap
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from math import inf
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.workers.files.gguf.header import TensorInfo, read_header
from treadle.workers.files.gguf.ollama import with_standard_names
from treadle.workers.protocol.errors import ModelError

_DefaultT = TypeVar("_DefaultT")
_ValueT = TypeVar("_ValueT")
# `_Required.KEY` stands for "no default was given" in the accessors. It is an enum member so that mypy can narrow it.
_Required = Enum("_Required", "KEY")
_NoDefault = Literal[_Required.KEY]

_PART_NAME = r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf"
_FLOAT32_MIN = 1e-45  # the least and the greatest magnitude, rounded outward
_FLOAT32_MAX = 3.5e38


class FileStamp(NamedTuple):
    """What the file system says of a file. While it stays the same, so do the file's bytes."""

    size_bytes: int
    inode: int
    written_ns: int  # mtime
    changed_ns: int  # ctime, which chmod or a new hard link changes too


@dataclass(frozen=True, slots=True, eq=False)
class ModelFile:
    """A model's metadata, and where its tensors are. It keeps no file open.

    The accessors raise ModelError for a key of the wrong type, and for an absent key that has no default.
    """

    path: Path  # of the first part, if the model is split
    size_bytes: int  # of all parts
    metadata: Mapping[str, Any] = field(repr=False)  # arrays of numbers are NumPy arrays, and other arrays lists
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    stamps: Mapping[Path, FileStamp | None] = field(default_factory=dict, repr=False)  # of each part, when opened

    def check_unchanged(self) -> None:
        """Raise if a part has been replaced or written to. Call it after reading weights, which are read by path."""
        for path, before in self.stamps.items():
            now = _read_stamp(path)
            # A new mode or link leaves the bytes as they were, so `changed_ns` is not compared.
            if now is None or before is None or now._replace(changed_ns=before.changed_ns) != before:
                raise ModelError(f"{path} was replaced or written to while it was being read")

    def read(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, flat and read-only. The array owns its mapping, so dropping the array frees the pages."""
        if name not in self.tensors:
            raise ModelError(f"{self.path} lacks the tensor {name}")
        tensor = self.tensors[name]
        return map_bytes(tensor.path, tensor.offset_bytes, tensor.size_bytes)

    def integer(self, key: str, default: int | _DefaultT | _NoDefault = _Required.KEY) -> int | _DefaultT:
        return self._get(key, default, "an integer", int)

    def number(self, key: str, default: float | _DefaultT | _NoDefault = _Required.KEY) -> float | _DefaultT:
        value: Any = self.metadata.get(key)
        # GGUF's numbers are float32. A product of two larger ones could overflow wherever they are used.
        if type(value) in (int, float) and (0 < abs(value) < _FLOAT32_MIN or _FLOAT32_MAX < abs(value) < inf):
            raise ModelError(f"{self.path}: the key {key} is beyond the range of float32")
        if type(value) is int:
            return float(value)
        return self._get(key, default, "a number", float)

    def text(self, key: str, default: str | _DefaultT | _NoDefault = _Required.KEY) -> str | _DefaultT:
        return self._get(key, default, "a string", str)

    def flag(self, key: str, default: bool | _DefaultT | _NoDefault = _Required.KEY) -> bool | _DefaultT:
        return self._get(key, default, "true or false", bool)

    def texts(self, key: str, default: _DefaultT | _NoDefault = _Required.KEY) -> list[str] | _DefaultT:
        value = self.metadata.get(key)
        if isinstance(value, list) and value and not isinstance(value[0], str):
            raise ModelError(f"{self.path}: the key {key} should be a list of strings")
        return self._get(key, default, "a list of strings", list)

    def numbers(self, key: str, default: _DefaultT | _NoDefault = _Required.KEY) -> NDArray[Any] | _DefaultT:
        return self._get(key, default, "a list of numbers", np.ndarray)

    def _get(
        self, key: str, default: _DefaultT | _NoDefault, description: str, value_type: type[_ValueT]
    ) -> _ValueT | _DefaultT:
        if key not in self.metadata:
            if default is _Required.KEY:
                raise ModelError(f"{self.path} lacks the key {key}")
            return default
        value = self.metadata[key]
        if type(value) is not value_type:  # exact, because a bool is an int
            raise ModelError(f"{self.path}: the key {key} should be {description}, not of type {type(value).__name__}")
        return value


def open_gguf(path: Path) -> ModelFile:
    """Open a model, given its file or any of its parts."""
    given = _open_part(path)
    num_parts = given.integer("split.count", 1)
    parts = [given] if num_parts <= 1 else _open_all_parts(given, num_parts)
    first = parts[0]
    _check_is_model(first)
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != sum(len(part.tensors) for part in parts):
        raise ModelError(f"{first.path} is damaged: two of its parts hold the same tensor")
    if num_parts > 1:
        expected = first.integer("split.tensors.count", len(tensors))
        if expected != len(tensors):
            raise ModelError(f"{first.path} should have {expected} tensors in its parts, which hold {len(tensors)}")
    stamps = {path: stamp for part in parts for path, stamp in part.stamps.items()}
    size_bytes = sum(part.size_bytes for part in parts)
    return ModelFile(first.path, size_bytes, *with_standard_names(first.metadata, tensors), stamps)


def open_projector(path: Path) -> ModelFile:
    """Open an `mmproj` file, which holds a vision tower and its projector."""
    file = _open_part(path)
    if not file.flag("clip.has_vision_encoder", False):
        raise ModelError(f"{path} is not a projector for images: such a file's name usually has mmproj in it")
    return file


def part_names(name: str) -> list[str]:
    """The file names of all of a split model's parts, given one of them. For any other name, just that name."""
    match = re.fullmatch(_PART_NAME, name)
    if not match or int(match["count"]) == 0:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in numbers]


def map_bytes(path: Path, offset_bytes: int, size_bytes: int) -> NDArray[np.uint8]:
    """A read-only view of a range of a file, on a mapping that lasts as long as the array."""
    lead_bytes = offset_bytes % mmap.ALLOCATIONGRANULARITY  # A mapping must start at a page boundary.
    try:
        with path.open("rb") as stream:
            data = mmap.mmap(
                stream.fileno(), lead_bytes + size_bytes, access=mmap.ACCESS_READ, offset=offset_bytes - lead_bytes
            )
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} can no longer be read: {error}") from None
    return np.frombuffer(data, np.uint8, offset=lead_bytes)


def _read_stamp(path: Path) -> FileStamp | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return FileStamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def _open_part(path: Path) -> ModelFile:
    stamp = _read_stamp(path)  # before the header, so that any later change shows
    header = read_header(path)
    tensors: dict[str, TensorInfo] = {}
    for tensor in header.tensors:
        if tensor.name in tensors:
            raise ModelError(f"{path} is damaged: the tensor {tensor.name} occurs twice")
        tensors[tensor.name] = tensor
    return ModelFile(path, header.file_bytes, header.metadata, tensors, {path: stamp})


def _open_all_parts(given: ModelFile, num_parts: int) -> list[ModelFile]:
    """Open the parts that lie beside a given one, and return all of them in order."""
    names = part_names(given.path.name)
    if len(names) != num_parts:
        given_number = given.integer("split.no") + 1
        other_number = 2 if given_number == 1 else 1
        raise ModelError(
            f"{given.path} is part {given_number} of {num_parts}, and NAME-{other_number:05}-of-{num_parts:05}.gguf "
            "cannot be found from its name: keep the parts side by side under their own names, and do not join them"
        )
    parts = []
    for index, name in enumerate(names):
        path = given.path.with_name(name)
        if not path.exists():
            raise ModelError(f"{path} is missing: it is part {index + 1} of the model's {num_parts}")
        part = given if path == given.path else _open_part(path)
        if (part.integer("split.no"), part.integer("split.count")) != (index, num_parts):
            raise ModelError(f"{path} is not part {index + 1} of {num_parts}, as its name says")
        parts.append(part)
    return parts


def _check_is_model(file: ModelFile) -> None:
    """Refuse the other GGUF files that are published beside models."""
    file_type = file.text("general.type", "model")
    if file_type == "adapter":
        raise ModelError(f"{file.path} is a LoRA adapter, not a model: give its base model, and this file with --lora")
    if file_type in ("mmproj", "projector", "clip-vision") or file.text("general.architecture", "") == "clip":
        raise ModelError(f"{file.path} is a multimodal projector, not a model: give it with --mmproj, beside one")
    if file_type == "imatrix":
        raise ModelError(f"{file.path} is an importance matrix for quantising, not a model")
