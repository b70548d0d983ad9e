"""Attention over a paged KV cache, with full or windowed sight."""

from dataclasses import dataclass
from typing import cast

from treadle.kernels.backend import HeadNorms
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, KvCache, LayerRope, Norm, Vector
from treadle.workers.models.blocks.projections import Projection


@dataclass(frozen=True, slots=True)
class Attention:
    """Stores the rows' K and V, and attends."""

    qkv: Projection  # into `cache.qkv`
    head_norms: tuple[Norm, ...]  # none, or those of Q and K, and perhaps V's
    rope: LayerRope
    cache: KvCache
    attended: Buffer  # [heads * head_dim]
    scale: float
    softcap: float = 0.0
    sinks: Vector | None = None

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.qkv.x,)

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        qkv = device[self.qkv.out]
        cache = device[self.cache]
        norms = cast(HeadNorms, tuple(device[norm] for norm in self.head_norms)) if self.head_norms else None
        self.qkv.run(device)
        backend.rope_store(qkv, cache, device[self.rope], device.batch, norms)
        window = self.cache.window_tokens
        sinks = device.get(self.sinks)
        backend.attend(device[self.attended], qkv, cache, self.scale, device.batch, window, self.softcap, sinks)
