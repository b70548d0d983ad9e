"""What a worker is told at its start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from treadle.workers.config.cpu_experts import CpuExperts
from treadle.workers.config.pinning import Pinning
from treadle.workers.config.store_options import StoreOptions
from treadle.workers.files.gguf.model_file import FileStamp, ModelFile
from treadle.workers.files.gguf.overrides import Overrides
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.models.drafts.served_spec import read_served_spec
from treadle.workers.models.rope import RopeOptions
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.vision.attach import with_vision
from treadle.workers.models.vision.options import VisionOptions
from treadle.workers.protocol.status import GpuLayout

GPU_RESERVE_BYTES = 500_000_000


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Identifies the model that a deployment serves. fingerprint.py takes and checks it."""

    digest: str  # of the weights, the metadata and the settings that change the logits
    # A worker whose files have the same `stamps` as the daemon's reuses `weights_digest`, and need not hash them.
    weights_digest: str
    stamps: tuple[FileStamp | None, ...]


@dataclass(frozen=True, slots=True)
class StageConfig:
    """One stage of a worker that is a pipeline, as the daemon has planned it. It is all on one GPU, or on the CPU."""

    layers: range
    sizes: WorkerSizes  # the same for every stage, since they share their page numbers
    unread_bytes: Mapping[Path, tuple[range, ...]] = field(default_factory=dict)  # of each of the daemon's files
    has_partial_files: bool = False  # Its own files lack those. The rest was checked on its way to the node.


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """All that a worker needs to start. A size of 0 is left to the planner, which settles it in `WorkerSizes`."""

    model_path: str
    slots: int = 0  # requests that run at once
    pool_tokens: int = 0  # the KV pool that they share
    request_tokens: int = 0  # the most that one request may hold, prompt and answer together; at most the pool
    threads: int = 1
    batch_tokens: int = 0  # the most prompt tokens in one step
    kernels: str = "auto"  # for layers on the CPU: "auto", or one of `treadle.kernels.choose.available_kernels()`
    key_type: str = "f16"  # of the KV cache
    value_type: str = "f16"

    # Memory and devices.
    free_ram_bytes: int = 0  # this worker's share
    total_ram_bytes: int | None = None  # this worker's share, if the total is known
    adapter_bytes: int = 0  # for the LoRA adapters in use, on each device; 0 if requests may have none
    gpus: int = 0
    first_gpu: int = 0  # an index among the GPUs that the worker's process sees
    needs_gpu: bool = False  # fail, and do not fall back to the CPU
    gpu_layers: int | None = None  # None is as many as fit
    cpu_experts: CpuExperts = field(default_factory=CpuExperts)
    tensor_split: tuple[float, ...] = ()  # each GPU's share of the GPU layers
    gpu_reserve_bytes: int = GPU_RESERVE_BYTES  # left free on each GPU
    has_unified_memory: bool = False  # what the GPUs take comes out of the RAM. The worker finds this out for itself

    # For a model that shares its devices with other models.
    max_pool_tokens: int = 0  # the most that a pool gets if no flag sets it
    # What each GPU has free with no model on it. The worker plans by this, as the daemon did, so that its layers and
    # its bits do not depend on its neighbours. It then loads that plan or fails.
    planned_gpu_bytes: tuple[int, ...] = ()

    # The model and the engine.
    overrides: Overrides = ()  # of the file's metadata
    rope: RopeOptions = field(default_factory=RopeOptions)
    context_shift: bool = False
    state_checkpoints: int | None = None  # recurrent states or windows to keep for later requests; None is the default
    speculation: bool = True
    drafts: DraftOptions = field(default_factory=DraftOptions)
    vision: VisionOptions = field(default_factory=VisionOptions)
    store: StoreOptions = field(default_factory=StoreOptions)

    # What the daemon has decided for the worker.
    is_context_settled: bool = False  # `request_tokens` comes from what the first workers had room for, not from a flag
    earlier_layout: GpuLayout | None = None  # of the worker that this one replaces, to keep if there is room
    pinning: Pinning = field(default_factory=Pinning)
    fingerprint: Fingerprint | None = None  # the deployment's, which the worker must match
    stage: StageConfig | None = None  # if the process is only one stage of the worker

    @property
    def file_paths(self) -> list[Path]:
        """The model's file, and then those of its draft and its projector if it has such files."""
        return [Path(path) for path in (self.model_path, self.drafts.path, self.vision.path) if path]

    def moved_to(self, folders: Sequence[Path]) -> Self:
        """Return the configuration for a machine that has each of `file_paths` in one of these folders."""
        moved = (str(folder / path.name) for folder, path in zip(folders, self.file_paths, strict=True))
        return replace(
            self,
            model_path=next(moved),
            drafts=replace(self.drafts, path=self.drafts.path and next(moved)),
            vision=replace(self.vision, path=self.vision.path and next(moved)),
        )

    def read_spec(self, file: ModelFile) -> ModelSpec:
        """Read the model in `file` as this worker would load it, with its draft and projector. Raises ModelError."""
        spec = read_served_spec(file, self.rope, self.request_tokens, self.drafts if self.speculation else None)
        return with_vision(spec, file, self.vision)

    def uses_long_rope(self, spec: ModelSpec) -> bool:
        """Return whether the flags let a request pass the original context, so that LongRoPE's long factors apply."""
        flag_tokens = 0 if self.is_context_settled else self.request_tokens
        request_tokens = flag_tokens or spec.context_tokens
        if self.pool_tokens:
            request_tokens = min(request_tokens, self.pool_tokens)
        return request_tokens > spec.rope.orig_tokens
