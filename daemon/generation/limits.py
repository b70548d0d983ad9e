"""The limits on a request that holds several prompts."""

from collections.abc import Callable

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.protocol.requests import EngineRequest

MAX_BATCH_TOKENS = 1 << 21  # of several prompts together
MAX_LOGPROB_ENTRIES = 1 << 22  # The daemon holds them all until the reply is sent.


def build_for_each_prompt(
    field: str, prompts: list[PromptParts], build: Callable[[str, PromptParts], list[EngineRequest]]
) -> list[EngineRequest]:
    """The requests of all the prompts, in order. `build` is given the name by which to refuse a prompt, and the prompt.

    It stops as soon as they have too many tokens, so that the rest are not tokenised.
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
    """Refuse requests that could bring too many logprobs. One prompt's answers are bounded by the slots and context."""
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
