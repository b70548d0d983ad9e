"""From a request's settings to the stages that have something to do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from treadle.kernels.backend import MAX_CANDIDATES
from treadle.kernels.host.history import Fusion, Penalty
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.history import has_dry, has_penalties


@dataclass(frozen=True, slots=True)
class Sampler:
    """A name that an order may hold."""

    letter: str
    label: str  # in the log, as llama-server writes it
    is_on: Callable[[SamplingParams], bool]
    spares_best: bool = False  # it only ever drops tokens, and never the best
    spellings: tuple[str, ...] = ()


SAMPLERS = {
    "top_k": Sampler("k", "top-k", lambda s: s.top_k > 0, True),
    "penalties": Sampler("e", "penalties", has_penalties),
    "dry": Sampler("d", "dry", has_dry),
    "top_n_sigma": Sampler("s", "top-n-sigma", lambda s: s.top_n_sigma > 0, True),
    "top_a": Sampler("o", "top-a", lambda s: s.top_a > 0, True),
    "tfs_z": Sampler("f", "tail-free", lambda s: s.tfs_z < 1, True, ("tfs", "tfs-z")),
    "typ_p": Sampler("y", "typical", lambda s: s.typical_p < 1, False, ("typ-p", "typ", "typical_p", "typical-p")),
    "top_p": Sampler("p", "top-p", lambda s: s.top_p < 1, True, ("nucleus",)),
    "min_p": Sampler("m", "min-p", lambda s: s.min_p > 0, True),
    "xtc": Sampler("x", "xtc", lambda s: s.xtc_probability > 0 and s.xtc_threshold <= 0.5),
    "temperature": Sampler(
        "t",
        "temperature",
        lambda s: s.temperature != 1 or s.dynatemp_range > 0 or s.smoothing_factor > 0,
        False,
        ("temp",),
    ),
    "adaptive_p": Sampler("a", "adaptive-p", lambda s: s.adaptive_target >= 0),
}

# These stages see each candidate. Before them, a row must leave the backend.
NEED_CANDIDATES = frozenset({"tfs_z", "typ_p", "shaped_temperature", "adaptive_p"})
_PENALTIES: dict[str, Penalty] = {"penalties": "PENALTIES", "dry": "DRY"}


def plan_chain(settings: SamplingParams, vocab_size: int) -> tuple[str, ...]:
    """The names of the stages that give this request's distribution, with no idle one among them."""
    names = [name for name in settings.samplers if SAMPLERS[name].is_on(settings)]
    if settings.top_k >= vocab_size:
        names = [name for name in names if name != "top_k"]
    if settings.mirostat:
        names = [name for name in names if name in ("penalties", "dry")]
        names += ["temperature"] * (settings.temperature != 1) + [f"mirostat_{settings.mirostat}"]
    elif settings.dynatemp_range > 0 or (settings.smoothing_factor > 0 and settings.temperature > 0):
        names = ["shaped_temperature" if name == "temperature" else name for name in names]
    if "adaptive_p" in names:
        names = [*(name for name in names if name != "adaptive_p"), "adaptive_p"]
    if settings.temperature <= 0 and "temperature" in names:  # Nothing after it can change a lone token.
        del names[names.index("temperature") :]
        while names and SAMPLERS[names[-1]].spares_best:
            names.pop()
        names.append("greedy")
    return tuple(names)


def end_on_backend(chain: tuple[str, ...], settings: SamplingParams) -> int:
    """The place in the chain of the first stage that is done on candidates."""
    for place, name in enumerate(chain):
        if (
            (name == "top_k" and settings.top_k <= MAX_CANDIDATES)
            or (name == "xtc" and xtc_tokens(settings) > MAX_CANDIDATES)
            or name in NEED_CANDIDATES
            or name == "greedy"
        ):
            return place
    return len(chain)


def xtc_tokens(settings: SamplingParams) -> float:
    """How many of the best tokens tell what XTC drops: all that can reach its threshold, and those it must leave."""
    return 1 / max(settings.xtc_threshold, 1 / MAX_CANDIDATES) + 1 + settings.min_keep


def plan_fusion(chain: tuple[str, ...], end: int, settings: SamplingParams) -> Fusion:
    """The penalties next to the place where a row leaves the backend."""
    if end == len(chain):
        return Fusion()
    before = _leading_penalties(reversed(chain[:end]))[::-1]
    if chain[end] != "top_k":
        return Fusion(before)
    return Fusion(before, settings.top_k, _leading_penalties(chain[end + 1 :]))


def _leading_penalties(names: Iterable[str]) -> tuple[Penalty, ...]:
    found: list[Penalty] = []
    for name in names:
        if name not in _PENALTIES or _PENALTIES[name] in found:
            break
        found.append(_PENALTIES[name])
    return tuple(found)


def whole_row_stage(settings: SamplingParams, vocab_size: int) -> str | None:
    """The stage, if any, that needs candidates before anything has cut the vocabulary down."""
    for name in plan_chain(settings, vocab_size):
        if name in NEED_CANDIDATES:
            return "temperature" if name == "shaped_temperature" else name
        if name in ("min_p", "top_a", "top_n_sigma") or (name == "top_k" and settings.top_k <= MAX_CANDIDATES):
            break
    return None


def describe_order(settings: SamplingParams) -> str:
    names = [name for name in settings.samplers if name != "adaptive_p"]
    last = "adaptive-p" if "adaptive_p" in settings.samplers and settings.adaptive_target >= 0 else "dist"
    if settings.mirostat:
        names = [*(name for name in names if name in ("penalties", "dry")), "temperature"]
        last = f"mirostat-{settings.mirostat}"
    return " -> ".join(["logit-bias", *(SAMPLERS[name].label for name in names), last])
