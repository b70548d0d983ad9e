"""The defaults for slots, prompt tokens in a step and drafts, and how the CPU's grow with a worker's threads.

They only decide which rows share a step, so none of them changes a seeded result. Only `CPU_PACE` has been measured.
The rules that scale it are estimates, and lean towards keeping it.
"""

from math import sqrt
from typing import NamedTuple

from treadle.workers.models.spec import ModelSpec


class BatchDefaults(NamedTuple):
    """How much work a step takes on by default."""

    slots: int
    batch_tokens: int  # prompt tokens in a step
    busy_tokens: int  # the same while anyone streams: fewer would waste the matmul, and more be felt as a pause
    free_rows: int  # rows whose arithmetic takes as long as reading the weights once, which is what drafts can spend


# The figures to retune. Every default on the CPU follows from the first line, and is exactly that at two threads.
CPU_PACE = BatchDefaults(slots=16, batch_tokens=256, busy_tokens=64, free_rows=5)
GPU_PACE = BatchDefaults(slots=64, batch_tokens=2048, busy_tokens=512, free_rows=32)  # a cautious guess

BASE_THREADS = 2  # that `CPU_PACE` is for
BRISK_PARAMETERS = 1_000_000_000  # the largest model whose steps at `CPU_PACE` are short enough on those threads
SATURATING_THREADS = 8  # about as many as use up a desktop's memory bandwidth


def cpu_pace(threads: int, spec: ModelSpec) -> BatchDefaults:
    """The defaults of a worker that has every layer on the CPU.

    A full step is bound by arithmetic, so it lasts as long as rows * active parameters / threads. With n times the
    threads, it can carry n times the rows, of prompts or of slots, and pause the streams no longer. A large model's
    steps are too long to begin with, so its threads first go to making them as short as a brisk model's.
    """
    slowness = max(1.0, active_parameters(spec) / BRISK_PARAMETERS)
    growth = max(1, int(threads / BASE_THREADS / slowness))
    return BatchDefaults(
        slots=_grown(CPU_PACE.slots, growth, GPU_PACE.slots),
        batch_tokens=_grown(CPU_PACE.batch_tokens, growth, GPU_PACE.batch_tokens),
        busy_tokens=_grown(CPU_PACE.busy_tokens, growth, GPU_PACE.busy_tokens),
        free_rows=cpu_free_rows(threads),
    )


def cpu_free_rows(threads: int) -> int:
    """`Pace.free_rows` on the CPU. It is the ratio of arithmetic to memory bandwidth, so the model's size cancels out.

    Each of the first few threads brings both. Further ones bring arithmetic in proportion, and bandwidth only because
    larger machines have more memory channels, which is taken to go as the square root of the threads.
    """
    growth = sqrt(max(1.0, threads / SATURATING_THREADS))
    return _grown(CPU_PACE.free_rows, growth, GPU_PACE.free_rows)


def active_parameters(spec: ModelSpec) -> int:
    """The weights that each token is multiplied by in the layers. Of a mixture's experts, only those used count."""
    attention = spec.hidden_size * (spec.qkv_width + spec.heads * spec.head_dim)
    feed_forward = 3 * spec.hidden_size * spec.inner_width * (spec.traits.used_experts or 1)
    return spec.layers * (attention + feed_forward)


def _grown(base: int, growth: float, most: int) -> int:
    return max(base, min(int(base * growth), most))
