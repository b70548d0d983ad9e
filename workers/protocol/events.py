"""What a worker reports of a request: its prompt's progress, its tokens and text, and how it finished."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import msgspec

FinishReason = Literal[
    "eos",  # an end token
    "stop",  # a stop string
    "length",  # `max_tokens`, or a full context
    "cancelled",
    "error",  # the worker's fault
    "impossible",  # the request's own fault, such as a grammar that allows no token
]


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """One token's log-probability and the likeliest alternatives: after guidance, before any sampler."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """How far a prompt's prefill has come. It only ever grows, and is complete before the first token is reported."""

    tokens: int  # computed or cached
    cached_tokens: int
    seconds: float  # since arrival at the worker
    logprobs: tuple[TokenLogprobs, ...] = ()  # of the next prompt tokens not yet scored. The very first token has none

    @staticmethod
    def joined(events: Iterable["GenerationEvent"]) -> "PromptProgress | None":
        """The latest progress among one request's events, with the logprobs of them all."""
        reports = [event.progress for event in events if event.progress]
        if not reports:
            return None
        return replace(reports[-1], logprobs=tuple(chain.from_iterable(report.logprobs for report in reports)))


@dataclass(frozen=True, slots=True)
class Finish:
    """Why a request ended, and what it cost this worker."""

    reason: FinishReason
    detail: str = ""  # the stop string, or the error's cause
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    prompt_seconds: float = 0.0  # from arrival at the worker to the first token
    generation_seconds: float = 0.0  # from the first token to the last
    shifted: bool = False  # there was a context shift
    embedding: bytes = b""  # little-endian float32, not normalised
    prefilled_tokens: int = 0  # the tokens that were computed or found in the cache, summed over its sequences
    rewound_tokens: int = 0  # generated, and then taken back for a banned phrase
    is_preempted: bool = False  # it was "cancelled" only to make room, and can resume from the tokens reported
    restored_tokens: int = 0  # those of `cached_tokens` that the page store read


class GenerationEvent(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What is new in a request since its last event. Exactly one of its events has a `finish`, and that is its last.

    Each token makes one. A `Struct` is far cheaper to make and to decode than a dataclass, and the collector skips it.
    """

    request_id: int
    tokens: tuple[int, ...] = ()  # the token that ends a generation is among them
    text: str = ""  # may lag behind the tokens while it could be the start of a stop string
    logprobs: tuple[TokenLogprobs, ...] = ()  # one for each token, if asked for
    finish: Finish | None = None
    sampler_state: float | None = None  # what mirostat or adaptive-p carries on from the last of the tokens
    progress: PromptProgress | None = None  # comes before the tokens

    @property
    def logprob_entries(self) -> int:
        """How many logprobs the event holds, alternatives included. It is a measure of the event's size."""
        prompt_logprobs = self.progress.logprobs if self.progress else ()
        return sum(len(run) * (1 + len(run[0].top)) for run in (self.logprobs, prompt_logprobs) if run)

    def followed_by(self, later: "GenerationEvent") -> "GenerationEvent":
        """This event and the request's next, as one."""
        return GenerationEvent(
            self.request_id,
            self.tokens + later.tokens,
            self.text + later.text,
            self.logprobs + later.logprobs,
            later.finish,
            later.sampler_state if later.tokens else self.sampler_state,
            PromptProgress.joined((self, later)) if later.progress else self.progress,
        )

    @staticmethod
    def joined(events: list["GenerationEvent"]) -> "GenerationEvent":
        """Any number of one request's events as one. It takes linear time."""
        if len(events) == 1:
            return events[0]
        return GenerationEvent(
            events[-1].request_id,
            tuple([token for event in events for token in event.tokens]),
            "".join([event.text for event in events]),
            tuple([logprobs for event in events for logprobs in event.logprobs]),
            events[-1].finish,
            next((event.sampler_state for event in reversed(events) if event.tokens), None),
            PromptProgress.joined(events),
        )
