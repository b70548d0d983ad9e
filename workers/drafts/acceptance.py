"""How often a draft model's tokens are accepted, learnt for each request from the tokens that it went on to get."""

from bisect import bisect
from dataclasses import dataclass, field

# A token that won the draft model's draw by a wide margin is likelier to win the model's too. Margins, in logits, fall
# into the ranges between these, and each range has its own chance.
MARGIN_BOUNDS = (0.3, 0.7, 1.2, 2.0, 3.0, 4.5)
INITIAL_CHANCES = (0.35, 0.45, 0.55, 0.7, 0.8, 0.9, 0.97)
INITIAL_MEAN = 0.7
LEARNING_RATE = 0.04
# How far the mean moves back to `INITIAL_MEAN` in each step without a draft, so that one is tried again now and then.
FORGETTING_RATE = 0.001


@dataclass(slots=True)
class Acceptance:
    """The chance that a draft token is right, given that those before it are."""

    mean: float = INITIAL_MEAN  # of a token that is yet to be drawn
    by_margin: list[float] = field(default_factory=lambda: list(INITIAL_CHANCES))

    def chance(self, margin: float) -> float:
        return self.by_margin[bisect(MARGIN_BOUNDS, margin)]

    def record(self, margin: float, was_right: bool) -> None:
        index = bisect(MARGIN_BOUNDS, margin)
        self.by_margin[index] += (was_right - self.by_margin[index]) * LEARNING_RATE
        self.mean += (was_right - self.mean) * LEARNING_RATE

    def forget_a_little(self) -> None:
        self.mean += (INITIAL_MEAN - self.mean) * FORGETTING_RATE

    def copy(self) -> "Acceptance":
        return Acceptance(self.mean, self.by_margin.copy())
