"""The `fields` section: what each route does with each kind of value in each request field.

A refusal is recorded whole. An answer is recorded as the values in which it differs from the answer without the field.
"""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, pairwise
from typing import Any

from benchmarks.behaviour.bodies import CHAT, COMPLETION, KOBOLD, KOBOLD_STREAM, TEXT, TOOL_MESSAGES, TOOLS, Body
from benchmarks.behaviour.client import Client, HttpCall
from benchmarks.behaviour.command import SMALL_SERVER, Invocation, Treadle, run_jobs
from benchmarks.behaviour.outcomes import leaves, reply_outcome
from benchmarks.behaviour.sections.field_names import (
    BOUNDED,
    GENERATION_FIELDS,
    IGNORED_FIELDS,
    SPECIAL_VALUES,
    SYNONYMS,
    UNSUPPORTED_FIELDS,
)

COMMON_VALUES: list[Any] = [None, True, False, 0, 1, -1, 0.5, "", "2", "x", [], {}]
RARE_VALUES: list[Any] = [
    2.0,
    2**31,
    1e31,
    "true",
    "false",
    "True",
    "0.5",
    "2.0",
    "1e0",
    " 2",
    "nan",
    ["a"],
    [1],
    {"a": 1},
]
FEW_VALUES: list[Any] = [None, 0, 1, "x"]
SHOWN_CHANGES = 6  # of an answer's values; a digest stands for them all


@dataclass(frozen=True)
class RouteFields:
    """A route, a body that it accepts, and the fields to vary. A dotted name leads into the body."""

    path: str
    body: Body
    fields: Sequence[str]
    values: Sequence[Any] = (*COMMON_VALUES, *RARE_VALUES)
    is_generation: bool = False


def _generation_route(path: str, body: Body, values: Sequence[Any]) -> RouteFields:
    return RouteFields(path, body, GENERATION_FIELDS, values, is_generation=True)


_MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
_PROMPT = {"prompt": "the cat the cat"}
# The logprobs of the distribution that was drawn from show a sampler's setting even when the tokens stay the same.
_REVEALING = {"n_probs": 1, "post_sampling_probs": True}
_NESTED_FIELDS = """
    messages.0.role messages.0.content messages.0.name messages.0.tool_calls messages.0.function_call messages.0.audio
    messages.1.content messages.1.refusal messages.1.reasoning_content messages.1.reasoning messages.1.tool_calls
    messages.1.tool_calls.0.id messages.1.tool_calls.0.type messages.1.tool_calls.0.function
    messages.1.tool_calls.0.function.name messages.1.tool_calls.0.function.arguments messages.2.tool_call_id
    messages.2.content messages.3.content.0.type messages.3.content.0.text tools.0.type tools.0.function
    tools.0.function.name tools.0.function.description tools.0.function.parameters tools.0.function.strict
    stream_options.include_usage messages tools tool_choice parallel_tool_calls add_generation_prompt
    continue_final_message chat_template_kwargs reasoning_effort reasoning_format include_reasoning temperature
"""
_NESTED_BODY = {
    "messages": [*TOOL_MESSAGES, {"role": "user", "content": [{"type": "text", "text": "Thanks"}]}],
    "tools": TOOLS,
    "stream_options": {},
}
_EMBEDDING_FIELDS = "input content model pooling encoding_format dimensions embd_normalize cache_prompt cache_salt"
_ROPE_FIELDS = "ctx trained_ctx base head_dim rope_scaling rope_freq_base rope_freq_scale"
_PLAN_FIELDS = """
    parallel ctx_size request_ctx batch_size cache_type_k cache_type_v gpu_layers tensor_split gpu_reserve gpu_memory
"""
ROUTES = (
    _generation_route(COMPLETION, _PROMPT, COMMON_VALUES + RARE_VALUES),
    _generation_route(CHAT, _MESSAGES | _REVEALING, COMMON_VALUES),
    _generation_route(TEXT, _PROMPT | _REVEALING, COMMON_VALUES),
    _generation_route(KOBOLD, _PROMPT | {"max_length": 6}, COMMON_VALUES),  # it has only text to show an effect
    RouteFields(KOBOLD_STREAM, _PROMPT, ["stream", "prompt", "n", "logprobs", "trim_stop"]),
    RouteFields("/apply-template", _NESTED_BODY, _NESTED_FIELDS.split()),
    RouteFields("/v1/embeddings", {"input": "Hi"}, _EMBEDDING_FIELDS.split()),
    RouteFields("/embedding", {"content": "Hi"}, _EMBEDDING_FIELDS.split(), COMMON_VALUES),
    RouteFields("/tokenize", {"content": "a<|im_end|>"}, ["content", "add_special", "parse_special", "with_pieces"]),
    RouteFields("/detokenize", {}, ["tokens"]),
    RouteFields("/api/extra/tokencount", _PROMPT, ["prompt", "special"]),
    RouteFields("/api/extra/detokenize", {}, ["ids"]),
    RouteFields("/api/extra/generate/check", {}, ["genkey"]),
    RouteFields("/api/extra/abort", {}, ["genkey"]),
    RouteFields("/workers/9/resume", {}, ["drain_timeout", "no_such_field"]),  # a good body gets as far as the 404
    RouteFields("/console/rope", {"ctx": 9000, "trained_ctx": 4096, "head_dim": 8}, _ROPE_FIELDS.split()),
    RouteFields("/console/plan", {"ctx_size": 4096, "parallel": 2, "gpu_memory": "1GiB"}, _PLAN_FIELDS.split()),
)


