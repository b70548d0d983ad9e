"""Advice for a plan that does not fit: other flags, each of which has been planned with and found to fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.config.cpu_experts import CpuExperts
from treadle.workers.config.worker_config import GPU_RESERVE_BYTES, WorkerConfig
from treadle.workers.memory.gpu_placement import count_fitting
from treadle.workers.models.spec import ModelSpec

# For when no flag of a worker helps.
SMALLER_WEIGHTS_ADVICE = (
    "use a smaller file, or fewer workers if there are several. "
    "A checkpoint is quantised only if its name ends in a type, such as :Q8_0"
)

FitTest = Callable[[WorkerConfig], bool]


class _Remedy(NamedTuple):
    """Flags to add to the command line, and the configuration that they give."""

    flags: str
    config: WorkerConfig


def advise(config: WorkerConfig, spec: ModelSpec, pool_tokens: int, fits: FitTest) -> str:
    """Return the words that say what to change. `pool_tokens` is the pool of the plan that did not fit."""
    remedies = [*_other_settings(config, spec), *_smaller_context(config, pool_tokens, fits)]
    working_flags = [remedy.flags for remedy in remedies if fits(remedy.config)]
    if not working_flags:
        working_flags = [
            f"{first.flags} {second.flags}"
            for first in _other_settings(config, spec)
            for second in _smaller_context(first.config, pool_tokens, fits)
        ]
    if not working_flags:
        return SMALLER_WEIGHTS_ADVICE
    return f"use {', or '.join(working_flags)}"


def context_flag_names(config: WorkerConfig) -> str:
    """Return the flags that must be lowered for a smaller pool, since a pool cannot be below --request-ctx."""
    if not config.request_tokens:
        return "--ctx-size"
    return "--ctx-size and --request-ctx" if config.pool_tokens else "--request-ctx"


def _other_settings(config: WorkerConfig, spec: ModelSpec) -> Iterator[_Remedy]:
    """The changes that may save memory and keep the context."""
    if config.gpu_layers is not None:
        yield _Remedy("-ngl auto", replace(config, gpu_layers=None))
    if config.cpu_experts.layers(spec) not in (None, frozenset(spec.expert_layers)):
        yield _Remedy("--cpu-moe", replace(config, cpu_experts=CpuExperts(first_layers=spec.num_layers)))
    if spec.needs_checkpoints and config.state_checkpoints != 0:
        yield _Remedy("--state-checkpoints 0", replace(config, state_checkpoints=0))
    if (config.key_type, config.value_type) != ("q8_0", "q8_0"):
        yield _Remedy("-ctk q8_0 -ctv q8_0", replace(config, key_type="q8_0", value_type="q8_0"))
    if config.gpu_reserve_bytes > GPU_RESERVE_BYTES:  # A reserve below the default would fit only on paper.
        flags = f"--gpu-reserve {GPU_RESERVE_BYTES // 10**6}MB"
        yield _Remedy(flags, replace(config, gpu_reserve_bytes=GPU_RESERVE_BYTES))


def _smaller_context(config: WorkerConfig, pool_tokens: int, fits: FitTest) -> Iterator[_Remedy]:
    """The largest context below `pool_tokens` that fits, if any does."""
    is_set_by_request = config.request_tokens and not config.pool_tokens
    sizes = range(PAGE_TOKENS, config.request_tokens if is_set_by_request else pool_tokens, PAGE_TOKENS)
    if fitting := count_fitting(sizes, lambda tokens: fits(_with_context(config, tokens).config)):
        yield _with_context(config, sizes[fitting - 1])


def _with_context(config: WorkerConfig, tokens: int) -> _Remedy:
    if config.request_tokens and not config.pool_tokens:
        return _Remedy(f"--request-ctx {tokens}", replace(config, request_tokens=tokens))
    if config.request_tokens > tokens:
        flags = f"--ctx-size {tokens} --request-ctx {tokens}"
        return _Remedy(flags, replace(config, pool_tokens=tokens, request_tokens=tokens))
    return _Remedy(f"--ctx-size {tokens}", replace(config, pool_tokens=tokens))
