"""The `tokens` section: the exact text, tokens and logprobs of seeded requests."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.behaviour.bodies import (
    CHAT,
    COMPLETION,
    GRAMMAR,
    KOBOLD,
    KOBOLD_STREAM,
    NO_WHITE_SPACE,
    PROMPT,
    REGEX,
    SCHEMA,
    TEXT,
    TOOL_MESSAGES,
    TOOLS,
    USER_MESSAGE,
    Body,
    prompt_for,
)
from benchmarks.behaviour.client import HttpCall
from benchmarks.behaviour.command import SMALL_SERVER, Invocation, Treadle, run_case_groups
from benchmarks.behaviour.outcomes import reply_outcome

Calls = Iterator[tuple[str, HttpCall]]

NO_SAMPLERS = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
# The settings that switch on each stage of the sampler chain, by the stage's name in `samplers`.
STAGES: dict[str, Body] = {
    "top_k": {"top_k": 40},
    "penalties": {"repeat_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.2},
    "dry": {"dry_multiplier": 1.5, "dry_allowed_length": 1},
    "top_n_sigma": {"top_n_sigma": 1.5},
    "top_a": {"top_a": 0.2},
    "tfs_z": {"tfs_z": 0.9},
    "typ_p": {"typical_p": 0.8},
    "top_p": {"top_p": 0.85},
    "min_p": {"min_p": 0.03},
    "xtc": {"xtc_probability": 0.6, "xtc_threshold": 0.05},
    "temperature": {"temperature": 1.4},
    "adaptive_p": {"adaptive_target": 0.3, "adaptive_decay": 0.8},
}
EVERY_STAGE = {name: value for settings in STAGES.values() for name, value in settings.items()}
SAMPLERS: dict[str, Body] = STAGES | {
    "none": {},
    "greedy": {"temperature": 0},
    "greedy with penalties": {"temperature": 0, "repeat_penalty": 1.5},
    "dynamic temperature": {"dynatemp_range": 0.6, "dynatemp_exponent": 1.5},
    "smoothing": {"smoothing_factor": 0.3},
    "cubic smoothing": {"smoothing_factor": 0.3, "smoothing_curve": 1.5},
    "mirostat 1": {"mirostat": 1, "mirostat_tau": 4},
    "mirostat 2": {"mirostat": 2, "mirostat_eta": 0.3, "temperature": 0.9},
    "min_keep": {"top_p": 0.01, "min_p": 0.9, "min_keep": 5},
    "penalty slope": {"repeat_penalty": 1.8, "repeat_last_n": 12, "rep_pen_slope": 0.4},
    "dry breakers": {"dry_multiplier": 3, "dry_base": 2, "dry_penalty_last_n": 20, "dry_sequence_breakers": [" the"]},
    "logit bias": {"logit_bias": [[300, 6], [" cat", 5], [301, False]]},
    "guidance": {"cfg_scale": 1.8, "negative_prompt": "Hello world"},
    "every stage": EVERY_STAGE,
}
_SAYS_CAT = {"logit_bias": [[" cat", 5], [" dog", 5]]}
FEATURES: dict[str, Body] = {
    "defaults": {},
    "every stage": EVERY_STAGE,
    "KoboldCpp's order": EVERY_STAGE | {"sampler_order": [5, 6, 4, 3, 2, 1, 0]},
    "order in letters": EVERY_STAGE | {"samplers": "tmpke"},
    "grammar": {"grammar": GRAMMAR},
    "schema": {"json_schema": SCHEMA, "max_tokens": 60, "logit_bias": NO_WHITE_SPACE},
    "JSON object": {"response_format": {"type": "json_object"}},
    "regex": {"regex": REGEX},
    "choice": {"guided_choice": ["a.b", "the cat"]},
    "stop": _SAYS_CAT | {"stop": ["t d", "og c", "at ca"]},
    "stop kept": _SAYS_CAT | {"stop": [" dog"], "trim_stop": False},
    "stop token": {"stop_token_ids": list(range(3, 60))},
    "end token": {"logit_bias": {"2": 10}},
    "end token ignored": {"logit_bias": {"2": 20}, "ignore_eos": True},
    "banned phrases": _SAYS_CAT | {"banned_strings": ["CAT DOG", "g d", "cat cat"]},
    "allowed tokens": {"allowed_token_ids": list(range(100, 120))},
    "control tokens": {"logit_bias": {"1": 7}, "render_special": True},
    "guidance": {"guidance_scale": 2, "negative_prompt": "Hello world"},
    "three answers": {"n": 3},
    "no prefix cache": {"cache_prompt": False},
    "no tokens": {"max_tokens": 0},
}
_THINKS = {"logit_bias": [["<think>", 30], ["</think>", 6]], "presence_penalty": 40}
_OPENED = {"chat_template_kwargs": {"opens_reasoning": True}, "logit_bias": [["</think>", 6]]}
_CALLS = {"tools": TOOLS, "reasoning_effort": "none", "logit_bias": NO_WHITE_SPACE, "max_tokens": 150}
TOOL_CHATS: dict[str, Body] = {
    "tool required": _CALLS | {"tool_choice": "required"},
    "tool named": _CALLS | {"tool_choice": {"function": {"name": "switch"}}},
    "tool cut short": _CALLS | {"tool_choice": "required", "max_tokens": 36},
    "tool result": {"tools": TOOLS, "messages": TOOL_MESSAGES},
}
CHATS: dict[str, Body] = TOOL_CHATS | {
    "tools chosen freely": _CALLS | {"logit_bias": [*NO_WHITE_SPACE, ["<tool_call>", 12]]},
    "one tool call": TOOL_CHATS["tool required"] | {"parallel_tool_calls": False},
    "tools forbidden": {"tools": TOOLS, "tool_choice": "none"},
    "tools or a schema": {"tools": TOOLS, "json_schema": SCHEMA, "max_tokens": 80},
    "reasoning": _THINKS,
    "reasoning opened by the template": _OPENED,
    "reasoning unparsed": _THINKS | {"reasoning_format": "none"},
    "reasoning in both places": _THINKS | {"reasoning_format": "deepseek-legacy"},
    "reasoning hidden": _THINKS | {"include_reasoning": False},
    "reasoning, then a schema": _OPENED | {"json_schema": SCHEMA, "max_tokens": 120},
    "reasoning, then a stop": _OPENED | {"stop": ["e", "a"], "max_tokens": 60},
    "continued": {"messages": [USER_MESSAGE, {"role": "assistant", "content": "The red"}]},
    "continued schema": {"messages": [USER_MESSAGE, {"role": "assistant", "content": '{"fru'}], "json_schema": SCHEMA},
    "echo": {"messages": [USER_MESSAGE, {"role": "assistant", "content": "The"}], "echo": True, "n_probs": 0},
}
TEXTS: dict[str, Body] = {
    "echo": {"echo": True, "logprobs": 2},
    "prompt scored": {"echo": True, "logprobs": 1, "max_tokens": 0},
    "several prompts": {"prompt": ["Hello", [300, 301, 302], "naïve ☃"], "n": 2},
    "memory": {"memory": "Hello world. ", "max_context_length": 44},
    "usage": {"stream_options": {"include_usage": True}},
}
LONG_PROMPT = [3 + (index * 37) % 370 for index in range(150)]
# Flags that add another variation to an architecture's server.
ARCHITECTURE_FLAGS = {
    "qwen2": "-ctk q8_0 -ctv q8_0",
    "qwen2vl": "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128",
    "qwen3vl": "--rope-scaling linear --rope-freq-scale 0.5 -b 32",
    "gemma2": "--kernels portable",
    "mixtral": "--kernels reference -np 1",
}
TOOL_FORMAT_ARCHITECTURES = ("llama", "smollm3", "qwen2")


def record(treadle: Treadle) -> dict[str, Any]:
    servers: dict[str, tuple[str, Calls]] = {
        "through Ray": ("-m chat.gguf --workers 1 -t 1 -np 8 -c 8192 --embeddings", _ray_calls()),
        "features": (f"-m chat.gguf {SMALL_SERVER} --embeddings", _feature_calls()),
        "samplers": (f"-m large-vocabulary.gguf {SMALL_SERVER}", _sampler_calls()),
        "preemption": (f"-m plain.gguf {SMALL_SERVER} -c 320 --request-ctx 160", _preemption_calls()),
        # This pool must hold every request: one that is preempted after a shift is computed again, and changes.
        "shift": (f"-m plain.gguf {SMALL_SERVER} --request-ctx 96 --context-shift", _shift_calls()),
    }
    for path in sorted(treadle.models.glob("architecture-*.gguf")):
        name = path.stem.removeprefix("architecture-")
        flags = f"-m {path.name} {SMALL_SERVER} --embeddings {ARCHITECTURE_FLAGS.get(name, '')}"
        servers[name] = flags, _architecture_calls(name)
    jobs = {name: partial(_record_server, treadle, flags, calls) for name, (flags, calls) in servers.items()}
    return run_case_groups(jobs | {"speculation": partial(_record_speculation, treadle)})


def _record_server(treadle: Treadle, flags: str, calls: Calls) -> dict[str, Any]:
    with treadle.serve(Invocation(flags)) as server:
        return {name: reply_outcome(reply) for name, reply in server.client.send_all(dict(calls)).items()}


def _record_speculation(treadle: Treadle) -> dict[str, Any]:
    """Answers that repeat themselves, sent one at a time so that the engine has rows to spare for drafts."""
    repetitive = {"allowed_token_ids": [300, 301], "max_tokens": 80, "prompt": [300, 301] * 12}
    variations = {"greedy": {"temperature": 0}, "sampled": {}, "penalised": {"frequency_penalty": 0.05}}
    outcomes = {}
    with treadle.serve(Invocation(f"-m plain.gguf {SMALL_SERVER}")) as server:
        for name, settings in variations.items():
            outcomes[name] = reply_outcome(server.client.send(_call(name, COMPLETION, repetitive | settings)))
        (worker,) = server.client.send(HttpCall("/workers")).json()
    return outcomes | {"drafts": {key: worker[key] for key in ("drafted_tokens", "accepted_tokens")}}


def _call(name: str, route: str, settings: Body, *, streamed: bool = False) -> HttpCall:
    """A generation whose seed comes from its name, so that a new case changes no other."""
    body = prompt_for(route) | {"seed": random.Random(name).randrange(1, 2**31), "max_tokens": 24}
    if route == KOBOLD:
        return HttpCall(KOBOLD_STREAM if streamed else KOBOLD, body | settings)
    return HttpCall(route, body | {"n_probs": 3, "return_tokens": True, "stream": streamed} | settings)


def _whole_and_streamed(route: str, cases: dict[str, Body]) -> Calls:
    for name, settings in cases.items():
        yield f"{route} {name}", _call(name, route, settings)
        yield f"{route} {name}, streamed", _call(name, route, settings, streamed=True)


def _sampler_calls() -> Calls:
    """Each sampler on whole rows, after a small top-k and after a large one. Then the stages in many orders."""
    cases = {}
    for sampler, settings in SAMPLERS.items():
        for top_k in (0, 50, 2000):
            cases[f"{sampler}, top_k {top_k}"] = NO_SAMPLERS | settings | {"top_k": top_k}
    for first, first_settings in STAGES.items():
        for second, second_settings in STAGES.items():
            order = {"samplers": [first, second], "max_tokens": 8}
            cases[f"{first} then {second}"] = NO_SAMPLERS | first_settings | second_settings | order
    shuffler = random.Random(0)
    for _ in range(30):
        stages = shuffler.sample(list(STAGES), shuffler.randint(3, len(STAGES)))
        cases[" ".join(stages)] = EVERY_STAGE | {"samplers": stages}
    for name, settings in cases.items():
        yield name, _call(name, COMPLETION, settings | {"post_sampling_probs": True})
    for name, settings in SAMPLERS.items():
        yield f"{name}, raw logprobs", _call(name, COMPLETION, settings)
        # With no logprobs to report, a backend may take a shorter way to the token.
        yield f"{name}, no logprobs", _call(name, COMPLETION, settings | {"n_probs": 0})
        yield f"{name}, whole rows, no logprobs", _call(name, COMPLETION, NO_SAMPLERS | settings | {"n_probs": 0})


def _feature_calls() -> Calls:
    for route in (COMPLETION, TEXT, CHAT, KOBOLD):
        yield from _whole_and_streamed(route, FEATURES)
    yield from _whole_and_streamed(CHAT, CHATS)
    yield from _whole_and_streamed(TEXT, TEXTS)
    yield from _whole_and_streamed(KOBOLD, {"memory": TEXTS["memory"], "one line": {"singleline": True}})
    yield from _embedding_calls()


def _embedding_calls() -> Calls:
    variations: dict[str, Body] = {
        "mean": {"pooling": "mean"},
        "last": {"pooling": "last"},
        "base64": {"encoding_format": "base64", "dimensions": 8},
        "unnormalised": {"embd_normalize": -1},
        "16-bit": {"embd_normalize": 0},
    }
    for route in ("/v1/embeddings", "/embedding"):
        for name, settings in variations.items():
            yield f"{route} {name}", HttpCall(route, {"input": [PROMPT, LONG_PROMPT]} | settings)


def _ray_calls() -> Calls:
    """Whatever has to cross between the daemon and a worker's process."""
    yield from _whole_and_streamed(COMPLETION, FEATURES)
    yield from _whole_and_streamed(CHAT, TOOL_CHATS | {"reasoning": _THINKS})
    yield from _whole_and_streamed(TEXT, TEXTS)
    yield from _embedding_calls()


