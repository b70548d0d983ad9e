"""The kinds of attention over a paged KV cache."""

from dataclasses import dataclass
from typing import cast

from treadle.kernels.backend import HeadNorms, PagedMask
from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, KvCache, LayerRope, Matrix, Norm, Vector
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
    mask: PagedMask = "causal"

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
        backend.attend(
            device[self.attended], qkv, cache, self.scale, device.batch, window, self.softcap, sinks, self.mask
        )


@dataclass(frozen=True, slots=True)
class SharedAttention:
    """Attends over an earlier layer's pages. It stores nothing, so it runs only for the rows that need logits."""

    queries: Projection
    query_norm: Norm
    rope: LayerRope
    cache: KvCache
    attended: Buffer
    scale: float

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.queries.x,)

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        batch = device.output_batch
        queries = device[self.queries.out]
        self.queries.run(device)
        backend.rotate(queries.heads(self.cache.head_dim), device[self.rope], batch, device[self.query_norm])
        backend.attend(device[self.attended], queries, device[self.cache], self.scale, batch, self.cache.window_tokens)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """Multi-head latent attention (MLA), in which all heads attend over one compressed key that is its own value.

    A head in the cache's space is the few values that rotate, and then the latent. Each head of Q is taken into that
    space by `key_stack`, and each head's result is taken out of it by `value_stack`.
    """

    queries: tuple[Projection, ...]  # in turn. The last gives each head's plain values and then those that rotate
    compressed: Projection  # gives the latent, and then the key's values that rotate
    latent_norm: Norm
    key_stack: Matrix  # [heads, latent size, plain values]
    value_stack: Matrix  # [heads, value size, latent size]
    rope: LayerRope
    cache: KvCache
    qkv: Buffer  # `cache.qkv`
    attended: Buffer  # [heads * cache.head_dim]
    values: Buffer  # [heads * value size]
    scale: float

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.compressed.x,)

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        heads, head_dim = self.cache.heads, self.cache.head_dim
        rotating, latent, plain = self.rope.dims, self.latent_norm.width, self.key_stack.columns
        qkv = device[self.qkv]
        for projection in (*self.queries, self.compressed):
            projection.run(device)

        queries = device[self.queries[-1].out].heads(plain + rotating)
        latent_queries = qkv.heads(head_dim, heads)
        backend.combine(latent_queries.part(0, rotating), queries.part(plain, rotating), "write")
        backend.project_heads(latent_queries.part(rotating, latent), queries.part(0, plain), device[self.key_stack])
        compressed = device[self.compressed.out]
        key = qkv.columns(heads * head_dim)
        backend.combine(key.part(0, rotating), compressed.columns(latent), "write")
        backend.normalize(key.part(rotating, latent), compressed.columns(0, latent), device[self.latent_norm])

        attended = device[self.attended]
        backend.rope_store(qkv, device[self.cache], device[self.rope], device.batch)
        backend.attend(attended, qkv, device[self.cache], self.scale, device.batch)
        values = device[self.values].heads(self.values.width // heads)
        backend.project_heads(values, attended.heads(head_dim).part(rotating, latent), device[self.value_stack])
