"""Parses the header of one GGUF file: its metadata, and where its tensors are.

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
from typing import Any, NamedTuple

import numpy as np

from treadle.workers.protocol.errors import ModelError


class GgmlType(NamedTuple):
    """How a tensor's values are stored: in blocks of a fixed size."""

    name: str
    block_values: int
    block_bytes: int


# By the type's number in the file. A test checks these against `gguf.GGML_QUANT_SIZES`, which is not used here because
# every worker reads a header as it starts, and the gguf package is slow to import.
TENSOR_TYPES = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    2: GgmlType("Q4_0", 32, 18),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22),
    7: GgmlType("Q5_1", 32, 24),
    8: GgmlType("Q8_0", 32, 34),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144),
    13: GgmlType("Q5_K", 256, 176),
    14: GgmlType("Q6_K", 256, 210),
    15: GgmlType("Q8_K", 256, 292),
    16: GgmlType("IQ2_XXS", 256, 66),
    17: GgmlType("IQ2_XS", 256, 74),
    18: GgmlType("IQ3_XXS", 256, 98),
    19: GgmlType("IQ1_S", 256, 50),
    20: GgmlType("IQ4_NL", 32, 18),
    21: GgmlType("IQ3_S", 256, 110),
    22: GgmlType("IQ2_S", 256, 82),
    23: GgmlType("IQ4_XS", 256, 136),
    24: GgmlType("I8", 1, 1),
    25: GgmlType("I16", 1, 2),
    26: GgmlType("I32", 1, 4),
    27: GgmlType("I64", 1, 8),
    28: GgmlType("F64", 1, 8),
    29: GgmlType("IQ1_M", 256, 56),
    30: GgmlType("BF16", 1, 2),
    34: GgmlType("TQ1_0", 256, 54),
    35: GgmlType("TQ2_0", 256, 66),
    39: GgmlType("MXFP4", 32, 17),
    40: GgmlType("NVFP4", 64, 36),
    41: GgmlType("Q1_0", 128, 18),
}
# Types rearranged for one kind of processor, and since withdrawn from GGUF. Many repositories still offer them.
_WITHDRAWN_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}

# The types of metadata values, by their number in the file. A scalar's is a format that struct and NumPy both know.
_SCALAR_FORMATS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
_STRING_TYPE = 8
_ARRAY_TYPE = 9

_MAGIC = b"GGUF"
_UINT32 = "<I"
_UINT64 = "<Q"
_BIG_ENDIAN_VERSIONS = (1 << 24, 2 << 24, 3 << 24)  # versions 1 to 3, with their bytes reversed
_DEFAULT_ALIGNMENT_BYTES = 32

# A damaged count can fit inside a file of many gigabytes. These limits are far above any real model's needs.
_MAX_HEADER_BYTES = 128 << 20
_MAX_ITEMS = 1 << 22
_MAX_ARRAY_DEPTH = 8


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What a tensor holds, and where its bytes are."""

    name: str
    type: str  # "F16", "Q4_K"
    shape: tuple[int, ...]  # in values, in NumPy's order: rows, then columns
    size_bytes: int
    path: Path  # of the file that holds it, which may be one part of a split model
    offset_bytes: int  # from the start of that file


@dataclass(frozen=True, slots=True)
class GgufHeader:
    """What one file's header says."""

    file_bytes: int  # the size of the whole file
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


class _CutShortError(ModelError):
    """The header needs more bytes than there are."""


class _DirectoryEntry(NamedTuple):
    """A tensor as the directory lists it. Entries sort by their position."""

    data_offset_bytes: int  # from the start of the tensors' data, which is known only once the directory has been read
    name: str
    type: str
    shape: tuple[int, ...]
    size_bytes: int


def read_header(path: Path, *, keys_only: bool = False) -> GgufHeader:
    """Parse one file, and check that all of its tensors lie inside it. With `keys_only`, no tensors are read."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'a device or pipe'}, not a GGUF file")
        with path.open("rb") as stream:
            _check_magic(path, stream.read(64))
            with mmap.mmap(stream.fileno(), os.fstat(stream.fileno()).st_size, access=mmap.ACCESS_READ) as data:
                return _HeaderParser(path, data).parse(keys_only)
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def holds_gguf_header(start: bytes) -> bool:
    """Whether a file's first bytes are enough to parse its header, or to see that it has none that can be parsed."""
    if not start.startswith(_MAGIC) or len(start) >= _MAX_HEADER_BYTES:
        return True
    try:
        _HeaderParser(Path(), start).parse_directory()
    except _CutShortError:
        return False
    except ModelError:
        return True
    return True


