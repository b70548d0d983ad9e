"""The defaults for slots and for prompt tokens in a step, and how the CPU's defaults grow with its threads.

They only decide which rows share a step, so none of them changes a seeded result. Only the CPU's figures at two
threads have been measured. The rules that scale them are estimates, and lean towards keeping them.
"""

from typing import NamedTuple

from treadle.workers.models.spec import ModelSpec


class BatchDefaults(NamedTuple):
    """How much work a step takes on by default."""

    slots: int
    batch_tokens: int  # prompt tokens in a step
    busy_tokens: int  # prompt tokens while any request decodes: fewer waste the matmul, and more are felt as a pause


# The figures to retune. Every default on the CPU follows from the first line, and is exactly that at two threads.
CPU_BATCH_DEFAULTS = BatchDefaults(slots=16, batch_tokens=256, busy_tokens=64)
GPU_BATCH_DEFAULTS = BatchDefaults(slots=64, batch_tokens=2048, busy_tokens=512)  # a cautious estimate

# An encoder's slots take no memory, and no stream feels its steps. So it has this many slots, and larger steps.
ENCODER_SLOTS = 64
ENCODER_STEP_FACTOR = 2

BASE_THREADS = 2  # the thread count that `CPU_BATCH_DEFAULTS` is for
SMALL_MODEL_PARAMETERS = 1_000_000_000  # the largest model whose steps are short enough at those figures and threads


def cpu_batch_defaults(threads: int, spec: ModelSpec) -> BatchDefaults:
    """Return the defaults of a worker that has every layer on the CPU. They never exceed a GPU's defaults.

    A full step is bound by arithmetic, so it lasts as long as rows * active parameters / threads. With n times the
    threads, it can carry n times the rows, of prompts or of slots, and pause the streams no longer. A large model's
    steps are too long to begin with, so its threads first go to making them as short as a small model's.
    """
    slowness = max(1.0, spec.active_parameters / SMALL_MODEL_PARAMETERS)
    growth = max(1, int(threads / BASE_THREADS / slowness))
    return BatchDefaults(
        slots=min(CPU_BATCH_DEFAULTS.slots * growth, GPU_BATCH_DEFAULTS.slots),
        batch_tokens=min(CPU_BATCH_DEFAULTS.batch_tokens * growth, GPU_BATCH_DEFAULTS.batch_tokens),
        busy_tokens=min(CPU_BATCH_DEFAULTS.busy_tokens * growth, GPU_BATCH_DEFAULTS.busy_tokens),
    )
