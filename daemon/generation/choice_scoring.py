"""Builds the requests that score given choices after one prompt: one request for each choice.

Each is the prompt followed by a choice, and scores only the tokens after those that all of them share. So the shared
tokens may come from the prefix cache, and a worker that gets the requests together computes them once.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from treadle.daemon.chat.resume_points import common_tokens
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.generation.limits import MAX_BATCH_TOKENS
from treadle.daemon.preprocessing.prompts import checked_prompt
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.tokenizer import Tokenizer

# How many of the prompt's last tokens are tokenised again with each choice. A choice can only change the last word.
RETOKENISED_TOKENS = 32


def build_choice_requests(
    base: EngineRequest, choices: Sequence[str], model: ServedModel, request_ids: Iterator[int]
) -> list[EngineRequest]:
    """`base` is the request that computes the prompt alone."""
    if len(choices) * len(base.prompt) > MAX_BATCH_TOKENS:
        raise FieldError("choices", f"times the prompt's tokens may be at most {MAX_BATCH_TOKENS}")
    prompts = []
    for index, choice in enumerate(choices):
        checkpoint()
        tokens = _continued(base.prompt, choice, model.tokenizer)
        prompts.append(checked_prompt(f"choices[{index}]", tokens, model, is_answered=False))
    # Every choice is scored from the same place, even if only one of them merges with the prompt's last token.
    shared_tokens = min(min(common_tokens(base.prompt, prompt), len(prompt) - 1) for prompt in prompts)
    if not shared_tokens:
        raise FieldError("prompt", "must have at least one token that no choice merges with")

    scoring = replace(
        base,
        logprobs=0,
        scores_prompt=True,
        unscored_tokens=shared_tokens,
        history_tokens=shared_tokens - 1,  # A recurrent state is kept where the other choices will resume.
    )
    if not base.cache_prompt:  # The choices still share pages, under a salt that no other request can know.
        scoring = replace(scoring, cache_prompt=True, cache_salt=secrets.token_hex(16))
    return [replace(scoring, id=next(request_ids), prompt=prompt) for prompt in prompts]


def _continued(prompt: tuple[int, ...], text: str, tokenizer: Tokenizer) -> list[int]:
    """The tokens that the prompt and the text would have as one text. Nothing in `text` becomes a control token."""
    controls = tokenizer.vocabulary.control_tokens
    last_first = takewhile(lambda token: token not in controls, reversed(prompt[-RETOKENISED_TOKENS:]))
    ending = tokenizer.decode(reversed(list(last_first)))
    # The ending is tokenised with the text and without, so that a space which the tokenizer puts first cancels out.
    alone = tokenizer.encode_plain(ending, is_at_start=False) if ending else []
    joined = tokenizer.encode_plain(ending + text, is_at_start=False)
    unchanged = common_tokens(alone, joined)
    kept_tokens = len(prompt) - (len(alone) - unchanged)
    if kept_tokens < 0 or list(prompt[kept_tokens:]) != alone[unchanged:]:  # The prompt was given as other ids.
        return [*prompt, *tokenizer.encode_plain(text, is_at_start=False)]
    return [*prompt[:kept_tokens], *joined[unchanged:]]
