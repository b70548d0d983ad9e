"""Sizes the pools of windowed and recurrent layers. Each holds what running requests need, and checkpoints besides.

A checkpoint is what lets a later request resume after a prefix: a recurrent state, or the last window before it.
A pool that is smaller than these sizes still works, with fewer cache hits and then with preemptions. It must only hold
one request: `running_window_pages`, or `MIN_STATE_SLOTS`.
"""

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.kv_cache.paged_group import running_window_pages
from treadle.workers.kv_cache.recurrent_group import MIN_STATE_SLOTS, RUNNING_STATE_SLOTS
from treadle.workers.models.spec import ModelSpec

# A chat has a checkpoint after its last message and one after its reply. Even a lone one has its system prompt's too.
STATE_CHECKPOINTS_PER_SLOT = 2
MIN_STATE_CHECKPOINTS = 4
# A step's prompt tokens need pages beyond the window. With one slot, memory matters more than the size of a step.
LONE_SLOT_CHUNK_PAGES = 24
MIN_RECURRENT_SLOTS = 4


def min_stateful_slots(spec: ModelSpec) -> int:
    """Return the fewest slots that these pools are sized for when no flag sets the slots."""
    return MIN_RECURRENT_SLOTS if spec.is_recurrent else 1


def state_checkpoints(config: WorkerConfig, slots: int) -> int:
    """Return how many recurrent states are kept beyond those of running requests."""
    if config.state_checkpoints is not None:
        return config.state_checkpoints
    return max(MIN_STATE_CHECKPOINTS, STATE_CHECKPOINTS_PER_SLOT * slots)


def window_checkpoints(config: WorkerConfig, slots: int) -> int:
    """Return how many windows are kept beyond those of running requests. A window is large, so the default is lower."""
    return slots - 1 if config.state_checkpoints is None else config.state_checkpoints


def state_slots(config: WorkerConfig, slots: int) -> int:
    """Return the slots of each recurrent layer."""
    return max(MIN_STATE_SLOTS, RUNNING_STATE_SLOTS * slots + state_checkpoints(config, slots))


def window_pool_tokens(config: WorkerConfig, spec: ModelSpec, slots: int, batch_tokens: int, pool_tokens: int) -> int:
    """Return the pool of each cache group that has a window. It is never larger than the KV pool."""
    if not spec.is_recurrent and all(cache.window_tokens for cache in spec.caches):  # as in Phi-3: it is the KV pool
        return pool_tokens
    window_tokens = max(group.window_tokens for group in spec.paged_groups)
    windows = slots + window_checkpoints(config, slots)
    if config.context_shift:  # A shift moves a window to new pages.
        windows = max(windows, 2)
    chunk_pages = pages_for(batch_tokens) if slots > 1 else min(pages_for(batch_tokens), LONE_SLOT_CHUNK_PAGES)
    chunk_pages = max(chunk_pages, pages_for(spec.whole_span_tokens))
    return min(pool_tokens, (windows * running_window_pages(window_tokens) + chunk_pages) * PAGE_TOKENS)
