"""A file's tensors as the transformer wants them, however the file fuses, splits or quantises them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import prod

import gguf
import numpy as np

from treadle.kernels.backend import FORMATS
from treadle.workers.files.gguf.header import TensorInfo

FALLBACK = "Q8_0"  # for a matrix in a format that no kernel reads

_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,4})\.weight")


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    pieces: tuple[TensorInfo, ...]  # ranges of files, of one type, that hold its rows in order

    @property
    def type(self) -> str:
        return self.pieces[0].type

    @property
    def format(self) -> str:
        """In memory."""
        return self.type if self.type in FORMATS else FALLBACK

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return prod(self.shape[:-1]), self.shape[-1]

    @property
    def file_bytes(self) -> int:
        return sum(piece.size_bytes for piece in self.pieces)

    @property
    def format_bytes(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.format]]
        return prod(self.shape) // block_weights * block_bytes


def arrange(stored: Mapping[str, TensorInfo]) -> dict[str, Tensor]:
    """Whatever is not as expected keeps its name and shape, for `ModelSpec` to refuse."""
    tensors = {name: Tensor(info.shape, (info,)) for name, info in stored.items()}
    experts: defaultdict[str, dict[int, TensorInfo]] = defaultdict(dict)
    for name, info in stored.items():
        if match := _ONE_EXPERT.fullmatch(name):  # as in the first Mixtral files
            experts[f"{match[1]}_exps.weight"][int(match[2])] = info
        elif name.endswith(".ffn_up.weight"):
            tensors |= _unfused(stored, name.removesuffix("up.weight"))
    for name, numbered in experts.items():
        pieces = tuple(numbered[number] for number in range(len(numbered)) if number in numbered)
        if name not in stored and len({(each.type, each.shape) for each in pieces}) == 1:
            tensors[name] = Tensor((len(pieces), *pieces[0].shape), pieces)
            for piece in pieces:
                del tensors[piece.name]
    return tensors


def _unfused(stored: Mapping[str, TensorInfo], prefix: str) -> dict[str, Tensor]:
    """Phi-3 keeps the gate's rows, and then the up matrix's, in one tensor."""
    fused, down = stored[f"{prefix}up.weight"], stored.get(f"{prefix}down.weight")
    if f"{prefix}gate.weight" in stored or not down or fused.shape != (2 * down.shape[-1], down.shape[0]):
        return {}
    half = replace(fused, shape=(fused.shape[0] // 2, fused.shape[1]), size_bytes=fused.size_bytes // 2)
    halves = {"gate": half, "up": replace(half, offset_bytes=half.offset_bytes + half.size_bytes)}
    return {f"{prefix}{name}.weight": Tensor(half.shape, (info,)) for name, info in halves.items()}


@cache
def is_loadable(type: str) -> bool:
    """As a matrix."""
    if type in FORMATS:
        return True
    if type not in gguf.GGMLQuantizationType.__members__:
        return False
    kind = gguf.GGMLQuantizationType[type]
    try:
        gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def conversion_notice(tensors: Mapping[str, Tensor]) -> str:
    """What the matrices that no kernel reads will cost, or nothing if there are none."""
    converted = [tensor for tensor in tensors.values() if tensor.format != tensor.type]
    if not converted:
        return ""
    before, after = sum(each.file_bytes for each in converted), sum(each.format_bytes for each in converted)
    return (
        f"{', '.join(sorted({each.type for each in converted}))} weights have no kernel and are converted to "
        f"{FALLBACK} at each start: {before / 2**20:,.1f} MiB of the file take {after / 2**20:,.1f} MiB of memory"
    )
