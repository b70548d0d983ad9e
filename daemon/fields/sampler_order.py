"""The order of the samplers, as names, letters or KoboldCpp's numbers."""

import logging
import re
from typing import Any

from treadle.daemon.fields.model import BadValueError, Field, integer, strings
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.order import SAMPLERS, describe_order, whole_row_stage

log = logging.getLogger(__name__)

MAX_STAGES = 64
MAX_REPEATS = 2  # of one sampler: on whole rows each turn takes milliseconds from everybody
SPELLINGS = {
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
# Front ends list these too. Mirostat has a fixed place, and `peer_fields` refuses the others' settings unless off.
PASSED_OVER = frozenset({"mirostat", "epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty", "no_repeat_ngram"})
KOBOLD_NUMBERS = {
    0: ("top_k",),
    1: ("top_a",),
    2: ("top_p", "min_p"),
    3: ("tfs_z",),
    4: ("typ_p",),
    5: ("temperature", "top_n_sigma"),
    6: ("penalties",),
}


def spelt_out(value: Any) -> list[str]:
    """A list of names, or one string of letters or of names with separators."""
    if isinstance(value, str) and len(value) <= 32 * MAX_STAGES:
        is_named = value in SPELLINGS or re.search("[;, ]", value)
        value = re.findall("[^;, ]+", value) if is_named else list(value)
    strings(MAX_STAGES, 64)(value)  # only to check: it drops repeats, and a repeated stage runs again
    return list(value)


def _few_enough(order: tuple[str, ...]) -> tuple[str, ...]:
    if any(order.count(name) > MAX_REPEATS for name in order):
        raise BadValueError(f"may name a sampler at most {MAX_REPEATS} times")
    return order


def names(value: Any) -> tuple[str, ...]:
    """Front ends list every sampler that they know of, some under two names: each runs under the first only."""
    first_spellings: dict[str, str] = {}
    listed = [name for name in spelt_out(value) if name and name not in PASSED_OVER]
    if unknown := [name for name in listed if name not in SPELLINGS]:
        raise BadValueError(f"names {unknown[0]!r}, which is none of {', '.join(SAMPLERS)}")
    known = [(SPELLINGS[each], each) for each in listed]
    return _few_enough(tuple(name for name, each in known if first_spellings.setdefault(name, each) == each))


def _numbers(value: Any) -> tuple[str, ...] | None:
    """KoboldCpp gives DRY, XTC and adaptive-p no number, since their places are fixed."""
    if not isinstance(value, list) or len(value) > MAX_STAGES // 2:
        raise BadValueError(f"must be a list of at most {MAX_STAGES // 2} numbers")
    listed = [name for each in value for name in KOBOLD_NUMBERS[integer(0, max(KOBOLD_NUMBERS))(each)]]
    return _few_enough(("dry", *listed, "xtc", "adaptive_p")) if listed else None


KOBOLD_ORDER = Field("sampler_order", _numbers)


class WholeRowNotice:
    """Tells the operator, once for each stage, that some chain is slow and what would make it cheap."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._told: set[str] = set()

    def check(self, sampling: SamplingParams) -> None:
        if (name := whole_row_stage(sampling, self._vocab_size)) and name not in self._told:
            self._told.add(name)
            log.info(
                "%s needs whole rows of logits in the order %s: a top-k of up to 1024, or min-p, before it is cheaper",
                SAMPLERS[name].label,
                describe_order(sampling),
            )
