"""Limits the prompt tokens and the logprobs of one API call, which may hold several prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.protocol.requests import EngineRequest

T = TypeVar("T")
R = TypeVar("R")

MAX_BATCH_TOKENS = 1 << 21  # the prompt tokens of all of one call's requests, if it has several prompts
MAX_LOGPROB_ENTRIES = 1 << 22  # The daemon holds them all until the reply is sent.
MIN_SHORTENED_TOKENS = 1 << 14  # That limit never cuts an answer shorter than this: the call is refused instead.


def build_for_each(
    field: str, items: Sequence[T], build: Callable[[str, T], R], count_tokens: Callable[[R], int]
) -> list[R]:
    """Build something of each of a field's items, in order.

    `build` takes the item's field name for error messages, such as "prompt[2]", and the item. `FieldError` is raised
    as soon as the total passes `MAX_BATCH_TOKENS`, so that the remaining items are not tokenised.
    """
    built = []
    total_tokens = 0
    for index, item in enumerate(items):
        checkpoint()
        built.append(build(f"{field}[{index}]" if len(items) > 1 else field, item))
        total_tokens += count_tokens(built[-1])
        if index > 0 and total_tokens > MAX_BATCH_TOKENS:
            raise FieldError(field, f"may take at most {MAX_BATCH_TOKENS} tokens in all")
    return built


def build_for_each_prompt(
    field: str, prompts: list[PromptParts], build: Callable[[str, PromptParts], list[EngineRequest]]
) -> list[EngineRequest]:
    """The requests of all the prompts, in order. `build` gives a request for each choice of one prompt."""
    built = build_for_each(field, prompts, build, lambda choices: len(choices) * sum(map(len, choices[0].prompts)))
    return list(chain.from_iterable(built))


def within_logprob_limit(requests: list[EngineRequest], may_shorten: bool) -> list[EngineRequest]:
    """Return one call's requests, or raise `FieldError` if they could produce more than `MAX_LOGPROB_ENTRIES`.

    An answer with no `max_tokens` may fill the context, which may be far more than it will use. With `may_shorten`,
    such answers get the length that the limit allows, and are not refused.
    """
    alternatives = requests[0].logprobs
    if alternatives is None:
        return requests
    scored_tokens = sum(len(request.prompt) for request in requests if request.scores_prompt)
    answer_budget_tokens = MAX_LOGPROB_ENTRIES // (1 + alternatives) - scored_tokens
    if sum(request.max_tokens for request in requests) <= answer_budget_tokens:
        return requests

    share_tokens = answer_budget_tokens // len(requests)
    if may_shorten and share_tokens >= MIN_SHORTENED_TOKENS:
        return [replace(request, max_tokens=min(request.max_tokens, share_tokens)) for request in requests]
    prompt_count = sum(request.choice == 0 for request in requests)
    raise FieldError(
        "prompt" if scored_tokens or prompt_count > 1 else "max_tokens",
        f"could bring more than {MAX_LOGPROB_ENTRIES} logprobs: ask for fewer tokens, answers or alternatives",
    )
