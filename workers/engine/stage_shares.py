"""Cuts the work of a model of several stages into steps that keep every stage busy. It has no tensors."""

from math import ceil

from treadle.workers.kv_cache.sequences import Chunk, Slot

PROMPT_STEPS_PER_STAGE = 4  # The budget grows only while the pending prompts would take this many steps a stage.
SMALLEST_BUDGET_SHARE = 0.25  # of `busy_tokens`
BUDGET_GROWTH = 1.5  # from one step to the next


class StageShares:
    """Says how much of the decoding and of the prefill one step gets, when one step is in flight for each stage."""

    def __init__(self, stages: int, batch_tokens: int, busy_tokens: int) -> None:
        self._stages = stages
        self._batch_tokens = batch_tokens
        self._busy_tokens = busy_tokens
        self._last_budget_tokens = 0  # 0 if the last step had no prefill

    def choose_decode_chunks(self, decode_chunks: list[Chunk], running: list[Slot]) -> list[Chunk]:
        """Return one step's part of the decode chunks. The slots of the steps in flight have none, but count too."""
        slots = list(dict.fromkeys(chunk.slot for chunk in decode_chunks))
        chosen = set(slots[: ceil(_count_streams(running) / self._stages)])
        return [chunk for chunk in decode_chunks if chunk.slot in chosen]

    def next_prefill_budget(self, prefilling: list[Slot], running: list[Slot]) -> int:
        """Return one step's budget for prefill. Call it once for each step.

        The later stages idle while the first works on a step that is larger than the one before it. So the budget
        starts small, and grows only as far as still cuts the prompts into many steps.
        """
        if not any(slot.has_started for slot in running) or not prefilling:
            self._last_budget_tokens = 0
        if not prefilling:
            return 0
        most_tokens = self._busy_tokens if _count_streams(running) else self._batch_tokens
        pending_tokens = sum(slot.pending_tokens * slot.token_cost for slot in prefilling)
        wanted_tokens = pending_tokens // (PROMPT_STEPS_PER_STAGE * self._stages)
        grown_tokens = min(wanted_tokens, ceil(BUDGET_GROWTH * self._last_budget_tokens))
        smallest_tokens = ceil(SMALLEST_BUDGET_SHARE * self._busy_tokens)
        self._last_budget_tokens = min(most_tokens, max(smallest_tokens, self._last_budget_tokens, grown_tokens))
        return self._last_budget_tokens


def _count_streams(running: list[Slot]) -> int:
    return sum(not slot.is_prefilling for slot in running)
