"""Speculative decoding, on the engine's side: which steps get drafts, from whom, and the room for them in the cache."""

from collections.abc import Mapping, Sequence

from treadle.workers.drafts.costs import StepCosts, spare_cost
from treadle.workers.drafts.drafter import MAX_DRAFT_TOKENS, Draft, Drafter
from treadle.workers.engine.request_state import RequestState
from treadle.workers.engine.steps import Drafts
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.sequences import Chunk, Slot
from treadle.workers.models.transformer import Transformer


class Speculator:
    """Asks its drafters in turn, the cheapest first. With none, nothing is ever drafted."""

    def __init__(
        self,
        drafters: Sequence[Drafter],
        cache: KvCacheManager,
        costs: StepCosts,
        max_tokens: int = MAX_DRAFT_TOKENS,
        draft_model: Transformer | None = None,
    ) -> None:
        self.drafters = drafters
        self.costs = costs
        self.draft_model = draft_model  # that one of the drafters runs, for the warm-up
        self.needs_last_tokens = False  # whether the last step that was drafted for must finish before the next begins
        self._cache = cache
        self._max_tokens = min(max_tokens, MAX_DRAFT_TOKENS, cache.max_draft_tokens)

    def draft(self, chunks: list[Chunk], requests: Mapping[int, RequestState], is_overlapped: bool) -> Drafts:
        """Return the drafts for a step in which every chunk decodes, with room reserved for them."""
        self.needs_last_tokens = False
        drafters = [drafter for drafter in self.drafters if drafter.may_pay(len(chunks))]
        if not drafters:
            return {}
        max_tokens = min(self._max_tokens, self.costs.max_rows // len(chunks) - 1)
        drafts = [requests[chunk.slot.request_id].empty_draft(max_tokens) for chunk in chunks]
        for drafter in drafters:
            self.needs_last_tokens |= drafter.propose(drafts, is_overlapped)
        proposed = [draft for draft in drafts if draft.tokens]
        self._limit_slowdown(drafts)
        for draft in proposed:
            del draft.tokens[self._cache.reserve_draft(draft.slot, len(draft.tokens)) :]
        reserved = {draft.slot: draft.tokens for draft in proposed if draft.tokens}
        self.needs_last_tokens |= bool(reserved)  # Nobody knows yet where the drafts end.
        return reserved

    def forget(self, slot: Slot) -> None:
        for drafter in self.drafters:
            drafter.forget(slot)

    def _limit_slowdown(self, drafts: list[Draft]) -> None:
        """Shorten the longest drafts, until their rows slow the stream with the shortest by at most `MAX_SLOWDOWN`."""
        proposals = [draft.tokens for draft in drafts]
        spare_rows = int(spare_cost(self.costs.free_rows + len(drafts), min(map(len, proposals))))
        for _ in range(sum(map(len, proposals)) - spare_rows):
            max(proposals, key=len).pop()
