"""Context shift: when a sequence fills its context, some of its middle is dropped and the rest moves down."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.workers.protocol.requests import EngineRequest

MAX_ANSWER_CONTEXTS = 8  # With context shift, an answer still ends when it is this many times as long as the context.


@dataclass(frozen=True, slots=True)
class ShiftRule:
    """When one sequence shifts, and which of its tokens it then drops."""

    limit_tokens: int  # the length at which it shifts
    keep_tokens: int  # these first tokens stay (llama.cpp's n_keep)
    discard_tokens: int  # this many after them are dropped (llama.cpp's n_discard)

    def replay(self, tokens: list[int]) -> None:
        """Drop from `tokens` what the shifts would have dropped by now. A resumed request starts with this."""
        if len(tokens) >= self.limit_tokens:
            shift_count = (len(tokens) - self.limit_tokens) // self.discard_tokens + 1
            del tokens[self.keep_tokens : self.keep_tokens + shift_count * self.discard_tokens]


@dataclass(frozen=True, slots=True)
class KvMove:
    """The copy of K and V that carries out a shift in one paged group. RoPE rotates each key back as it moves."""

    source_pages: Sequence[int]  # the sequence's page table before the shift
    target_pages: Sequence[int]  # its page table after the shift
    first_target_position: int
    source_positions: list[int]  # these go, in order, to `first_target_position` onwards
    group: int = 0  # its index among the paged groups


def shift_rules_for(request: EngineRequest, limits: list[int], bos: int | None) -> list[ShiftRule]:
    """Return the shift rule of each of a request's sequences, given the most tokens that each can hold.

    Raises ValueError if the kept tokens would leave too few to shift.
    """
    assert request.keep_tokens is not None
    rules: list[ShiftRule] = []
    for index, (prompt, limit) in enumerate(zip(request.prompts, limits, strict=True)):
        max_keep = max(0, limit - max(4, limit // 8))
        is_negative_prompt = index > 0
        if is_negative_prompt:  # Dropping it would end the guidance, so as much of it as possible is kept.
            keep = min(len(prompt), max_keep)
        elif request.keep_tokens < 0:
            keep = len(prompt)
        elif prompt[0] == bos:
            keep = request.keep_tokens + 1
        else:
            keep = request.keep_tokens
        if keep > max_keep or not max_keep:
            raise ValueError(
                f"would keep {min(keep, limit)} tokens, and a context of {limit} can keep at most {max_keep}"
            )
        rules.append(ShiftRule(limit, keep, _discard_tokens(request.discard_tokens, limit, keep)))
    return rules


def _discard_tokens(asked_tokens: int, limit_tokens: int, keep_tokens: int) -> int:
    """Return how many tokens a shift drops: what was asked for, or half of those not kept, within bounds.

    Each shift costs a pass over the context and rounds the keys again, so a shift must not be tiny. Nor may a shift
    drop nearly everything, since a banned phrase may yet make the request rewind its newest tokens.
    """
    movable_tokens = limit_tokens - keep_tokens
    discard_tokens = max(asked_tokens or movable_tokens // 2, limit_tokens // 16, 1)
    return min(discard_tokens, movable_tokens * 3 // 4)
