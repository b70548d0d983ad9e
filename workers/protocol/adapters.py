"""A LoRA adapter, as a request names it to a worker."""

from dataclasses import dataclass

MAX_REGISTERED_ADAPTERS = 4096  # for each model
MAX_ADAPTER_SCALE = 1000  # either way


@dataclass(frozen=True, slots=True, weakref_slot=True)
class PackedAdapter:
    """A file that holds an adapter as the kernels read it, for one model. It never changes."""

    digest: str  # the SHA-256 of its bytes, in hex
    path: str  # on the daemon's machine
    size_bytes: int
    rank: int  # the largest among its pairs, rounded up as `MAX_TOTAL_RANK` counts it


@dataclass(frozen=True, slots=True)
class ScaledAdapter:
    """An adapter, and what its products are multiplied by."""

    packed: PackedAdapter
    scale: float = 1.0


def adapters_key(adapters: tuple[ScaledAdapter, ...]) -> str:
    """Return all that the KV cache depends on in a request's adapters: their contents and scales, never their names."""
    return ",".join(f"{adapter.packed.digest}*{adapter.scale!r}" for adapter in adapters)
