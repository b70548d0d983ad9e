"""What a worker is told at its start, and the sizes that it settles on."""

from dataclasses import dataclass, field

from treadle.kernels.backend import Batch, pages_for
from treadle.workers.config.pinning import Pinning
from treadle.workers.files.gguf.model_file import FileStamp
from treadle.workers.files.gguf.overrides import Overrides
from treadle.workers.models.rope import RopeChoices
from treadle.workers.models.spec import ModelSpec

GPU_RESERVE_BYTES = 500_000_000
LEAST_OUTPUTS = 16  # rows of logits, so that even a lone slot can check a draft or score a prompt


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """What a deployment serves. workers/config/fingerprint.py takes and checks it."""

    digest: str
    # A worker that finds the very files which the daemon hashed need not read the weights to know their digest.
    weights_digest: str
    stamps: tuple[FileStamp | None, ...]


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """A size of 0 is left to the planner."""

    model_path: str
    slots: int = 0  # requests that run at once
    pool_tokens: int = 0  # the KV pool that they share
    request_tokens: int = 0  # the most that one request may hold, prompt and answer together; at most the pool
    threads: int = 1
    batch_tokens: int = 0  # the most prompt tokens in one step
    kernels: str = "auto"  # for layers on the CPU, or one of `treadle.kernels.choose.available_kernels()`
    key_type: str = "f16"
    value_type: str = "f16"
    free_ram_bytes: int = 0  # this worker's share
    total_ram_bytes: int | None = None  # likewise, if it is known
    gpus: int = 0
    first_gpu: int = 0  # among those that its process sees
    needs_gpu: bool = False  # it fails where it would otherwise fall back to the CPU
    gpu_layers: int | None = None  # None is as many as fit
    tensor_split: tuple[float, ...] = ()  # each GPU's share of those layers
    gpu_reserve_bytes: int = GPU_RESERVE_BYTES  # left free on each GPU
    overrides: Overrides = ()  # of the file's metadata
    rope: RopeChoices = field(default_factory=RopeChoices)
    context_shift: bool = False
    speculation: bool = True
    is_context_settled: bool = False  # `request_tokens` is what the first workers had room for, and no flag's
    pinning: Pinning = field(default_factory=Pinning)
    fingerprint: Fingerprint | None = None  # the deployment's, which the worker must match

    def uses_long_rope(self, spec: ModelSpec) -> bool:
        """Whether the flags let a request pass the original context, so that LongRoPE's long factors apply."""
        asked_tokens = 0 if self.is_context_settled else self.request_tokens
        request_tokens = asked_tokens or spec.context_tokens
        return min(request_tokens, self.pool_tokens or request_tokens) > spec.rope.orig_tokens


@dataclass(frozen=True, slots=True)
class WorkerSizes:
    """All that a loaded model's memory depends on, besides the model."""

    slots: int
    pool_tokens: int  # whole pages
    request_tokens: int
    batch_tokens: int
    busy_tokens: int  # the prompt tokens in a step while anyone streams
    key_type: str
    value_type: str
    context_shift: bool = False
    speculation: bool = True
    has_long_rope: bool = False  # of LongRoPE's two sets of factors. It must not depend on the memory that is free

    @property
    def pages(self) -> int:
        return pages_for(self.pool_tokens)

    def batch(self) -> Batch:
        """Room for the largest step, in which every slot is guided and so has two sequences."""
        sequences = max(2 * self.slots, LEAST_OUTPUTS)
        return Batch(self.batch_tokens + sequences, sequences, pages_for(self.request_tokens), sequences)
