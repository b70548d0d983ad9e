"""Limits the prompt tokens and the logprobs of one API call, which may hold several prompts."""

from collections.abc import Callable

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.protocol.requests import EngineRequest

MAX_BATCH_TOKENS = 1 << 21  # the prompt tokens of all of one call's requests, if it has several prompts
MAX_LOGPROB_ENTRIES = 1 << 22  # The daemon holds them all until the reply is sent.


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


def check_logprob_entries(requests: list[EngineRequest], prompt_count: int) -> None:
    """Refuse a call whose reply could hold too many logprobs.

    With only one prompt, the answers' tokens are not counted: the slots and the context already bound them.
    """
    entries = 0
    for request in requests:
        if request.logprobs is None:
            continue
        prompt_tokens = len(request.prompt) if request.scores_prompt else 0
        answer_tokens = request.max_tokens if prompt_count > 1 else 0
        entries += (prompt_tokens + answer_tokens) * (1 + request.logprobs)
    if entries > MAX_LOGPROB_ENTRIES:
        raise FieldError(
            "prompt", f"could bring more than {MAX_LOGPROB_ENTRIES} logprobs: ask for fewer tokens or alternatives"
        )
