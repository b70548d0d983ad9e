"""The table of the sampler's stages: when each is active, and how it runs on candidates and on the full vocabulary.

A new sampler is one entry in `STAGES`, plus its own code: its parameters in `SamplingParams` and its name in
`DEFAULT_ORDER`, its form on candidates in kernels/cpu/sampling/candidates.c, and, if it can do without a sort, its form
over the full vocabulary in full_vocabulary.py.
"""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.kernels.device_sampling import DeviceStage
from treadle.kernels.host.history import Penalty
from treadle.kernels.sampling import MAX_CANDIDATES
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling import full_vocabulary
from treadle.workers.sampling.full_vocabulary import FullVocabularyRows
from treadle.workers.sampling.history import has_dry, has_penalties


def _never(params: SamplingParams) -> bool:
    return False


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplerStage:
    """One stage of a sampler chain."""

    # How a request names it. A stage with no letter cannot be named: `plan_chain` puts it in.
    label: str = ""  # in the log, as llama-server writes it
    letter: str = ""  # in an order that is one string of letters
    spellings: tuple[str, ...] = ()  # other servers' names for it
    is_active: Callable[[SamplingParams], bool] = _never  # whether it has anything to do, if the order names it
    variant_of: str | None = None  # the sampler whose place it takes

    # How it runs.
    on_candidates: str | None  # its name in the `enum stage` of kernels/cpu/api.h
    on_full_vocabulary: Callable[[FullVocabularyRows], None] | None  # If None, a row leaves the backend here.
    needs_candidates: Callable[[SamplingParams], bool] = _never  # whether a row must leave the backend here anyway
    fused_as: Penalty | None = None  # its name in `SamplingBackend.fused_top_k`, if it can be fused into a top-k
    on_device: DeviceStage | None = None  # its name in a `DeviceChain`, if a device can run it with no help

    # What it does to a row.
    keeps_best: bool = False  # It only ever drops tokens, and never the best.
    keeps_few: bool = False  # It usually leaves no more than `MAX_CANDIDATES` tokens.
    num_kept: Callable[[SamplingParams], int] | None = None  # if all that it does is to keep this many of the best

    def is_top_k_of_candidates(self, params: SamplingParams) -> bool:
        """Whether the backend's top-k does all of this stage, as it fetches the row's candidates."""
        return self.num_kept is not None and self.num_kept(params) <= MAX_CANDIDATES

    def leaves_backend(self, params: SamplingParams) -> bool:
        """Whether a row that comes to this stage with its full vocabulary goes on as candidates."""
        return self.on_full_vocabulary is None or self.is_top_k_of_candidates(params) or self.needs_candidates(params)


# When the rows of a batch wait for different stages, the stages run in this table's order.
STAGES = {
    "top_k": SamplerStage(
        label="top-k",
        letter="k",
        is_active=lambda params: params.top_k > 0,
        on_candidates="STAGE_TOP_K",
        on_full_vocabulary=full_vocabulary.top_k,
        keeps_best=True,
        num_kept=lambda params: params.top_k,
    ),
    "penalties": SamplerStage(
        label="penalties",
        letter="e",
        is_active=has_penalties,
        on_candidates="STAGE_PENALTIES",
        on_full_vocabulary=full_vocabulary.penalties,
        fused_as="PENALTIES",
        on_device="penalties",
    ),
    "dry": SamplerStage(
        label="dry",
        letter="d",
        is_active=has_dry,
        on_candidates="STAGE_DRY",
        on_full_vocabulary=full_vocabulary.dry,
        fused_as="DRY",
    ),
    "top_n_sigma": SamplerStage(
        label="top-n-sigma",
        letter="s",
        is_active=lambda params: params.top_n_sigma > 0,
        on_candidates="STAGE_TOP_N_SIGMA",
        on_full_vocabulary=full_vocabulary.top_n_sigma,
        keeps_best=True,
        keeps_few=True,
    ),
    "top_a": SamplerStage(
        label="top-a",
        letter="o",
        is_active=lambda params: params.top_a > 0,
        on_candidates="STAGE_TOP_A",
        on_full_vocabulary=full_vocabulary.top_a,
        keeps_best=True,
        keeps_few=True,
    ),
    "tfs_z": SamplerStage(
        label="tail-free",
        letter="f",
        spellings=("tfs", "tfs-z"),
        is_active=lambda params: params.tfs_z < 1,
        on_candidates="STAGE_TAIL_FREE",
        on_full_vocabulary=None,
        keeps_best=True,
    ),
    "typ_p": SamplerStage(
        label="typical",
        letter="y",
        spellings=("typ-p", "typ", "typical_p", "typical-p"),
        is_active=lambda params: params.typical_p < 1,
        on_candidates="STAGE_TYPICAL",
        on_full_vocabulary=None,
    ),
    "top_p": SamplerStage(
        label="top-p",
        letter="p",
        spellings=("nucleus",),
        is_active=lambda params: params.top_p < 1,
        on_candidates="STAGE_TOP_P",
        on_full_vocabulary=full_vocabulary.top_p,
        on_device="top_p",
        keeps_best=True,
    ),
    "min_p": SamplerStage(
        label="min-p",
        letter="m",
        is_active=lambda params: params.min_p > 0,
        on_candidates="STAGE_MIN_P",
        on_full_vocabulary=full_vocabulary.min_p,
        on_device="min_p",
        keeps_best=True,
        keeps_few=True,
    ),
    "xtc": SamplerStage(
        label="xtc",
        letter="x",
        is_active=lambda params: params.xtc_probability > 0 and params.xtc_threshold <= 0.5,
        on_candidates="STAGE_XTC",
        on_full_vocabulary=full_vocabulary.xtc,
        needs_candidates=lambda params: full_vocabulary.xtc_tokens_needed(params) > MAX_CANDIDATES,
    ),
    "temperature": SamplerStage(
        label="temperature",
        letter="t",
        spellings=("temp",),
        is_active=lambda params: params.temperature != 1 or params.dynatemp_range > 0 or params.smoothing_factor > 0,
        on_candidates="STAGE_TEMPERATURE",
        on_full_vocabulary=full_vocabulary.temperature,
        on_device="temperature",
    ),
    "adaptive_p": SamplerStage(
        label="adaptive-p",
        letter="a",
        is_active=lambda params: params.adaptive_target >= 0,
        on_candidates="STAGE_ADAPTIVE_P",
        on_full_vocabulary=None,
    ),
    # It has no setting, so it is the one sampler that is not in the default order.
    "infill": SamplerStage(
        label="infill",
        letter="i",
        is_active=lambda params: True,
        on_candidates="STAGE_INFILL",
        on_full_vocabulary=None,
    ),
    # A temperature that follows the entropy, or has smoothing, or both.
    "dynamic_temperature": SamplerStage(
        variant_of="temperature",
        on_candidates="STAGE_DYNAMIC_TEMPERATURE",
        on_full_vocabulary=None,
    ),
    # A temperature of 0 or less.
    "greedy": SamplerStage(
        variant_of="temperature",
        on_candidates="STAGE_GREEDY",
        on_full_vocabulary=None,
        on_device="greedy",
        num_kept=lambda params: 1,
    ),
    # Mirostat needs no form on candidates, since no stage that may come before it takes a row off the backend.
    "mirostat_1": SamplerStage(on_candidates=None, on_full_vocabulary=full_vocabulary.mirostat_1),
    "mirostat_2": SamplerStage(on_candidates=None, on_full_vocabulary=full_vocabulary.mirostat_2),
}

# The stages that a request's order may name.
SAMPLERS = {name: stage for name, stage in STAGES.items() if stage.letter}
