"""The published methods of extending a model's context through RoPE, and the context that a setting is good for."""

from dataclasses import dataclass
from math import exp, log, pi

MAX_BASE_DIGITS = 30  # The gradient rule's base stops at 10 to this power.
MAX_LOG_GROWTH = 20  # A setting is never taken to cover more than e to this power times the trained context.


@dataclass(frozen=True, slots=True)
class ContextExtension:
    """A RoPE base and scale that may extend a context, and the name of the method that they came from."""

    name: str
    freq_base: float
    freq_scale: float
    is_yarn: bool = False


def context_extensions(
    base: float, dims: int, trained_tokens: int, tokens: int, scale: float = 1.0, is_yarn: bool = False
) -> list[ContextExtension]:
    """Return each method's setting for a context of `tokens`.

    The model covers `trained_tokens` with `base` and `scale`. A new base leaves its scaling as it is.
    "gradient" is the rule that KoboldCpp uses.
    """
    growth = max(1.0, tokens / trained_tokens)
    ntk_base = base * growth ** (dims / max(dims - 2, 1))
    turns = _fastest_pair_turns(trained_tokens * scale)
    gradient_power = min(log(growth * turns) / log(turns), MAX_BASE_DIGITS / log(max(base, 10), 10))
    return [
        ContextExtension("linear", base, scale / growth),
        ContextExtension("ntk", ntk_base, scale, is_yarn),
        ContextExtension("gradient", base**gradient_power, scale, is_yarn),
        ContextExtension("yarn", base, scale / growth, is_yarn=True),
    ]


def tokens_covered(trained_base: float, trained_tokens: int, freq_base: float, freq_scale: float) -> int:
    """Return the context that a setting is good for, by inverting the gradient rule. A lowered base is ignored."""
    is_base_raised = trained_base > 1 and freq_base > trained_base
    power = log(freq_base) / log(trained_base) if is_base_raised else 1.0
    log_growth = min((power - 1) * log(_fastest_pair_turns(trained_tokens)), MAX_LOG_GROWTH)
    return round(trained_tokens * exp(log_growth) / freq_scale)


def _fastest_pair_turns(tokens: float) -> float:
    """Return how many turns the fastest pair makes over a context. That pair turns by one radian a token."""
    return max(tokens / (2 * pi), 2.0)
