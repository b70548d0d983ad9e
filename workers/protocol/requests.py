"""What the daemon and a worker say to each other, and its msgpack form.

The daemon sends `CommandFrame` and a worker answers with `ReportFrame`s. Both sides run the same release, so the
form is private: each record travels as the list of its fields.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from typing import Any, Literal, Self

import msgpack

from treadle.kernels.backend import PAGE_TOKENS, pages_for
from treadle.workers.text.chat.answer_parser import REASONING_TAGS, ReasoningStart, ReasoningTags

MAX_LOGPROBS = 128
DEFAULT_ORDER = (
    *("top_k", "penalties", "dry", "top_n_sigma", "top_a", "tfs_z", "typ_p"),
    *("top_p", "min_p", "xtc", "temperature", "adaptive_p"),
)

FinishReason = Literal[
    "eos", "stop", "length", "cancelled", "error", "impossible"
]  # the last is the request's own fault
Pooling = Literal["mean", "last"]


@dataclass(frozen=True, slots=True)
class SamplingParamInfo:
    """What the door needs to know about a field of `SamplingParams`. The bounds are inclusive."""

    help: str
    low: float | None = None
    high: float | None = None
    aliases: tuple[str, ...] = ()


def _setting(default: Any, help: str, low: float | None = None, high: float | None = None, *aliases: str) -> Any:
    return field(default=default, metadata={"setting": SamplingParamInfo(help, low, high, aliases)})


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How a request's tokens are chosen. Each field is declared here once, with its default, range and aliases."""

    seed: int = _setting(0, "Fixes every random choice", 0, 2**64 - 1, "sampler_seed")
    samplers: tuple[str, ...] = _setting(DEFAULT_ORDER, "The stages to run, in order")
    temperature: float = _setting(0.8, "Divides the logits; 0 or less is greedy")
    dynatemp_range: float = _setting(0.0, "How far the temperature follows the entropy, either way; 0 is off")
    dynatemp_exponent: float = _setting(1.0, "The power of the entropy that it follows", 0, 1e3)
    smoothing_factor: float = _setting(0.0, "Bends the logits into a parabola below the best; 0 is off", 0, 1e3)
    smoothing_curve: float = _setting(1.0, "Above 1, makes that a cubic", 0, 1e3)
    top_k: int = _setting(128, "Keep this many tokens; 0 or less is off")
    top_p: float = _setting(0.95, "Keep the likeliest tokens that hold this mass; 1 is off", 0, 1)
    min_p: float = _setting(0.05, "Keep tokens with this share of the top probability; 0 is off", 0, 1)
    top_a: float = _setting(0.0, "Keep tokens with this share of the top probability's square; 0 is off")
    top_n_sigma: float = _setting(
        -1.0, "Keep logits within this many deviations of the best; 0 or less is off", None, None, "nsigma"
    )
    typical_p: float = _setting(1.0, "Keep the most typical tokens that hold this mass; 1 is off", 0, None, "typical")
    tfs_z: float = _setting(1.0, "Tail-free: the share of the curvature to keep; 1 is off", 0, None, "tfs")
    xtc_probability: float = _setting(0.0, "The chance of dropping the likeliest tokens; 0 is off", 0, 1)
    xtc_threshold: float = _setting(0.1, "The probability from which a token is among them; above 0.5 is off", 0, 1)
    min_keep: int = _setting(0, "The fewest tokens that top-p, min-p, typical, tail-free and XTC leave", 0)
    mirostat: int = _setting(0, "Mirostat 1 or 2 in place of the cuts; 0 is off", 0, 2, "mirostat_mode")
    mirostat_tau: float = _setting(5.0, "The surprise that it aims at, in bits", 0, 1e3)
    mirostat_eta: float = _setting(0.1, "Its learning rate", 0, 1e3)
    adaptive_target: float = _setting(-1.0, "Adaptive-p: the probability to aim at; below 0 is off", None, 1)
    adaptive_decay: float = _setting(0.9, "How much of its running average it keeps at each token", 0, 1)
    repeat_penalty: float = _setting(
        1.0, "Divides the logits of recent tokens; 1 is off", 1e-3, 1e3, "repetition_penalty", "rep_pen"
    )
    repeat_last_n: int = _setting(
        64, "Tokens that the penalties look back; 0 is off, -1 is all", -1, None, "rep_pen_range"
    )
    rep_pen_slope: float = _setting(1.0, "The share of that penalty for the older half of those; 0 and 1 are off")
    presence_penalty: float = _setting(0.0, "Subtracted from each recent token's logit", -1e3, 1e3)
    frequency_penalty: float = _setting(0.0, "Subtracted for each recent use of a token", -1e3, 1e3)
    dry_multiplier: float = _setting(0.0, "Penalty for extending a repeated run; 0 is off", 0, 1e3)
    dry_base: float = _setting(1.75, "Its growth with each further token; below 1 is off", 0, 1e3)
    dry_allowed_length: int = _setting(2, "The shortest run that is penalised", 0)
    dry_penalty_last_n: int = _setting(-1, "Tokens that DRY looks back; 0 is off, -1 is all", -1)
    dry_sequence_breakers: tuple[str, ...] = _setting(("\n", ":", '"', "*"), "Strings that end a run")
    logit_bias: tuple[tuple[int, float], ...] = _setting((), "Added to logits: distinct ids; -inf bans one")
    banned_strings: tuple[str, ...] = _setting((), "Phrases never to write, in any letter case")
    cfg_scale: float = _setting(1.0, "Guidance away from the negative prompt; 1 is off", 0, 1e3, "guidance_scale")
    ignore_eos: bool = _setting(False, "Ban every token that ends a generation", None, None, "ban_eos_token")


