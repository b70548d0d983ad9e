"""A file's tensors as the transformer wants them, however the file fuses, splits or quantises them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import NamedTuple, Self

import gguf
import numpy as np

from treadle.kernels.tensors import WEIGHT_FORMATS
from treadle.workers.files.gguf.header import TensorInfo

FALLBACK_FORMAT = "Q8_0"  # for a matrix in a format that no kernel reads
TRANSPOSED_FORMAT = "F16"  # for a matrix that must be transposed, whose blocks would run the wrong way

# What Ollama bundles with a language model: towers for images and sound, their projector, and a head that drafts.
_BUNDLED_PREFIXES = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_SINGLE_EXPERT_NAME = re.compile(r"(?P<matrix>blk\.\d+\.ffn_(?:gate|up|down))\.(?P<expert>\d{1,4})\.weight")


class RowSlice(NamedTuple):
    """Of each `period` rows, the `rows` from `start`."""

    start: int
    rows: int
    period: int


@dataclass(frozen=True, slots=True)
class ModelTensor:
    """One tensor of the forward pass. It may be some rows of a tensor in the file, or several of those stacked."""

    name: str
    shape: tuple[int, ...]
    type: str  # its quantisation type in the file
    pieces: tuple[TensorInfo, ...] = field(compare=False)  # the byte ranges that hold its rows, in order
    row_slice: RowSlice | None = None  # which of the pieces' rows it has
    is_transposed: bool = False  # Its last two dimensions are the other way round in the file.

    def take_rows(self, start: int, rows: int, period: int) -> Self:
        """Return the tensor that has, of each `period` rows of this one, the `rows` from `start`."""
        *stack, own_rows, columns = self.shape
        shape = *stack, own_rows // period * rows, columns
        if not stack and period == own_rows:  # They are one range of bytes, which can be split again.
            [whole] = self.pieces
            row_bytes = whole.size_bytes // own_rows
            offset_bytes = whole.offset_bytes + start * row_bytes
            piece = replace(whole, shape=shape, offset_bytes=offset_bytes, size_bytes=rows * row_bytes)
            return replace(self, name=f"{self.name}[{start}:]", shape=shape, pieces=(piece,))
        return replace(self, shape=shape, row_slice=RowSlice(start, rows, period))

    def transposed(self) -> Self:
        *stack, rows, columns = self.shape
        return replace(self, shape=(*stack, columns, rows), is_transposed=True)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def format(self) -> str:
        """Its quantisation type in memory."""
        if self.is_transposed:
            return TRANSPOSED_FORMAT
        return self.type if self.type in WEIGHT_FORMATS else FALLBACK_FORMAT

    @property
    def needs_conversion(self) -> bool:
        return self.format != self.type

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """(rows, columns), with a stack of experts as one tall matrix."""
        return prod(self.shape[:-1]), self.shape[-1]

    @property
    def file_bytes(self) -> int:
        size_bytes = sum(piece.size_bytes for piece in self.pieces)
        return size_bytes // self.row_slice.period * self.row_slice.rows if self.row_slice else size_bytes

    @property
    def memory_bytes(self) -> int:
        """Its size in `format`, before any padding by a backend."""
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.format]]
        return self.size // block_weights * block_bytes


def arrange_tensors(stored: Mapping[str, TensorInfo]) -> dict[str, ModelTensor]:
    """Return the language model's tensors, with the experts that are stored one by one stacked.

    A tensor that is not as expected keeps its name and shape, so that `ModelSpec` refuses it.
    """
    stored = {name: info for name, info in stored.items() if not name.startswith(_BUNDLED_PREFIXES)}
    tensors = {name: ModelTensor(name, info.shape, info.type, (info,)) for name, info in stored.items()}
    single_experts: defaultdict[str, dict[int, TensorInfo]] = defaultdict(dict)  # by the name of their stack
    for name, info in stored.items():
        if match := _SINGLE_EXPERT_NAME.fullmatch(name):  # as in the first Mixtral files
            single_experts[f"{match['matrix']}_exps.weight"][int(match["expert"])] = info
    for stack_name, by_number in single_experts.items():
        pieces = tuple(by_number[number] for number in range(len(by_number)) if number in by_number)
        are_alike = len({(piece.type, piece.shape) for piece in pieces}) == 1
        if are_alike and stack_name not in stored:
            tensors[stack_name] = ModelTensor(stack_name, (len(pieces), *pieces[0].shape), pieces[0].type, pieces)
            for piece in pieces:
                del tensors[piece.name]
    return tensors


@cache
def is_loadable_matrix_type(type_name: str) -> bool:
    """Return whether a kernel reads this type, or else the gguf package can convert it."""
    if type_name in WEIGHT_FORMATS:
        return True
    if type_name not in gguf.GGMLQuantizationType.__members__:
        return False
    quant_type = gguf.GGMLQuantizationType[type_name]
    _, block_bytes = gguf.GGML_QUANT_SIZES[quant_type]
    try:
        gguf.quants.dequantize(np.zeros((1, block_bytes), np.uint8), quant_type)
    except NotImplementedError:
        return False
    return True


@dataclass(frozen=True, slots=True)
class FormatConversion:
    """A summary of the matrices that no kernel reads, which are converted as they are loaded."""

    file_types: list[str]
    memory_format: str
    file_bytes: int
    memory_bytes: int


def format_conversion(tensors: Mapping[str, ModelTensor]) -> FormatConversion | None:
    """Sum up the tensors that need conversion, if there are any."""
    converted = [tensor for tensor in tensors.values() if tensor.needs_conversion]
    if not converted:
        return None
    return FormatConversion(
        file_types=sorted({tensor.type for tensor in converted}),
        memory_format=FALLBACK_FORMAT,
        file_bytes=sum(tensor.file_bytes for tensor in converted),
        memory_bytes=sum(tensor.memory_bytes for tensor in converted),
    )


def conversion_notice(tensors: Mapping[str, ModelTensor]) -> str:
    """Say what the matrices that no kernel reads will cost, or nothing if there are none."""
    conversion = format_conversion(tensors)
    if conversion is None:
        return ""
    return (
        f"{', '.join(conversion.file_types)} weights have no kernel and are converted to "
        f"{conversion.memory_format} at each start: {conversion.file_bytes / 2**20:,.1f} MiB of the file take "
        f"{conversion.memory_bytes / 2**20:,.1f} MiB of memory"
    )
