"""A model on disk: one GGUF file or a split set, checked whole before any weight is read."""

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
from treadle.workers.protocol.errors import ModelError

__all__ = ["FileStamp", "ModelFile", "TensorInfo", "map_bytes", "open_gguf", "part_names"]

T = TypeVar("T")
V = TypeVar("V")
_Required = Enum("_Required", "KEY")
_NoDefault = Literal[_Required.KEY]
_PART = r"(.*)-(\d{5})-of-(\d{5})\.gguf"


class FileStamp(NamedTuple):
    """What the file system says of a file. While it stays the same, so do the file's bytes."""

    size_bytes: int
    inode: int
    written_ns: int
    changed_ns: int  # which a new mode or link moves too


@dataclass(frozen=True, slots=True, eq=False)
class ModelFile:
    """The accessors raise ModelError for a key of the wrong type, and for an absent key that has no default."""

    path: Path  # the first part of a split set
    size_bytes: int  # of all parts
    metadata: Mapping[str, Any] = field(repr=False)  # arrays of numbers are NumPy arrays, and other arrays lists
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    stamps: Mapping[Path, FileStamp | None] = field(default_factory=dict, repr=False)  # of each part, when opened

    def check_unchanged(self) -> None:
        """Raises if a part has been replaced or written to. Call it after reading weights, which are read by path."""
        for path, before in self.stamps.items():
            now = _stamp(path)
            if not (now and before) or now._replace(changed_ns=before.changed_ns) != before:
                raise ModelError(f"{path} was replaced or written to while it was being read")

    def read(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, flat and read-only. The mapping is the array's own, so dropping it frees the pages."""
        if name not in self.tensors:
            raise ModelError(f"{self.path} lacks the tensor {name}")
        tensor = self.tensors[name]
        return map_bytes(tensor.path, tensor.offset_bytes, tensor.size_bytes)

    def integer(self, key: str, default: int | T | _NoDefault = _Required.KEY) -> int | T:
        return self._get(key, default, "an integer", int)

    def number(self, key: str, default: float | T | _NoDefault = _Required.KEY) -> float | T:
        value: Any = self.metadata.get(key)
        # GGUF's numbers are float32. A product of two larger ones could overflow wherever they are used.
        if type(value) in (int, float) and (0 < abs(value) < 1e-45 or 3.5e38 < abs(value) < inf):
            raise ModelError(f"{self.path}: the key {key} is beyond the range of float32")
        if type(value) is int:
            return float(value)
        return self._get(key, default, "a number", float)

    def text(self, key: str, default: str | T | _NoDefault = _Required.KEY) -> str | T:
        return self._get(key, default, "a string", str)

    def flag(self, key: str, default: bool | T | _NoDefault = _Required.KEY) -> bool | T:
        return self._get(key, default, "true or false", bool)

    def texts(self, key: str, default: T | _NoDefault = _Required.KEY) -> list[str] | T:
        value = self.metadata.get(key)
        if isinstance(value, list) and value and not isinstance(value[0], str):
            raise ModelError(f"{self.path}: the key {key} should be a list of strings")
        return self._get(key, default, "a list of strings", list)

    def numbers(self, key: str, default: T | _NoDefault = _Required.KEY) -> NDArray[Any] | T:
        return self._get(key, default, "a list of numbers", np.ndarray)

    def _get(self, key: str, default: T | _NoDefault, wanted: str, kind: type[V]) -> V | T:
        if key not in self.metadata:
            if default is _Required.KEY:
                raise ModelError(f"{self.path} lacks the key {key}")
            return default
        value = self.metadata[key]
        if type(value) is not kind:  # exact, because a bool is an int
            raise ModelError(f"{self.path}: the key {key} should be {wanted}, not of type {type(value).__name__}")
        return value


def open_gguf(path: Path) -> ModelFile:
    """Open a model, given its file or any of its parts."""
    given = _open_part(path)
    count = given.integer("split.count", 1)
    parts = [given] if count <= 1 else _open_parts(given, count)
    first = parts[0]
    _check_is_model(first)
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != sum(len(part.tensors) for part in parts):
        raise ModelError(f"{first.path} is damaged: two of its parts hold the same tensor")
    if count > 1 and (expected := first.integer("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(f"{first.path} should have {expected} tensors in its parts, which hold {len(tensors)}")
    stamps = {path: stamp for part in parts for path, stamp in part.stamps.items()}
    return ModelFile(first.path, sum(part.size_bytes for part in parts), first.metadata, tensors, stamps)


def part_names(name: str) -> list[str]:
    """The names of every part of the set that a file's name belongs to: itself alone, if it is not a part's name."""
    if not (match := re.fullmatch(_PART, name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def map_bytes(path: Path, offset_bytes: int, size_bytes: int) -> NDArray[np.uint8]:
    """A read-only view of a range of a file, on a mapping that lasts as long as the array."""
    lead = offset_bytes % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb") as stream:
            data = mmap.mmap(stream.fileno(), lead + size_bytes, access=mmap.ACCESS_READ, offset=offset_bytes - lead)
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} can no longer be read: {error}") from None
    return np.frombuffer(data, np.uint8, offset=lead)


def _stamp(path: Path) -> FileStamp | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return FileStamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def _open_part(path: Path) -> ModelFile:
    stamp = _stamp(path)  # before the header, so that any later change shows
    header = read_header(path)
    tensors: dict[str, TensorInfo] = {}
    for tensor in header.tensors:
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"{path} is damaged: the tensor {tensor.name} occurs twice")
    return ModelFile(path, header.size_bytes, header.metadata, tensors, {path: stamp})


def _open_parts(given: ModelFile, count: int) -> list[ModelFile]:
    names = part_names(given.path.name)
    if len(names) != count:
        own = given.integer("split.no") + 1
        raise ModelError(
            f"{given.path} is part {own} of {count}, and NAME-{2 if own == 1 else 1:05}-of-{count:05}.gguf cannot be "
            "found from its name: keep the parts side by side under their own names, and do not join them"
        )
    parts = []
    for index, name in enumerate(names):
        path = given.path.with_name(name)
        if not path.exists():
            raise ModelError(f"{path} is missing: it is part {index + 1} of the model's {count}")
        part = given if path == given.path else _open_part(path)
        if (part.integer("split.no"), part.integer("split.count")) != (index, count):
            raise ModelError(f"{path} is not part {index + 1} of {count}, as its name says")
        parts.append(part)
    return parts


def _check_is_model(file: ModelFile) -> None:
    kind = file.text("general.type", "model")
    if kind == "adapter":
        raise ModelError(f"{file.path} is a LoRA adapter, not a model: merge it into its base model first")
    if kind in ("mmproj", "projector", "clip-vision") or file.text("general.architecture", "") == "clip":
        raise ModelError(f"{file.path} is a multimodal projector, not a model: give the language model beside it")
    if kind == "imatrix":
        raise ModelError(f"{file.path} is an importance matrix for quantising, not a model")
