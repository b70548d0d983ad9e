"""Reads the order of the samplers, from names, letters or KoboldCpp's numbers."""

import re
from typing import Annotated, Any

from treadle.daemon.fields.types import integer, read_strings, reader
from treadle.workers.sampling.stages import SAMPLERS

MAX_STAGES = 64
MAX_NAME_CHARACTERS = 64
MAX_REPEATS = 2  # of one sampler: a pass over the full vocabulary delays every request by milliseconds

# Each way to write a sampler, and its own name.
SAMPLER_SPELLINGS = {
    spelling: name
    for name, sampler in SAMPLERS.items()
    for spelling in (name, name.replace("_", ""), sampler.label, sampler.letter, *sampler.spellings)
} | {
    # text-generation-webui's names for parts of our stages, which front ends copy
    "repetition_penalty": "penalties",
    "presence_penalty": "penalties",
    "frequency_penalty": "penalties",
    "dynamic_temperature": "temperature",
    "quadratic_sampling": "temperature",
}
# Front ends list these too. Mirostat has a fixed place, and the others' settings are refused unless they are off.
IGNORED_NAMES = frozenset({"mirostat", "epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty", "no_repeat_ngram"})
KOBOLD_NUMBERS = {
    0: ("top_k",),
    1: ("top_a",),
    2: ("top_p", "min_p"),
    3: ("tfs_z",),
    4: ("typ_p",),
    5: ("temperature", "top_n_sigma"),
    6: ("penalties",),
}

_read_kobold_number = reader(Annotated[int, integer(0, max(KOBOLD_NUMBERS))])


def read_sampler_names(value: Any) -> tuple[str, ...]:
    """The order that `samplers` gives. Front ends list some samplers under two names: only the first name counts."""
    order = []
    first_spellings: dict[str, str] = {}
    for spelling in _listed_spellings(value):
        if not spelling or spelling in IGNORED_NAMES:
            continue
        if spelling not in SAMPLER_SPELLINGS:
            raise ValueError(f"names {spelling!r}, which is none of {', '.join(SAMPLERS)}")
        name = SAMPLER_SPELLINGS[spelling]
        if first_spellings.setdefault(name, spelling) == spelling:
            order.append(name)
    return _within_repeats(order)


def read_kobold_order(value: Any) -> tuple[str, ...] | None:
    """The order that `sampler_order` gives, if any. DRY, XTC and adaptive-p have no number, and fixed places."""
    if not isinstance(value, list) or len(value) > MAX_STAGES // 2:
        raise ValueError(f"must be a list of at most {MAX_STAGES // 2} numbers")
    listed = [name for number in value for name in KOBOLD_NUMBERS[_read_kobold_number(number)]]
    return _within_repeats(["dry", *listed, "xtc", "adaptive_p"]) if listed else None


def unknown_samplers(value: Any) -> list[str]:
    """The names in `value` that are no sampler of ours. A flag or a file may not hold even the ignored ones."""
    return [spelling for spelling in _listed_spellings(value) if spelling not in SAMPLER_SPELLINGS]


def _listed_spellings(value: Any) -> list[str]:
    """The items of a list, or of one string of letters or of names with separators."""
    if isinstance(value, str) and len(value) <= 32 * MAX_STAGES:
        has_names = value in SAMPLER_SPELLINGS or re.search("[;, ]", value)
        value = re.findall("[^;, ]+", value) if has_names else list(value)
    read_strings(value, MAX_STAGES, MAX_NAME_CHARACTERS)  # Only a check: its result drops repeats, which we keep.
    return list(value)


def _within_repeats(order: list[str]) -> tuple[str, ...]:
    if any(order.count(name) > MAX_REPEATS for name in order):
        raise ValueError(f"may name a sampler at most {MAX_REPEATS} times")
    return tuple(order)