def record(treadle: Treadle, routes: Sequence[RouteFields] = ROUTES) -> dict[str, Any]:
    """Two servers share the routes, since one can keep only one core busy."""
    halves = {"even": routes[::2], "odd": routes[1::2]}
    recorded = run_jobs({name: partial(_record_routes, treadle, half) for name, half in halves.items() if half})
    return {case: outcome for outcomes in recorded.values() for case, outcome in outcomes.items()}


def _record_routes(treadle: Treadle, routes: Sequence[RouteFields]) -> dict[str, Any]:
    flags = f"-m chat.gguf {SMALL_SERVER} --request-ctx 512 --embeddings --seed 7 -n 2"
    outcomes = {}
    with treadle.serve(Invocation(flags)) as server:
        for route in routes:
            outcomes |= _record_route(server.client, route)
    return outcomes


def _record_route(client: Client, route: RouteFields) -> dict[str, Any]:
    plain = reply_outcome(client.send(HttpCall(route.path, route.body)))
    plain_values = dict(leaves(plain["body"]))
    changes = {_case_name(route, change): change for change in _changes(route)}
    calls = {name: HttpCall(route.path, _changed(route.body, change)) for name, change in changes.items()}
    outcomes = {f"{route.path} unchanged": plain}
    for name, reply in client.send_all(calls).items():
        outcome = reply_outcome(reply)
        if reply.status != 200:
            outcomes[name] = outcome
        elif {"seed", "sampler_seed"} & changes[name].keys() and _is_random(client, calls[name]):
            outcomes[name] = {"status": 200, "effect": "a random seed"}
        else:
            outcomes[name] = {"status": 200, "effect": _effect(plain_values, outcome["body"])}
    for name, change in changes.items():
        if len(change) == 1:
            ((field, value),) = change.items()
            outcomes[name] |= {"route": route.path, "field": field, "value": _label(value)}
    return outcomes


