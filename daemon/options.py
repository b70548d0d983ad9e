"""What the operator asked for, and the worker sizes that follow from it, the model and the machine."""

from dataclasses import dataclass, field
from typing import Any

from treadle.daemon.machine import Machine
from treadle.kernels.backend import PAGE_TOKENS
from treadle.workers.config import WorkerConfig
from treadle.workers.errors import TreadleError
from treadle.workers.model.spec import ModelSpec

DEFAULT_SLOTS = 16
POOL_SHARE = 0.25  # of the memory that is free once the weights are loaded: the prefix cache fills a pool in the end
SMALLEST_DEFAULT_POOL_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class Options:
    """The flags of `treadle serve`. Sizes are for one worker, and None leaves the choice to `size_workers`."""

    model: str | None = None
    hf_repo: str | None = None
    alias: str | None = None
    host: str = "127.0.0.1"
    port: int = 8080
    slots: int | None = None
    pool_tokens: int | None = None
    request_tokens: int | None = None
    threads: int | None = None
    batch_tokens: int | None = None
    workers: int = 1
    max_queue: int = 1024
    kernels: str = "auto"
    in_process: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)  # defaults, by the name of their request field


def size_workers(options: Options, model_path: str, spec: ModelSpec, machine: Machine) -> WorkerConfig:
    slots = options.slots or DEFAULT_SLOTS
    request_tokens = options.request_tokens or spec.context_tokens
    if request_tokens > spec.context_tokens:
        raise TreadleError(f"--request-ctx {request_tokens} is more than the model's context of {spec.context_tokens}")

    pool_tokens = options.pool_tokens
    if pool_tokens is None:
        spare_bytes = machine.free_bytes / options.workers - spec.weight_bytes
        affordable = int(spare_bytes * POOL_SHARE / spec.kv_bytes_per_token)
        needed = options.request_tokens or 0
        pool_tokens = min(slots * request_tokens, max(affordable, needed, SMALLEST_DEFAULT_POOL_TOKENS))
    elif options.request_tokens and request_tokens > pool_tokens:
        raise TreadleError(f"--request-ctx {request_tokens} is more than the pool of --ctx-size {pool_tokens}")
    request_tokens = min(request_tokens, pool_tokens)
    pool_tokens += -pool_tokens % PAGE_TOKENS

    pools_bytes = options.workers * pool_tokens * spec.kv_bytes_per_token
    if pools_bytes > machine.total_bytes:
        raise TreadleError(
            f"a KV pool of {pool_tokens} tokens for each worker needs {pools_bytes / 2**30:.1f} GiB, and there are "
            f"{machine.total_bytes / 2**30:.1f} GiB of memory: lower --ctx-size"
        )

    threads = options.threads or max(1, machine.cores // options.workers)
    chosen = {"batch_tokens": options.batch_tokens} if options.batch_tokens else {}
    return WorkerConfig(model_path, slots, pool_tokens, request_tokens, threads, kernels=options.kernels, **chosen)
