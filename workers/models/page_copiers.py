"""Finds a model's KV pages and recurrent states on its devices, for the page store to copy."""

from collections.abc import Iterable, Sequence

from treadle.kernels.page_copier import JoinedPageCopier, PageCopier, PagedMemory
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import KvCache, State
from treadle.workers.models.segments import PlacedBlock, declared_on
from treadle.workers.models.spec import ModelSpec


def page_copiers_for(
    spec: ModelSpec, devices: Iterable[LoadedDevice], blocks: Sequence[PlacedBlock]
) -> list[PageCopier]:
    """Return a copier for each of `spec.cache_groups`. A group that none of `blocks` uses has pages of 0 bytes."""
    copiers: list[list[PageCopier]] = [[] for _ in spec.cache_groups]
    for device in devices:
        layers: dict[int, list[PagedMemory]] = {}
        for declaration in declared_on(device, blocks):
            if isinstance(declaration, KvCache):
                layers.setdefault(spec.group_of(declaration), []).append(device[declaration])
            elif isinstance(declaration, State):
                layers.setdefault(len(spec.paged_groups), []).append(device[declaration])
        for group, group_layers in layers.items():
            copiers[group].append(device.backend.page_copier(group_layers))
    return [JoinedPageCopier(group_copiers) for group_copiers in copiers]
