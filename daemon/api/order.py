"""Sampler order. Treadle has one, and accepts any other that would give this request the same tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.daemon.api.errors import FieldError
from treadle.daemon.api.fields import BadValueError, Field, integer, strings
from treadle.workers.protocol import Sampling

MAX_STAGES = 64

# The stages in order, each with the test of whether it does anything.
STAGES: dict[str, Callable[[Sampling], bool]] = {
    "top_k": lambda s: s.top_k > 0,
    "penalties": lambda s: (
        s.repeat_last_n != 0 and (s.repeat_penalty, s.presence_penalty, s.frequency_penalty) != (1, 0, 0)
    ),
    "dry": lambda s: s.dry_multiplier > 0 and s.dry_base >= 1 and s.dry_penalty_last_n != 0,
    "top_p": lambda s: s.top_p < 1,
    "min_p": lambda s: s.min_p > 0,
    "temperature": lambda s: s.temperature != 1,
}
LETTERS = {"k": "top_k", "e": "penalties", "d": "dry", "p": "top_p", "m": "min_p", "t": "temperature"}
SPELLINGS = {"top-k": "top_k", "top-p": "top_p", "nucleus": "top_p", "min-p": "min_p", "temp": "temperature"}
KOBOLD_NUMBERS = {0: ("top_k",), 2: ("top_p", "min_p"), 5: ("temperature",), 6: ("penalties", "dry")}


def _names(value: Any) -> list[str]:
    if isinstance(value, str) and len(value) <= MAX_STAGES:
        return [LETTERS.get(letter, letter) for letter in value]
    strings(MAX_STAGES, 64)(value)  # only to check: it drops repeats, and a repeated stage runs again
    return [SPELLINGS.get(name, name) for name in value]


def _numbers(value: Any) -> list[str]:
    if not isinstance(value, list) or len(value) > MAX_STAGES:
        raise BadValueError(f"must be a list of at most {MAX_STAGES} numbers")
    return [name for each in value for name in KOBOLD_NUMBERS.get(integer()(each), ("",))]


ORDER_FIELDS = (Field("samplers", _names), Field("sampler_order", _numbers))


def check_order(field: str, asked: Sequence[str], sampling: Sampling) -> None:
    acting = [name for name, acts in STAGES.items() if acts(sampling)]
    if [name for name in asked if name in acting] != acting:
        raise FieldError(
            field, f"asks for a custom order, which Treadle does not support: this request runs {', '.join(acting)}"
        )
