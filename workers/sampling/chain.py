"""Plans a request's sampler chain: which stages run, in what order, and where.

The plan depends on the request alone and never on the batch, which is how a seed gives the same bits in any batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle.kernels.host.history import FusedPenalties, Penalty
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.stages import SAMPLERS, STAGES

_ALLOWED_WITH_MIROSTAT = ("penalties", "dry")


@dataclass(frozen=True, slots=True)
class SamplerChain:
    """A request's active stages in order. A position is an index into `stages`.

    On a backend with no fused top-k, the stages before `candidates_from` run over the full vocabulary, and the rest on
    candidates. A fused top-k applies the neighbouring penalties in the same call as the top-k. It takes over the stages
    from `fused_from` up to `fused_until`, which may lie on both sides of `candidates_from`.
    """

    stages: tuple[str, ...]  # keys of `STAGES`
    candidate_forms: tuple[str, ...]  # each one's `on_candidates`, or "" if it has none
    candidates_from: int
    leaves_backend: bool  # If not, the token is drawn from the full vocabulary.
    num_candidates: int  # how many the row needs when it leaves the backend, or 0 for every token that is left
    fused: FusedPenalties
    fused_from: int
    fused_until: int


def plan_chain(params: SamplingParams, vocab_size: int) -> SamplerChain:
    stages = _active_stages(params, vocab_size)
    leaving = (position for position, name in enumerate(stages) if STAGES[name].leaves_backend(params))
    candidates_from = next(leaving, len(stages))
    leaves_backend = candidates_from < len(stages)
    num_kept = STAGES[stages[candidates_from]].num_kept if leaves_backend else None
    fused = _plan_fusion(stages, candidates_from, params) if leaves_backend else FusedPenalties()
    fused_until = candidates_from
    if fused.after_top_k:
        fused_until += 1 + len(fused.after_top_k)  # the top-k itself, and the penalties after it
    return SamplerChain(
        stages=stages,
        candidate_forms=tuple(STAGES[name].on_candidates or "" for name in stages),
        candidates_from=candidates_from,
        leaves_backend=leaves_backend,
        num_candidates=num_kept(params) if num_kept else 0,
        fused=fused,
        fused_from=candidates_from - len(fused.before_top_k),
        fused_until=fused_until,
    )


def _active_stages(params: SamplingParams, vocab_size: int) -> tuple[str, ...]:
    """The names of the stages that give this request's distribution, with no idle one among them."""
    names = [name for name in params.samplers if SAMPLERS[name].is_active(params)]
    if params.top_k >= vocab_size:
        names = [name for name in names if name != "top_k"]
    if params.mirostat:
        names = [name for name in names if name in _ALLOWED_WITH_MIROSTAT]
        if params.temperature != 1:
            names.append("temperature")
        names.append(f"mirostat_{params.mirostat}")
    elif params.dynatemp_range > 0 or (params.smoothing_factor > 0 and params.temperature > 0):
        names = ["dynamic_temperature" if name == "temperature" else name for name in names]
    if "adaptive_p" in names:  # It learns from the draw, so it runs once, and last.
        names = [name for name in names if name != "adaptive_p"]
        names.append("adaptive_p")
    if params.temperature <= 0 and "temperature" in names:
        del names[names.index("temperature") :]  # Nothing after it can change a lone token.
        while names and STAGES[names[-1]].keeps_best:
            names.pop()
        names.append("greedy")
    return tuple(names)


def _plan_fusion(stages: tuple[str, ...], candidates_from: int, params: SamplingParams) -> FusedPenalties:
    """The penalties on either side of the position where a row leaves the backend."""
    nearest_first = _leading_penalties(reversed(stages[:candidates_from]))
    before = tuple(reversed(nearest_first))
    if stages[candidates_from] != "top_k":
        return FusedPenalties(before)
    return FusedPenalties(before, params.top_k, _leading_penalties(stages[candidates_from + 1 :]))


def _leading_penalties(names: Iterable[str]) -> tuple[Penalty, ...]:
    """The stages at the start of `names` that can be fused, up to the first that cannot or that repeats."""
    penalties: list[Penalty] = []
    for name in names:
        penalty = STAGES[name].fused_as
        if penalty is None or penalty in penalties:
            break
        penalties.append(penalty)
    return tuple(penalties)


def full_vocabulary_stage(settings: SamplingParams, vocab_size: int) -> str | None:
    """The sampler, if any, that makes this chain slow, by bringing the full vocabulary to the host to be sorted.

    Such a sampler runs only on candidates, and comes before any stage has cut the vocabulary down.
    """
    for name in _active_stages(settings, vocab_size):
        stage = STAGES[name]
        if stage.keeps_few or stage.is_top_k_of_candidates(settings):
            return None
        if stage.on_full_vocabulary is None:
            return stage.variant_of or name
    return None


def describe_order(settings: SamplingParams) -> str:
    """The order as llama-server logs it, with idle samplers too: `logit-bias -> top-k -> temperature -> dist`."""
    if settings.mirostat:
        names = [name for name in settings.samplers if name in _ALLOWED_WITH_MIROSTAT]
        names.append("temperature")
        draw = f"mirostat-{settings.mirostat}"
    else:
        names = [name for name in settings.samplers if name != "adaptive_p"]
        adaptive_p = SAMPLERS["adaptive_p"]
        draw = adaptive_p.label if "adaptive_p" in settings.samplers and adaptive_p.is_active(settings) else "dist"
    return " -> ".join(["logit-bias", *(SAMPLERS[name].label for name in names), draw])
