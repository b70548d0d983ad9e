"""Limits the prompt tokens and the logprobs of one API call, which may hold several prompts."""

from collections.abc import Callable
from dataclasses import replace

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.protocol.requests import EngineRequest

MAX_BATCH_TOKENS = 1 << 21  # the prompt tokens of all of one call's requests, if it has several prompts
MAX_LOGPROB_ENTRIES = 1 << 22  # The daemon holds them all until the reply is sent.
MIN_SHORTENED_TOKENS = 1 << 14  # That limit never cuts an answer shorter than this: the call is refused instead.


def build_for_each_prompt(
    field: str, prompts: list[PromptParts], build: Callable[[str, PromptParts], list[EngineRequest]]
) -> list[EngineRequest]:
    """Build the requests of all the prompts, in order.

    `build` takes the prompt's field name for error messages, such as "prompt[2]", and the prompt. `FieldError` is
    raised as soon as the total passes `MAX_BATCH_TOKENS`, so that the remaining prompts are not tokenised.
    """
    requests: list[EngineRequest] = []
    total_tokens = 0
    for index, prompt in enumerate(prompts):
        checkpoint()
        choices = build(f"{field}[{index}]" if len(prompts) > 1 else field, prompt)
        requests += choices
        total_tokens += len(choices) * sum(map(len, choices[0].prompts))
        if index > 0 and total_tokens > MAX_BATCH_TOKENS:
            raise FieldError(field, f"may take at most {MAX_BATCH_TOKENS} tokens in all")
    return requests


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
