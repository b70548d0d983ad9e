"""The bytes of one GGUF file's header.

Layout, little-endian: "GGUF", version, tensor count, key count, the keys with their values, the tensor directory,
padding up to the alignment, and then the tensors' data.

The file is untrusted, so every count is checked before it is believed. The gguf package's reader checks none, and
takes many seconds over a large vocabulary.
"""

import math
import mmap
import os
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.workers.protocol.errors import ModelError

# Number in the file: (name, values in a block, bytes in a block).
TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}
# Rearranged for one kind of processor, and since withdrawn from the format. Many repositories still offer them.
_WITHDRAWN_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}

# Metadata value types, as codes that struct and NumPy both understand.
_SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
_STRING, _ARRAY = 8, 9

# A damaged count can fit inside a file of many gigabytes. These are far above any real model's needs.
_MAX_HEADER_BYTES = 128 << 20
_MAX_ITEMS = 1 << 22
_MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    type: str  # "F16", "Q4_K"
    shape: tuple[int, ...]  # in values, in NumPy's order: rows, then columns
    size_bytes: int
    path: Path  # the part that holds it
    offset_bytes: int  # from the start of that part


@dataclass(frozen=True, slots=True)
class Header:
    size_bytes: int  # of the whole file
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def read_header(path: Path, *, keys_only: bool = False) -> Header:
    """Parse one file, and check that all of its tensors lie inside it. With `keys_only`, it lists none."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'a device or pipe'}, not a GGUF file")
        with path.open("rb") as stream:
            _check_magic(path, stream.read(64))
            with mmap.mmap(stream.fileno(), os.fstat(stream.fileno()).st_size, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header(keys_only)
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        cause = "is empty"
    elif start.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the model: run `git lfs pull`, or download the file itself"
    elif start[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
        cause = "is in the old GGML format, which GGUF replaced: get a GGUF copy of the model"
    elif start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        cause = "is a web page, not the model: download the file that the page links to"
    elif start[8:10] == b'{"':
        cause = "is a safetensors file: give the folder that holds it, which will be converted"
    else:
        cause = f"is not a GGUF file: it starts with {start[:4]!r}"
    raise ModelError(f"{path} {cause}")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = 4
        self._end = min(len(data), _MAX_HEADER_BYTES)
        self._items_left = _MAX_ITEMS

    def header(self, keys_only: bool) -> Header:
        version = self._scalar("<I")
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise ModelError(f"{self._path} is a big-endian GGUF file; only little-endian ones are supported")
        if version not in (2, 3):
            raise ModelError(f"{self._path} has GGUF version {version}; only 2 and 3 are supported")
        tensor_count, key_count = self._count("tensors", 24), self._count("keys", 13)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._string()
            if key in metadata:
                raise self._damaged(f"the key {key[:80]!r} occurs twice")
            metadata[key] = self._value(self._scalar("<I"), 0)
        if keys_only:
            return Header(len(self._data), metadata, [])
        entries = [self._entry() for _ in range(tensor_count)]
        return Header(len(self._data), metadata, self._place(entries, metadata.get("general.alignment", 32)))

    def _entry(self) -> tuple[int, str, str, tuple[int, ...], int]:
        name, rank = self._string(), self._scalar("<I")
        if not (name.isprintable() and 0 < len(name) <= 256):
            raise self._damaged(f"a tensor is named {name[:80]!r}")
        if not 1 <= rank <= 4:
            raise self._damaged(f"the tensor {name} has {rank} dimensions")
        shape = tuple(reversed([self._scalar("<Q") for _ in range(rank)]))
        number, offset = self._scalar("<I"), self._scalar("<Q")
        if number in _WITHDRAWN_TYPES:
            raise ModelError(f"{self._path} is in the withdrawn type {_WITHDRAWN_TYPES[number]}: get its Q4_0 file")
        if number not in TENSOR_TYPES:
            raise ModelError(f"{self._path} stores the tensor {name} in the unknown type {number}")
        kind, block_values, block_bytes = TENSOR_TYPES[number]
        if 0 in shape or shape[-1] % block_values:
            raise self._damaged(f"the tensor {name} has the shape {shape}, which {kind} cannot hold")
        return offset, name, kind, shape, math.prod(shape) // block_values * block_bytes

    def _place(self, entries: list[tuple[int, str, str, tuple[int, ...], int]], alignment: object) -> list[TensorInfo]:
        if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
            raise self._damaged("general.alignment is not a power of two")
        start, end = self._at + -self._at % alignment, 0
        for offset, name, _, _, size in sorted(entries):
            if offset < end or offset % alignment:
                raise self._damaged(f"the tensor {name} is misaligned or overlaps another")
            end = offset + size
        if entries and start + end > len(self._data):
            raise self._cut(f"{start + end:,}")
        return [TensorInfo(name, kind, shape, size, self._path, start + at) for at, name, kind, shape, size in entries]

    def _value(self, kind: int, depth: int) -> Any:
        if kind in _SCALARS:
            return self._scalar(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise self._damaged(f"a value has the unknown type {kind}")
        if depth == _MAX_DEPTH:
            raise self._damaged(f"arrays are nested more than {_MAX_DEPTH} deep")
        inner = self._scalar("<I")
        if inner in _SCALARS:
            dtype = np.dtype(_SCALARS[inner])
            return np.frombuffer(self._take(self._count("numbers", dtype.itemsize) * dtype.itemsize), dtype)
        if inner == _STRING:
            return self._strings(self._count("strings", 8))
        return [self._value(inner, depth + 1) for _ in range(self._count("arrays", 12))]

    def _strings(self, count: int) -> list[str]:
        """`_string` in a tight loop, since a vocabulary has hundreds of thousands."""
        data, at, end, unpack = self._data, self._at, self._end, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if start > end or (at := start + unpack(data, at)[0]) > end:
                raise self._overrun(max(at, start))
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _string(self) -> str:
        return self._take(self._scalar("<Q")).decode("utf-8", "replace")

    def _count(self, what: str, least_bytes_each: int) -> int:
        count: int = self._scalar("<Q")
        if (least := self._at + count * least_bytes_each) > len(self._data):
            raise ModelError(
                f"{self._path} is cut short or damaged: its header lists {count:,} {what}, "
                f"which need at least {least:,} bytes, and the file has {len(self._data):,}"
            )
        self._items_left -= count
        if self._items_left < 0:
            raise self._damaged(f"its header lists {count:,} {what}, which is more than any model has")
        return count

    def _scalar(self, code: str) -> Any:
        return struct.unpack(code, self._take(struct.calcsize(code)))[0]

    def _take(self, size_bytes: int) -> bytes:
        start, self._at = self._at, self._at + size_bytes
        if self._at > self._end:
            raise self._overrun(self._at)
        return self._data[start : self._at]

    def _overrun(self, needed_bytes: int) -> ModelError:
        if needed_bytes > _MAX_HEADER_BYTES:
            return self._damaged(f"its header claims to take {needed_bytes:,} bytes")
        return self._cut(f"at least {needed_bytes:,}")

    def _cut(self, expected: str) -> ModelError:
        return ModelError(
            f"{self._path} is cut short: it should have {expected} bytes and has {len(self._data):,}; download it again"
        )

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}")
