"""Finds the tensors that one pipeline stage loads, so that its node need fetch no others."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.models.blocks.block import instances_in
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import ModelTensor


def stage_tensors(spec: ModelSpec, layers: range) -> list[ModelTensor]:
    """Return each tensor of these layers once. The model's last layer brings its draft's and its vision tower's."""
    parts: list[object] = [spec.layers[index].declarations for index in layers]
    parts += spec.rope_factor_tensors.values()
    if layers.stop == spec.num_layers:
        parts += spec.yes_no_rows
        if spec.draft:
            parts += stage_tensors(spec.draft, range(spec.draft.num_layers))
        parts.append(spec.vision)
    # A draft's tensors may have the same names as the model's.
    return list({(tensor, tensor.pieces): tensor for tensor in instances_in(tuple(parts), ModelTensor)}.values())


def unread_bytes(stored: Iterable[TensorInfo], loaded: Iterable[ModelTensor]) -> dict[Path, tuple[range, ...]]:
    """Return the ranges of each file that hold only `stored` tensors of which nothing is `loaded`, in order."""
    offsets: defaultdict[Path, list[int]] = defaultdict(list)  # of the loaded pieces, which may begin within a tensor
    for piece in sorted((piece for tensor in loaded for piece in tensor.pieces), key=attrgetter("offset_bytes")):
        offsets[piece.path].append(piece.offset_bytes)

    def file_and_use(tensor: TensorInfo) -> tuple[Path, bool]:
        own_offsets = offsets[tensor.path]
        end_bytes = tensor.offset_bytes + tensor.size_bytes
        return tensor.path, bisect_left(own_offsets, tensor.offset_bytes) < bisect_left(own_offsets, end_bytes)

    unread: dict[Path, tuple[range, ...]] = {}
    for (path, is_loaded), tensors in groupby(sorted(stored, key=attrgetter("path", "offset_bytes")), file_and_use):
        if not is_loaded:
            run = list(tensors)
            gap = range(run[0].offset_bytes, run[-1].offset_bytes + run[-1].size_bytes)
            unread[path.absolute()] = (*unread.get(path.absolute(), ()), gap)
    return unread
