"""The interface between the engine and whatever proposes draft tokens.

A draft only decides which rows a step computes. Each token is still drawn from the model's own logits by its own random
number, so the output is the same with any draft, and with none.
"""

from dataclasses import dataclass, field
from typing import Protocol

from treadle.workers.kv_cache.sequences import Slot
from treadle.workers.sampling.state import SamplingState

MAX_DRAFT_TOKENS = 15


@dataclass(slots=True)
class Draft:
    """The draft for one decoding request in one step. It starts empty."""

    slot: Slot
    sampling_state: SamplingState
    max_tokens: int  # 0 for a request that cannot take a draft
    tokens_left: int  # the most that its answer may still get
    tokens: list[int] = field(default_factory=list)
    expected_tokens: float = 0  # how many of `tokens` will be accepted, on average


class Drafter(Protocol):
    """Proposes the next tokens for all the requests of a step."""

    def may_pay(self, streams: int) -> bool:
        """Whether any draft could be worth its cost in a step of this many streams. It must be quick."""

    def propose(self, drafts: list[Draft], is_overlapped: bool) -> bool:
        """Fill in each draft for which it has better tokens than an earlier drafter had.

        With `is_overlapped`, steps are launched before the host has seen the tokens of the step before, unless that one
        had drafts. The result says whether this drafter needs to see them in any case.
        """

    def forget(self, slot: Slot) -> None:
        """Drop what is kept for a request that has ended, or whose tokens a context shift has moved."""
