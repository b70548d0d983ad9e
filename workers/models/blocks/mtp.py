"""The blocks that join an MTP head to its model.

The model keeps each token's last hidden state in its pages, as if that were the K and V of one more layer. So the
states are shared, evicted and shifted with those pages, and the head can read them whenever it next drafts.
"""

from dataclasses import dataclass
from math import gcd

from treadle.workers.models.blocks.block import LoadedDevice
from treadle.workers.models.blocks.declarations import Buffer, KvCache, LayerRope, Matrix, Norm

# The kinds of declaration that a head takes from its model, if that has an equal one on the same device.
SHARED_WITH_MTP_HEAD = Matrix, Norm, KvCache
_MAX_HEAD_DIM = 128


@dataclass(frozen=True, slots=True)
class StoreHiddenStates:
    """Writes the residual, after the final norm, to the pages.

    In an MTP head it runs on the rows that need logits, and writes its guess at the next position's hidden state.
    """

    residual: Buffer
    norm: Norm
    cache: KvCache
    rope: LayerRope  # `cache.rope`, which turns nothing
    qkv: Buffer  # `cache.qkv`

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        qkv = device[self.qkv]
        hidden_states = qkv.columns(qkv.width - self.residual.width)
        batch = device.output_batch if self.qkv.holds_outputs else device.batch
        device.backend.normalize(hidden_states, device[self.residual].columns(), device[self.norm])
        device.backend.rope_store(qkv, device[self.cache], device[self.rope], batch)


@dataclass(frozen=True, slots=True)
class MtpInput:
    """residual = matrix · [embedding_norm(residual), hidden_norm(the hidden state at the row's position)]"""

    residual: Buffer  # comes with the embedding of the token after each row's position
    embedding_norm: Norm
    hidden_norm: Norm
    matrix: Matrix  # [hidden size, 2 * hidden size]
    cache: KvCache
    qkv: Buffer  # `cache.qkv`
    joined: Buffer  # [2 * hidden size]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.residual,)

    def run(self, device: LoadedDevice) -> None:
        backend = device.backend
        residual, qkv, joined = device[self.residual], device[self.qkv], device[self.joined]
        width = residual.width
        backend.fetch(qkv, device[self.cache], device.batch)
        backend.normalize(joined.columns(0, width), residual.columns(), device[self.embedding_norm])
        backend.normalize(joined.columns(width), qkv.columns(qkv.width - width), device[self.hidden_norm])
        backend.project(residual, joined, [device[self.matrix]])


def store_hidden_states(residual: Buffer, norm: Norm) -> StoreHiddenStates:
    """Declare the block, with a cache in which the first half of a hidden state is K and the second half V."""
    head_dim = gcd(residual.width // 2, _MAX_HEAD_DIM)
    heads = residual.width // 2 // head_dim
    cache = KvCache(-1, heads, heads, head_dim, LayerRope(head_dim, is_off=True), holds_hidden_states=True)
    return StoreHiddenStates(residual, norm, cache, cache.rope, cache.qkv)
