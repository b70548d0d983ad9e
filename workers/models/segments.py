"""Cuts a list of blocks into segments, one for each stretch on one device, and carries buffers between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from treadle.kernels.backend import Backend
from treadle.workers.models.blocks.block import Block, LoadedDevice, buffers_of, declarations_of
from treadle.workers.models.blocks.declarations import Buffer, Declaration

# For each buffer, the device that used it last, and so has its latest values.
BufferHomes = dict[Buffer, LoadedDevice]


class PlacedBlock(NamedTuple):
    block: Block
    device: LoadedDevice


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive blocks on one device, recorded."""

    device: LoadedDevice
    copies: BufferHomes  # the inputs that it takes from other devices
    replay: Callable[[], None]

    @property
    def backend(self) -> Backend:
        return self.device.backend

    def run(self) -> None:
        for buffer, home in self.copies.items():
            self.backend.write(self.device[buffer], home.backend.read(home[buffer]))
        self.replay()


def declared_on(device: LoadedDevice, placed: Sequence[PlacedBlock]) -> list[Declaration[Any]]:
    """Return what those of the blocks that are on this device declare, each once and in order."""
    return list(dict.fromkeys(declarations_of(tuple(block for block, home in placed if home is device))))


def record_segments(placed: Sequence[PlacedBlock], homes: BufferHomes) -> list[Segment]:
    """Record blocks for replay. `homes` says where the buffers are before the blocks, and is updated to after them."""
    segments = []
    for device, stretch in groupby(placed, key=lambda placed_block: placed_block.device):
        blocks = [block for block, _ in stretch]
        copies: BufferHomes = {}
        for block in blocks:
            copies |= {buffer: homes[buffer] for buffer in block.inputs if homes[buffer] is not device}
            homes |= dict.fromkeys(buffers_of(block), device)
        segments.append(Segment(device, copies, device.backend.record(partial(_run_blocks, blocks, device))))
    return segments


def _run_blocks(blocks: Sequence[Block], device: LoadedDevice) -> None:
    for block in blocks:
        block.run(device)