def _check_magic(path: Path, start: bytes) -> None:
    """Refuse a file that does not start as GGUF does, and say what it is instead."""
    if start.startswith(_MAGIC):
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


class _HeaderParser:
    """Reads a header from front to back, starting after the magic."""

    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self._path = path
        self._data = data
        self._position = len(_MAGIC)
        self._limit = min(len(data), _MAX_HEADER_BYTES)  # the header may not reach past it
        self._items_left = _MAX_ITEMS

    def parse(self, keys_only: bool) -> GgufHeader:
        metadata, entries = self.parse_directory(keys_only)
        if keys_only:
            return GgufHeader(len(self._data), metadata, [])
        tensors = self._locate_tensors(entries, metadata.get("general.alignment", _DEFAULT_ALIGNMENT_BYTES))
        return GgufHeader(len(self._data), metadata, tensors)

    def parse_directory(self, keys_only: bool = False) -> tuple[dict[str, Any], list[_DirectoryEntry]]:
        """Read the metadata and the tensor directory, which need none of the bytes that follow them."""
        self._check_version()
        num_tensors = self._read_count("tensors", min_item_bytes=24)
        num_keys = self._read_count("keys", min_item_bytes=13)
        metadata = self._read_metadata(num_keys)
        if keys_only:
            return metadata, []
        return metadata, [self._read_directory_entry() for _ in range(num_tensors)]

    def _check_version(self) -> None:
        version = self._read_scalar(_UINT32)
        if version in _BIG_ENDIAN_VERSIONS:
            raise ModelError(f"{self._path} is a big-endian GGUF file; only little-endian ones are supported")
        if version not in (2, 3):
            raise ModelError(f"{self._path} has GGUF version {version}; only 2 and 3 are supported")

    def _read_metadata(self, num_keys: int) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = self._read_string()
            if key in metadata:
                raise self._damaged_error(f"the key {key[:80]!r} occurs twice")
            value_type = self._read_scalar(_UINT32)
            metadata[key] = self._read_value(value_type, depth=0)
        return metadata

    def _read_directory_entry(self) -> _DirectoryEntry:
        name = self._read_string()
        rank = self._read_scalar(_UINT32)
        if not (name.isprintable() and 0 < len(name) <= 256):
            raise self._damaged_error(f"a tensor is named {name[:80]!r}")
        if not 1 <= rank <= 4:
            raise self._damaged_error(f"the tensor {name} has {rank} dimensions")
        shape = tuple(reversed([self._read_scalar(_UINT64) for _ in range(rank)]))  # the file lists columns first
        type_number = self._read_scalar(_UINT32)
        data_offset_bytes = self._read_scalar(_UINT64)
        if type_number in _WITHDRAWN_TYPES:
            raise ModelError(
                f"{self._path} is in the withdrawn type {_WITHDRAWN_TYPES[type_number]}: get its Q4_0 file"
            )
        if type_number not in TENSOR_TYPES:
            raise ModelError(f"{self._path} stores the tensor {name} in the unknown type {type_number}")
        ggml_type = TENSOR_TYPES[type_number]
        if 0 in shape or shape[-1] % ggml_type.block_values != 0:
            raise self._damaged_error(f"the tensor {name} has the shape {shape}, which {ggml_type.name} cannot hold")
        size_bytes = math.prod(shape) // ggml_type.block_values * ggml_type.block_bytes
        return _DirectoryEntry(data_offset_bytes, name, ggml_type.name, shape, size_bytes)

    def _locate_tensors(self, entries: list[_DirectoryEntry], alignment: object) -> list[TensorInfo]:
        """Give each tensor its offset in the file, and check that all are aligned, do not overlap, and fit in it."""
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise self._damaged_error("general.alignment is not a power of two")
        padding_bytes = -self._position % alignment
        data_start = self._position + padding_bytes
        data_bytes = 0
        for entry in sorted(entries):
            if entry.data_offset_bytes < data_bytes or entry.data_offset_bytes % alignment != 0:
                raise self._damaged_error(f"the tensor {entry.name} is misaligned or overlaps another")
            data_bytes = entry.data_offset_bytes + entry.size_bytes
        if entries and data_start + data_bytes > len(self._data):
            raise self._truncated_error(f"{data_start + data_bytes:,}")
        return [
            TensorInfo(
                entry.name, entry.type, entry.shape, entry.size_bytes, self._path, data_start + entry.data_offset_bytes
            )
            for entry in entries
        ]

    def _read_value(self, value_type: int, depth: int) -> Any:
        """Read a metadata value that lies inside `depth` arrays."""
        if value_type in _SCALAR_FORMATS:
            return self._read_scalar(_SCALAR_FORMATS[value_type])
        if value_type == _STRING_TYPE:
            return self._read_string()
        if value_type == _ARRAY_TYPE:
            return self._read_array(depth)
        raise self._damaged_error(f"a value has the unknown type {value_type}")

    def _read_array(self, depth: int) -> Any:
        """Read an array: as a NumPy array if it holds numbers, and else as a list."""
        if depth == _MAX_ARRAY_DEPTH:
            raise self._damaged_error(f"arrays are nested more than {_MAX_ARRAY_DEPTH} deep")
        item_type = self._read_scalar(_UINT32)
        if item_type in _SCALAR_FORMATS:
            dtype = np.dtype(_SCALAR_FORMATS[item_type])
            count = self._read_count("numbers", min_item_bytes=dtype.itemsize)
            return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype)
        if item_type == _STRING_TYPE:
            return self._read_strings(self._read_count("strings", min_item_bytes=8))
        count = self._read_count("arrays", min_item_bytes=12)
        return [self._read_value(item_type, depth + 1) for _ in range(count)]

    def _read_strings(self, count: int) -> list[str]:
        """`_read_string` in a tight loop over local variables, since a vocabulary has hundreds of thousands."""
        data = self._data
        position = self._position
        limit = self._limit
        unpack_length = struct.Struct(_UINT64).unpack_from
        strings = []
        for _ in range(count):
            start = position + 8  # after the length
            if start > limit:
                raise self._overrun_error(start)
            position = start + unpack_length(data, position)[0]
            if position > limit:
                raise self._overrun_error(position)
            strings.append(data[start:position].decode("utf-8", "replace"))
        self._position = position
        return strings

    def _read_string(self) -> str:
        size_bytes = self._read_scalar(_UINT64)
        return self._read_bytes(size_bytes).decode("utf-8", "replace")

    def _read_count(self, plural_noun: str, min_item_bytes: int) -> int:
        """Read how many items follow, and check that the file could hold them."""
        count: int = self._read_scalar(_UINT64)
        needed_bytes = self._position + count * min_item_bytes
        if needed_bytes > len(self._data):
            raise _CutShortError(
                f"{self._path} is cut short or damaged: its header lists {count:,} {plural_noun}, "
                f"which need at least {needed_bytes:,} bytes, and the file has {len(self._data):,}"
            )
        self._items_left -= count
        if self._items_left < 0:
            raise self._damaged_error(f"its header lists {count:,} {plural_noun}, which is more than any model has")
        return count

    def _read_scalar(self, struct_format: str) -> Any:
        return struct.unpack(struct_format, self._read_bytes(struct.calcsize(struct_format)))[0]

    def _read_bytes(self, size_bytes: int) -> bytes:
        start = self._position
        self._position += size_bytes
        if self._position > self._limit:
            raise self._overrun_error(self._position)
        return self._data[start : self._position]

    def _overrun_error(self, needed_bytes: int) -> ModelError:
        if needed_bytes > _MAX_HEADER_BYTES:
            return self._damaged_error(f"its header claims to take {needed_bytes:,} bytes")
        return self._truncated_error(f"at least {needed_bytes:,}")

    def _truncated_error(self, expected: str) -> ModelError:
        return _CutShortError(
            f"{self._path} is cut short: it should have {expected} bytes and has {len(self._data):,}; download it again"
        )

    def _damaged_error(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}")
