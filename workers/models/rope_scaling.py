"""The published ways to stretch a model's context, and what context a setting is good for."""

from dataclasses import dataclass
from math import exp, log, pi


@dataclass(frozen=True, slots=True)
class Stretch:
    name: str
    freq_base: float
    freq_scale: float
    is_yarn: bool = False


def stretches(
    base: float, dims: int, trained_tokens: int, tokens: int, scale: float = 1.0, is_yarn: bool = False
) -> list[Stretch]:
    """From a model that covers `trained_tokens` with `base` and `scale`. A new base leaves its scaling as it is."""
    times = max(1.0, tokens / trained_tokens)
    turns = max(trained_tokens * scale / (2 * pi), 2.0)  # of the fastest pair, over the trained context
    return [
        Stretch("linear", base, scale / times),
        Stretch("ntk", base * times ** (dims / max(dims - 2, 1)), scale, is_yarn),
        Stretch("gradient", base ** min(log(times * turns) / log(turns), 30 / log(max(base, 10), 10)), scale, is_yarn),
        Stretch("yarn", base, scale / times, is_yarn=True),
    ]


def tokens_covered(base: float, trained_tokens: int, freq_base: float, freq_scale: float) -> int:
    """The context of a setting, by the gradient rule run backwards. A lower base is not counted against it."""
    turns = max(trained_tokens / (2 * pi), 2.0)
    power = log(freq_base) / log(base) if freq_base > base > 1 else 1.0
    return round(trained_tokens * exp(min((power - 1) * log(turns), 20)) / freq_scale)