def _changes(route: RouteFields) -> Iterator[Body]:
    """The fields and values to put into the route's body, for each case."""
    for field in route.fields:
        for value in (*route.values, *_own_values(field.rpartition(".")[2])):
            yield {field: value}
    if not route.is_generation:
        yield from _several_faults([field for field in route.fields if "." not in field])
        yield from _several_faults([field for field in route.fields if field.count(".") == 2])
        return
    for field in UNSUPPORTED_FIELDS:
        values = COMMON_VALUES if route.path == COMPLETION else FEW_VALUES
        for value in (*values, "false", *_own_values(field)):
            yield {field: value}
    for field in IGNORED_FIELDS.split():
        yield {field: ["x"]}
    yield from _synonyms_together()
    yield from _several_faults([*GENERATION_FIELDS, *UNSUPPORTED_FIELDS])
    yield from _several_faults(["logit_bias", "stop_token_ids", "allowed_token_ids", "prompt"], [9999])
    yield {"grammar": "root ::= missing", "regex": "a", "n": 100}
    yield {"grammar": 'root ::= "a"', "regex": "a"}
    yield {"grammar": 'root ::= "a"', "grammar_retain_state": True}
    yield {"samplers": ["temperature"], "sampler_order": [0, 6]}
    yield {"seed": -1, "sampler_seed": 5}
    yield {"memory": "Hi", "prompt": ["a", "b"]}
    yield {"logprobs": True, "top_logprobs": 2}
    yield {"echo": True, "n_probs": 1}


def _own_values(field: str) -> Iterator[Any]:
    for names, values in (SPECIAL_VALUES | SYNONYMS).items():
        if field in names.split():
            yield from values
    for names, bounds in BOUNDED.items():
        if field in names.split():
            for bound in bounds:
                step = 1 if isinstance(bound, int) else 1e-4
                yield from (bound - step, bound, bound + step)


def _synonyms_together() -> Iterator[Body]:
    for names, (asking, other) in SYNONYMS.items():
        for first, second in combinations(names.split(), 2):
            pairs = [(asking, other), (other, asking), (None, asking), (asking, {"a": 1}), ({"a": 1}, asking)]
            if type(asking) in (int, float):
                pairs.append((asking, asking * 2))
            for first_value, second_value in pairs:
                yield {first: first_value, second: second_value}


def _several_faults(fields: Sequence[str], fault: Any = ([None],)) -> Iterator[Body]:
    """Bodies with a bad value in two neighbouring fields, and in all of them. They show which fault is reported."""
    for first, second in pairwise(fields):
        yield {second: fault, first: fault}
    if len(fields) > 2:
        yield dict.fromkeys(fields, fault)


def _changed(body: Body, change: Body) -> Body:
    changed = copy.deepcopy(body)
    if any("prob" in field or field == "echo" for field in change):  # Logprobs that are already on would hide these.
        changed = {field: value for field, value in changed.items() if field not in _REVEALING}
    for field, value in change.items():
        *parents, last = (int(part) if part.isdigit() else part for part in field.split("."))
        container: Any = changed
        for parent in parents:
            container = container[parent]
        container[last] = value
    return changed


def _is_random(client: Client, call: HttpCall) -> bool:
    """Whether the same body gets two different answers, when it is given every chance to."""
    varied = HttpCall(call.path, call.body | {"max_tokens": 12, "temperature": 5, "ignore_eos": True})
    return reply_outcome(client.send(varied)) != reply_outcome(client.send(varied))


def _effect(plain_values: dict[str, Any], body: Any) -> dict[str, Any]:
    values = dict(leaves(body))
    changed = {path: value for path, value in values.items() if repr(plain_values.get(path, ...)) != repr(value)}
    changed |= {path: "(absent)" for path in plain_values if path not in values}
    if len(changed) <= SHOWN_CHANGES:
        return changed
    shown = {path: changed[path] for path in sorted(changed)[:SHOWN_CHANGES]}
    return shown | {"(digest of all changes)": _digest(json.dumps(changed, sort_keys=True))}


def _case_name(route: RouteFields, change: Body) -> str:
    if len(change) > 3:
        return f"{route.path} faults in {len(change)} fields from {next(iter(change))}"
    return " ".join([route.path, *(f"{field}={_label(value)}" for field, value in change.items())])


def _label(value: Any) -> str:
    """A value as compact JSON. A long one is cut, and told from others by a digest."""
    text = json.dumps(value, separators=(",", ":"))
    return text if len(text) <= 32 else f"{text[:20]}…{_digest(text)[:4]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
