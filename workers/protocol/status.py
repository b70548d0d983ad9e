"""What a worker reports of itself, with every frame."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.workers.protocol.page_store import StoreStatus

HEARTBEAT_SECONDS = 1.0  # an idle worker sends a frame this often, and a busy one more often


@dataclass(frozen=True, slots=True)
class DevicePlacement:
    """Consecutive layers of the model, and the device that holds them."""

    device: str  # "cuda" or "cpu"
    name: str  # the device's own
    layers: int
    size_bytes: int
    cpu_expert_layers: tuple[int, ...] = ()  # those of a GPU's layers whose experts are on the CPU


@dataclass(frozen=True, slots=True)
class GpuLayout:
    """What a worker has on its GPUs. With another layout, a worker's logits would differ in their last bits."""

    layer_counts: tuple[int, ...]  # one for each of its GPUs
    cpu_expert_layers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Holdings:
    """Who holds a worker's KV pages, and which of its requests are not yet decoding.

    Pages of a window's small pool count as the same share of the main pool, wherever that is more.
    """

    tenant_pages: dict[str, int] = field(default_factory=dict)  # by tenant; a page that is shared counts once
    missing_pages: dict[int, int] = field(default_factory=dict)  # by the id of each request that waits for pages
    prefilled_tokens: dict[int, int] = field(default_factory=dict)  # by the id of each request that is in prefill
    cached_tokens: dict[int, int] = field(default_factory=dict)  # by the id of each request that found any in the cache


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker's condition."""

    state: Literal["loading", "ready", "failed"] = "loading"
    pid: int = 0
    device: str = ""  # "cuda" if any layer is on a GPU, or else "cpu"
    kernels: str = ""  # an instruction set, "reference", "cuda", or two as "avx2+cuda"
    session: int = 0  # of a pipeline stage: the `StageSession` that it is in, or 0
    progress: float = 0.0  # of loading, from 0 to 1
    error: str = ""  # why it failed; a failed worker does nothing more, and ends none of its requests
    traceback: str = ""  # for the daemon's log, if an unexpected exception is behind `error` or `warning`

    # The KV pool.
    used_pages: int = 0  # held by running requests
    cached_pages: int = 0  # held only by the prefix cache
    total_pages: int = 0
    holdings: Holdings = field(default_factory=Holdings)

    # Counters, from the worker's start.
    computed_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones
    steps: int = 0
    slot_steps: int = 0  # the running slots, summed over the steps
    preemptions: int = 0
    checkpoint_miss_tokens: int = 0  # computed again only for want of a recurrent state or a window
    encoded_image_tokens: int = 0  # whose embeddings the vision tower has computed
    busy_seconds: float = 0.0  # in steps
    sampling_seconds: float = 0.0
    store: StoreStatus | None = None  # if it has a page store

    unstarted_requests: tuple[int, ...] = ()  # the ids of its requests of which it has computed nothing yet
    adapters: tuple[str, ...] = ()  # the digests of the LoRA adapters that it holds
    speed: float = 0.0  # tokens a second in its recent large steps; 0 until it has had one

    # What the worker settled on, once it is ready.
    slots: int = 0
    request_tokens: int = 0
    takes_images: bool = False  # It has loaded a projector.
    pool_bytes: int = 0
    placement: tuple[DevicePlacement, ...] = ()
    head_device: str = ""  # for `kind`: the name of the output matrix's device, if that is not the last in `placement`
    gpu_layout: GpuLayout | None = None  # None if it has no layer on a GPU
    warning: str = ""  # why the worker got less than the flags asked for

    @property
    def kind(self) -> str:
        """Its kernels and the placement of its layers, as text. Workers of one kind give the same bits."""
        devices = [(run.device, run.name, run.layers, run.cpu_expert_layers) for run in self.placement]
        return repr([self.kernels, *devices]) + self.head_device
