"""The sizes that a model is loaded with. The planner (workers/memory/planner.py) chooses them."""

from dataclasses import dataclass, field, replace
from typing import Self

from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.workers.models.blocks.declarations import KvCache
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.models.spec import CacheKind, ModelSpec

MIN_LOGIT_ROWS = 16  # so that even a lone slot can verify a draft or score a prompt
MIN_MEAN_INPUT_TOKENS = 8  # An encoder's step has room for as many inputs as would fill it at this length.
DRAFT_STATE_SLOTS = 2  # of a recurrent draft model, for each slot: after the request's tokens, and after its draft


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
    adapter_bytes: int = 0  # each device's pool of LoRA adapters; 0 if requests may have none
    speculation: bool = True
    # Whether LongRoPE uses its long factors. This changes the logits, so it must not depend on how much memory is free.
    has_long_rope: bool = False
    window_pool_tokens: int = 0  # the pool of each cache group that has a window; 0 makes it as large as the KV pool
    state_slots: int = 1  # of each recurrent layer, for running sequences and checkpoints together
    drafts: DraftOptions = field(default_factory=DraftOptions)

    @property
    def pages(self) -> int:
        return pages_for(self.pool_tokens)

    def for_draft(self) -> Self:
        """Return the sizes of a draft model or MTP head. Each of its cache groups uses the KV pool's page numbers."""
        return replace(
            self,
            key_type=self.drafts.key_type,
            value_type=self.drafts.value_type,
            context_shift=False,
            adapter_bytes=0,
            window_pool_tokens=0,
            state_slots=DRAFT_STATE_SLOTS * self.slots,
        )

    def cache_types(self, cache: KvCache) -> tuple[str, str | None]:
        """Return the type of a cache's keys, and that of its values unless it is latent."""
        if cache.holds_hidden_states:
            return "f16", "f16"
        return self.key_type, None if cache.is_latent else self.value_type

    def group_pages(self, group: CacheKind) -> int:
        """How many pages are in the pool of a paged cache group."""
        if group.kind == "window" and self.window_pool_tokens:
            return pages_for(self.window_pool_tokens)
        return self.pages

    @property
    def max_sequences(self) -> int:
        """In the largest step every slot is guided, and so has two sequences. Each may have a row of logits."""
        return max(2 * self.slots, MIN_LOGIT_ROWS)

    def new_batch(self, spec: ModelSpec) -> ForwardBatch:
        """Allocate a batch with room for the largest step."""
        if spec.is_encoder:  # An input runs whole, even if it is longer than `batch_tokens`.
            max_inputs = max(1, self.batch_tokens // MIN_MEAN_INPUT_TOKENS)
            max_tokens = max(self.batch_tokens, self.request_tokens)
            return ForwardBatch(max_tokens, max_inputs, pages_for(self.request_tokens), max_inputs)
        return self._new_batch(spec, self.batch_tokens + self.max_sequences + spec.whole_span_tokens)

    def new_output_batch(self, spec: ModelSpec) -> ForwardBatch:
        """Allocate a batch with room for the rows of the largest step that need logits."""
        return self._new_batch(spec, self.max_sequences)

    def _new_batch(self, spec: ModelSpec, max_tokens: int) -> ForwardBatch:
        max_pages = pages_for(self.request_tokens)
        return ForwardBatch(max_tokens, self.max_sequences, max_pages, self.max_sequences, len(spec.paged_groups))
