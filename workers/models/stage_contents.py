"""What one pipeline stage holds: its blocks, and their tensors, so that its node need fetch no others.

A stage has a run of layers. But the model's head, which is the end of its last layer, goes to the first stage. Tied
embeddings are then held once. A prefill also skips nearly all the work of the head and of the last feed-forward block,
so it is shared more evenly when those are on different stages.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import dropwhile, groupby
from operator import attrgetter
from pathlib import Path

from treadle.workers.files.gguf.header import TensorInfo
from treadle.workers.models.blocks.block import Block, instances_in
from treadle.workers.models.blocks.ends import LmHead
from treadle.workers.models.blocks.mtp import StoreHiddenStates
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.tensors import ModelTensor


def holds_head(layers: range) -> bool:
    """Whether the stage of these layers has the `head_blocks`, and so the engine."""
    return layers.start == 0


def head_blocks(spec: ModelSpec) -> tuple[Block, ...]:
    """Return the blocks that go with the engine: `LmHead`, or with an MTP head, all from `StoreHiddenStates` on."""
    return tuple(dropwhile(lambda block: not isinstance(block, StoreHiddenStates | LmHead), spec.layers[-1].blocks))


def layer_blocks(spec: ModelSpec, layers: range) -> tuple[Block, ...]:
    """Return the blocks of these layers, without the `head_blocks`."""
    blocks = tuple(block for layer in layers for block in spec.layers[layer].blocks)
    return blocks[: -len(head_blocks(spec))] if layers.stop == spec.num_layers else blocks


def stage_parts(spec: ModelSpec, layers: range) -> list[tuple[Block, ...]]:
    """Return the runs of consecutive blocks that the stage of these layers has: two in the first, and else one."""
    own_blocks = layer_blocks(spec, layers)
    return [own_blocks, head_blocks(spec)] if holds_head(layers) else [own_blocks]


def stage_tensors(spec: ModelSpec, layers: range) -> list[ModelTensor]:
    """Return each tensor of the stage of these layers once. The head brings the draft's and the vision tower's."""
    sources: list[object] = [*stage_parts(spec, layers), *spec.rope_factor_tensors.values()]
    if holds_head(layers):
        sources += spec.yes_no_rows
        if spec.draft:
            sources += stage_tensors(spec.draft, range(spec.draft.num_layers))
        sources.append(spec.vision)
    # A draft's tensors may have the same names as the model's.
    return list({(tensor, tensor.pieces): tensor for tensor in instances_in(tuple(sources), ModelTensor)}.values())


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
