"""A generation on KoboldCpp's own routes: its fields, defaults and meanings, to a request."""

import math
from typing import Any

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.model import Field, Table, flag, integer
from treadle.daemon.fields.sampler_order import KOBOLD_ORDER
from treadle.daemon.fields.unsupported import lacking
from treadle.daemon.generation.builder import GENERATION_FIELDS, build_requests
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.preprocessing import prompts
from treadle.daemon.preprocessing.truncation import LAST_TOKENS, MEMORY_FIELDS, context_tokens, prompt_room, trimmed
from treadle.kernels.backend import PAGE_TOKENS
from treadle.workers.protocol.events import Finish
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SAMPLING_PARAMS

MAX_BIAS = 100.0
PENALTY_NAMES = ("repeat_penalty", *SAMPLING_PARAMS["repeat_penalty"].aliases)

# Those that differ from Treadle's own. The server's flags come before them.
DEFAULTS: Json = {
    "max_tokens": 180,
    "temperature": 0.75,
    "top_k": 100,
    "top_p": 0.92,
    "min_p": 0.0,
    "repeat_last_n": 320,
    "dry_penalty_last_n": 320,
    "dry_sequence_breakers": (),
    "xtc_threshold": 0.2,
    "samplers": KOBOLD_ORDER.read([6, 0, 1, 3, 4, 2, 5]),
}
# What KoboldCpp takes a zero to mean: a random seed, the last token, and the whole context.
ZEROS = {"seed": -1, "repeat_last_n": 1, "dry_penalty_last_n": -1}
# /v1/completions takes these too.
STORY_FIELDS = (*MEMORY_FIELDS, Field("trim_stop", flag, True), Field("singleline", flag, False))


def generation_table(streamed: bool) -> Table:
    shared = {each.name: each for each in GENERATION_FIELDS}
    length = shared["max_tokens"]
    own = (
        Field("prompt", prompts.parts, ()),
        Field("stream", lambda _: streamed, streamed),  # the route decides
        Field("max_tokens", length.read, None, length.aliases, is_neutral=lambda count: count == -1),
        *(Field(name, shared["repeat_penalty"].read) for name in PENALTY_NAMES),
        Field("n", lacking("n", "several answers", integer(1), lambda count: count == 1).read, aliases=("n_cmpl",)),
        lacking("logprobs", "logprobs on this route", flag),
        *STORY_FIELDS,
    )
    return Table(*GENERATION_FIELDS, *own)


def stops(values: Json) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*values["stop"], *"\n" * values["singleline"])))


def kept_stop(values: Json, ending: Finish) -> str:
    """What goes after an answer's text."""
    return ending.detail if ending.reason == "stop" and not values["trim_stop"] else ""


def default(service: Deployment, name: str) -> Any:
    return service.defaults.get(name, DEFAULTS[name])


def build_request(service: Deployment, given: Json) -> EngineRequest:
    values = _settled(service, given)
    model = service.model
    context, prefix = context_tokens(values, model), _negative_prefix(service, values)
    if prefix:  # the two sequences share the pool, and each rounds its prompt and its answer up to a page
        context = min(context, service.fleet.config.pool_tokens // 2 - 2 * PAGE_TOKENS)
    else:
        values["cfg_scale"] = 1.0
    room = prompt_room(context, values["max_tokens"]) - len(prefix)
    if prefix and room < LAST_TOKENS:
        raise FieldError("negative_prompt", f"leaves no room for the prompt in a context of {context} tokens")
    prompt = trimmed(values["memory"], values["prompt"], room, model)
    # The prefix brings a BOS of its own if the model wants one.
    negative = (*prefix, *prompt[prompt[0] == prefix[0] == model.tokenizer.vocabulary.bos :]) if prefix else ()
    left = context - max(len(prompt), len(negative))
    values["max_tokens"] = left if values["max_tokens"] < 0 else min(values["max_tokens"], left)
    return build_requests(service, values, prompt, None, negative=negative)[0]


def _settled(service: Deployment, given: Json) -> Json:
    """The values, as the other dialects would say the same."""
    values = given | {name: meaning for name, meaning in ZEROS.items() if given[name] == 0} | {"n": 1}
    values["samplers"] = given["sampler_order"] if given["samplers"] is None else given["samplers"]
    values["repeat_penalty"] = max((given[name] for name in PENALTY_NAMES if given[name] is not None), default=None)
    values["logit_bias"] = [
        (target, bias if bias == -math.inf else max(-MAX_BIAS, min(bias, MAX_BIAS)))
        for target, bias in given["logit_bias"] or ()
    ]
    values["stop"] = stops(given)
    return values | {name: default(service, name) for name in DEFAULTS if values[name] is None}


def _negative_prefix(service: Deployment, values: Json) -> list[int]:
    """What goes before the whole prompt to make the negative sequence. Empty if there is no guidance."""
    scale = service.sampling.cfg_scale if values["cfg_scale"] is None else values["cfg_scale"]
    negative = service.negative_prompt(values)
    if scale == 1 or not negative:
        return []
    return prompts.encode_parts(
        "negative_prompt", [negative + "\n"], service.model, add_special=True, parse_special=True
    )
