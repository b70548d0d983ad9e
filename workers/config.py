"""What a worker is told at its start."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    model_path: str
    slots: int  # requests that run at once
    pool_tokens: int  # the KV pool that they share
    request_tokens: int  # the most that one request may hold, prompt and answer together; at most the pool
    threads: int
    batch_tokens: int = 256  # the most prompt tokens in one step
    kernels: str = "auto"  # or one of `treadle.kernels.choose.available_kernels()`