def _preemption_calls() -> Calls:
    """More long answers at once than the pool holds."""
    long_answer = {"max_tokens": 120, "ignore_eos": True, "n_probs": 1}
    names = ("none", "every stage", "mirostat 2", "guidance")
    yield from _whole_and_streamed(COMPLETION, {name: long_answer | SAMPLERS[name] for name in names})


def _shift_calls() -> Calls:
    variations: dict[str, Body] = {
        "keep none": {},
        "keep 8": {"n_keep": 8},
        "keep the prompt": {"n_keep": -1},
        "discard 5": {"n_keep": 4, "n_discard": 5},
        "penalties": STAGES["penalties"] | STAGES["dry"],
        "guidance": SAMPLERS["guidance"],
    }
    endless = {"max_tokens": 200, "ignore_eos": True, "n_probs": 1}
    yield from _whole_and_streamed(COMPLETION, {name: endless | settings for name, settings in variations.items()})


def _architecture_calls(architecture: str) -> Calls:
    yield "greedy", _call("greedy", COMPLETION, {"temperature": 0})
    yield "long prompt", _call("long prompt", COMPLETION, {"prompt": LONG_PROMPT})
    yield "prompt scored", _call("prompt scored", TEXT, TEXTS["echo"])
    yield "embedding", HttpCall("/v1/embeddings", {"input": PROMPT})
    yield from _whole_and_streamed(CHAT, TOOL_CHATS if architecture in TOOL_FORMAT_ARCHITECTURES else {"chat": {}})
