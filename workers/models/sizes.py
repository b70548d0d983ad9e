"""The sizes that a model is loaded with. The planner (workers/memory/planner.py) chooses them."""

from dataclasses import dataclass

from treadle.kernels.batch import ForwardBatch, pages_for

MIN_LOGIT_ROWS = 16  # so that even a lone slot can verify a draft or score a prompt


@dataclass(frozen=True, slots=True)
class WorkerSizes:
    """All that a loaded model's memory depends on, besides the model."""

    slots: int  # requests that run at once
    pool_tokens: int  # the KV pool that they share, in whole pages
    request_tokens: int  # the most that one request may hold
    batch_tokens: int  # the most prompt tokens in a step
    busy_tokens: int  # the most prompt tokens in a step while any request decodes
    key_type: str  # of the KV cache
    value_type: str
    context_shift: bool = False
    speculation: bool = True
    # Whether LongRoPE uses its long factors. This changes the logits, so it must not depend on how much memory is free.
    has_long_rope: bool = False

    @property
    def pages(self) -> int:
        return pages_for(self.pool_tokens)

    def new_batch(self) -> ForwardBatch:
        """Allocate a batch with room for the largest step, in which every slot is guided and so has two sequences."""
        max_sequences = max(2 * self.slots, MIN_LOGIT_ROWS)
        max_tokens = self.batch_tokens + max_sequences
        max_logit_rows = max_sequences
        return ForwardBatch(max_tokens, max_sequences, pages_for(self.request_tokens), max_logit_rows)