SAMPLING_PARAMS: dict[str, SamplingParamInfo] = {each.name: each.metadata["setting"] for each in fields(SamplingParams)}


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One generation. The door has checked it: every id is in the vocabulary and every number in its range."""

    id: int
    prompt: tuple[int, ...]  # not empty, and shorter than the context that a request may use
    max_tokens: int  # in all, `resume` included; 0 only fills the cache. A full context ends it too
    sampling: SamplingParams = SamplingParams()
    stops: tuple[str, ...] = ()  # none is empty
    logprobs: int | None = None  # how many alternatives to report beside each token's own; None reports nothing
    cache_prompt: bool = True  # if false, it neither reads the prefix cache nor adds to it
    tenant: str = ""  # cached pages are shared only within one
    choice: int = 0  # which of a prompt's n answers this is; it varies the random numbers
    resume_tokens: tuple[int, ...] = ()  # tokens that another worker already reported; only what follows is reported
    resume_sampler_state: float | None = None  # the `state` of the event that brought the last of them
    post_sampling: bool = False  # report logprobs of the distribution that was drawn from
    negative_prompt: tuple[int, ...] = ()  # guides if `cfg_scale` is not 1; both sequences must fit the pool together
    grammar: str = ""  # llguidance's form of what the answer must match, already checked
    allowed_mask: bytes = b""  # the bits of `Backend.mask`, for every token of the answer; empty allows all
    keep_tokens: int | None = None  # the context shifts when full, keeping this many; -1 is the prompt. None ends it
    discard_tokens: int = 0  # at each shift; 0 is half of those not kept
    shown_tokens: tuple[int, ...] = ()  # control tokens whose text is to appear in the events' text
    pooling: Pooling | None = None  # its ending brings the prompt's embedding; `max_tokens` is then 0
    scores_prompt: bool = (
        False  # report `PromptProgress` with the logprobs of the prompt's own tokens; not with `pooling`
    )
    reports_progress: bool = False  # report `PromptProgress` in any case
    resume_prompt_tokens: int = 0  # the `PromptProgress.tokens` that another worker already reported
    cache_salt: str = ""  # divides the tenant's cached pages further
    stop_tokens: tuple[int, ...] = ()  # these end the answer as the model's own end tokens do
    named_controls: tuple[int, ...] = ()  # control tokens whose text is in a stop string, DRY breaker or banned phrase
    reasoning_start: ReasoningStart = "never"  # where the answer starts, if stop strings are to pass over its reasoning
    reasoning_tags: ReasoningTags = REASONING_TAGS[0]
    grammar_prefix: str = ""  # the end of the prompt, where that is the start of what `grammar` must match

    @property
    def prompts(self) -> tuple[tuple[int, ...], ...]:
        """One for each of the request's sequences."""
        is_guided = self.negative_prompt and self.sampling.cfg_scale != 1
        return (self.prompt, self.negative_prompt) if is_guided else (self.prompt,)

    def sequence_limits(self, request_tokens: int, pool_pages: int) -> list[int]:
        """How long each sequence can get, on a worker of this size. Two share what their prompts leave of the pool."""
        if len(self.prompts) == 1:
            return [request_tokens]
        spare_pages = pool_pages - sum(pages_for(len(prompt)) for prompt in self.prompts)
        return [min(request_tokens, len(prompt) + spare_pages // 2 * PAGE_TOKENS) for prompt in self.prompts]

    def max_new_tokens(self, limits: list[int]) -> int:
        """The most tokens that can follow the prompt without a shift."""
        return min(limit - len(prompt) for prompt, limit in zip(self.prompts, limits, strict=True))


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """One token's log-probability and the likeliest alternatives: after guidance, before any sampler."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """How far a prompt has come. It only ever grows, and is complete before the first token is reported."""

    tokens: int  # computed or cached
    cached_tokens: int
    seconds: float  # since arrival at the worker
    logprobs: tuple[TokenLogprobs, ...] = ()  # of the next prompt tokens not yet scored. The very first token has none

    @staticmethod
    def joined(events: Iterable["GenerationEvent"]) -> "PromptProgress | None":
        if not (parts := [each.progress for each in events if each.progress]):
            return None
        return replace(parts[-1], logprobs=tuple(chain.from_iterable(each.logprobs for each in parts)))


@dataclass(frozen=True, slots=True)
class Finish:
    """Why a request ended, and what it cost this worker."""

    reason: FinishReason
    detail: str = ""  # the stop string, or the error's cause
    cached_tokens: int = 0  # prompt tokens that came from the cache
    prompt_seconds: float = 0.0  # from arrival at the worker to the first token
    generation_seconds: float = 0.0  # from the first token to the last
    shifted: bool = False
    embedding: bytes = b""  # little-endian float32, not normalised


@dataclass(frozen=True, slots=True)
class GenerationEvent:
    """A request's progress since its last event. Each request gets exactly one event with an ending, its last."""

    request_id: int
    tokens: tuple[int, ...] = ()  # the token that ends a generation is among them
    text: str = ""  # may lag behind the tokens while it could be the start of a stop string
    logprobs: tuple[TokenLogprobs, ...] = ()  # one for each token, if asked for
    finish: Finish | None = None
    sampler_state: float | None = None  # what mirostat or adaptive-p carries on from the last of the tokens
    progress: PromptProgress | None = None  # comes before the tokens

    @property
    def logprob_entries(self) -> int:
        runs = self.logprobs, self.progress.logprobs if self.progress else ()
        return sum(len(run) * (1 + len(run[0].top)) for run in runs if run)

    def followed_by(self, later: "GenerationEvent") -> "GenerationEvent":
        """This event and the request's next, as one."""
        tokens, logprobs = self.tokens + later.tokens, self.logprobs + later.logprobs
        state = later.sampler_state if later.tokens else self.sampler_state
        progress = PromptProgress.joined((self, later)) if later.progress else self.progress
        return GenerationEvent(self.request_id, tokens, self.text + later.text, logprobs, later.finish, state, progress)

    @staticmethod
    def joined(events: list["GenerationEvent"]) -> "GenerationEvent":
        """Any number of one request's events, as its client is to see them, in linear time."""
        if len(events) == 1:
            return events[0]
        return GenerationEvent(
            events[-1].request_id,
            tuple(chain.from_iterable(each.tokens for each in events)),
            "".join(each.text for each in events),
            tuple(chain.from_iterable(each.logprobs for each in events)),
            events[-1].finish,
            progress=PromptProgress.joined(events),
        )


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker's condition."""

    state: Literal["loading", "ready", "failed"] = "loading"
    pid: int = 0
    device: str = ""  # "cuda" if any layer is on a GPU, or else "cpu"
    kernels: str = ""  # an instruction set, "reference", "cuda", or two as "avx2+cuda"
    progress: float = 0.0  # of loading, from 0 to 1
    error: str = ""  # why it failed; a failed worker does nothing more, and ends none of its requests
    used_pages: int = 0  # held by running requests
    cached_pages: int = 0  # held only by the prefix cache
    total_pages: int = 0
    computed_tokens: int = 0  # this and the next eight count from the worker's start
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    steps: int = 0
    slot_steps: int = 0  # the running slots, summed over them
    preemptions: int = 0
    busy_seconds: float = 0.0  # in steps
    sampling_seconds: float = 0.0
    speed: float = 0.0  # tokens a second in its recent large steps; 0 until it has had one
    slots: int = 0  # this and the rest are what the worker settled on, once it is ready
    request_tokens: int = 0
    pool_bytes: int = 0
    placement: tuple[tuple[str, str, int, int], ...] = ()  # for each run of layers: device, its name, layers, bytes
    warning: str = ""  # why it is less than was asked for


@dataclass(frozen=True, slots=True)
class CommandFrame:
    """A frame to a worker, which takes the submissions first. Cancelling a request that has ended does nothing."""

    submit: tuple[EngineRequest, ...] = ()
    cancel: tuple[int, ...] = ()

    def pack(self) -> bytes:
        return _pack(self)

    @classmethod
    def unpack(cls, frame: bytes) -> Self:
        submit, cancel = _unpack(frame)
        return cls(tuple(_request(*each) for each in submit), cancel)


@dataclass(frozen=True, slots=True)
class ReportFrame:
    """A frame from a worker, with at most one event for each request."""

    status: WorkerStatus
    events: tuple[GenerationEvent, ...] = ()

    def pack(self) -> bytes:
        return _pack(self)

    @classmethod
    def unpack(cls, frame: bytes) -> Self:
        status, events = _unpack(frame)
        return cls(WorkerStatus(*status), tuple(_event(*each) for each in events))


def _pack(record: object) -> bytes:
    return msgpack.packb(record, default=lambda each: [getattr(each, name) for name in each.__slots__])


def _unpack(frame: bytes) -> Any:
    return msgpack.unpackb(frame, use_list=False)


def _request(id: int, prompt: Any, max_tokens: int, sampling: Any, *rest: Any) -> EngineRequest:
    return EngineRequest(id, prompt, max_tokens, SamplingParams(*sampling), *rest)


def _event(
    id: int, tokens: Any, text: str, logprobs: Any, ending: Any, state: float | None, progress: Any
) -> GenerationEvent:
    ending, progress = ending and Finish(*ending), progress and _progress(*progress)
    return GenerationEvent(id, tokens, text, _logprobs(logprobs), ending, state, progress)


def _progress(tokens: int, cached_tokens: int, seconds: float, logprobs: Any) -> PromptProgress:
    return PromptProgress(tokens, cached_tokens, seconds, _logprobs(logprobs))


def _logprobs(records: Any) -> tuple[TokenLogprobs, ...]:
    return tuple(TokenLogprobs(*each) for each in records)
