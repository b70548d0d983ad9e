"""Several prompts in one call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.model import BadValueError
from treadle.daemon.generation.builder import build_requests
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.preprocessing.prompts import Parts, parts
from treadle.workers.protocol.requests import EngineRequest

MAX_ANSWERS = 2048
MAX_TOKENS = 1 << 21  # of several prompts together
MAX_LOGPROB_ENTRIES = 1 << 22  # the daemon holds them all until the call ends
# These can be large, and come out the same for every prompt.
_BUILT_ONCE = ("logit_bias", "custom_token_bans", "banned_strings", "banned_tokens", "allowed_token_ids")


def prompt_list(value: Any) -> list[Parts]:
    """To both peers, a list without a token id in it is several prompts."""
    if not (isinstance(value, list) and value and all(isinstance(each, str | list) for each in value)):
        return [parts(value)]
    if len(value) > MAX_ANSWERS:
        raise BadValueError(f"may be a list of at most {MAX_ANSWERS}")
    return [parts(each) for each in value]


def each_built(
    field: str, given: list[Parts], build: Callable[[Parts, str], list[EngineRequest]]
) -> list[EngineRequest]:
    """`build` is given each prompt, and the name by which to refuse it."""
    requests: list[EngineRequest] = []
    tokens = 0
    for index, prompt in enumerate(given):
        built = build(prompt, f"{field}[{index}]" if len(given) > 1 else field)
        requests += built
        tokens += len(built) * sum(map(len, built[0].prompts))
        if index and tokens > MAX_TOKENS:
            raise FieldError(field, f"may take at most {MAX_TOKENS} tokens in all")
    return requests


def build_batch(
    service: Deployment,
    values: Json,
    encode: Callable[[Parts, str], tuple[int, ...]],
    logprobs: int | None,
    **more: Any,
) -> list[EngineRequest]:
    """Each prompt's choices in turn, with `more` fields of `EngineRequest` set."""
    if len(values["prompt"]) * values["n"] > MAX_ANSWERS:
        raise FieldError("n", f"times the number of prompts may be at most {MAX_ANSWERS}")
    first: EngineRequest | None = None

    def build(given: Parts, field: str) -> list[EngineRequest]:
        nonlocal first
        rest = values | dict.fromkeys(_BUILT_ONCE) if first else values
        built = build_requests(service, rest, encode(given, field), logprobs)
        first = first or built[0]
        sampling = replace(first.sampling, seed=built[0].sampling.seed)
        shared: Json = {
            "sampling": sampling,
            "allowed_mask": first.allowed_mask,
            "named_controls": first.named_controls,
        }
        return [replace(each, **shared, **more) for each in built]

    requests = each_built("prompt", values["prompt"], build)
    if logprobs is not None and sum(_logprob_tokens(requests, values["n"])) * (1 + logprobs) > MAX_LOGPROB_ENTRIES:
        raise FieldError(
            "prompt", f"could bring more than {MAX_LOGPROB_ENTRIES} logprobs: ask for fewer tokens or alternatives"
        )
    return requests


def _logprob_tokens(requests: list[EngineRequest], choices: int) -> Iterator[int]:
    """The answers to one prompt are already bounded by the slots and the context."""
    for each in requests:
        yield len(each.prompt) * each.scores_prompt + each.max_tokens * (len(requests) > choices)
