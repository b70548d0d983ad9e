"""Seeded nonsense for every route. Routes and field names come from the daemon's tables, so new ones are covered."""

import json
import os
import random
import re
import socket
import struct
from types import FunctionType
from urllib.parse import quote

import pytest

from tests.support.chats import CONTROL, FIM_MARKERS, write_marked_model
from tests.support.server import eventually, serving
from treadle.daemon.http.error_shapes import KOBOLD_PATHS
from treadle.daemon.server.routes import all_routes

pytestmark = pytest.mark.tier2

SEED = os.environ.get("FUZZ_SEED", "0")
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
FLAT_TOOL = {"type": "function", "name": "f"}
CUSTOM_TOOL = {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": 'start: "a"+'}}
TOOL_USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "f"}]}
# A route is sent those of these that it knows: always the first, and sometimes one of the second.
SOUND = {
    "prompt": "Hello", "content": "Hello", "input": ["Hello"], "tokens": [40], "ids": [40], "max_tokens": 2, "seed": 1,
    "messages": [{"role": "user", "content": "Hello"}], "ctx": 1024, "input_prefix": "def", "input_suffix": "()",
}  # fmt: skip
RICHER = [
    {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True},
    {"n": 2, "logprobs": True, "n_probs": 2, "echo": True},
    {"prompt": ["Hello", [40, "a"]], "input": [[40, 41], [42]], "content": ["a", 40], "with_pieces": True},
    {"prompt": None, "input": [{"role": "user", "content": "Hello"}, {"type": "function_call", "name": "f"}]},
    {"prompt": None, "input": "Hello", "text": {"format": {"type": "json_object"}}, "instructions": "Be brief."},
    {
        "prompt": None,
        "input": [
            {"type": "reasoning", "summary": [], "encrypted_content": "treadle-reasoning-v1:YQ=="},
            {"type": "custom_tool_call", "name": "g", "namespace": "n", "input": "a"},
            {"type": "tool_search_output", "tools": [FLAT_TOOL]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [CUSTOM_TOOL]}, {"type": "web_search"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FLAT_TOOL]},
    },
    {
        "system": [{"type": "text", "text": "Be brief."}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "tools": [{"name": "f", "input_schema": {"type": "object"}, "defer_loading": True}],
        "tool_choice": {"type": "any"},
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": ""}, TOOL_USE]},
            {"role": "user", "content": [TOOL_RESULT]},
        ],
    },
    {
        "options": {"num_predict": 2, "stop": ["a"]},
        "format": "json",
        "think": True,
        "keep_alive": "5m",
        "context": [40],
    },
    {"suffix": "()", "input_extra": [{"filename": "a.py", "text": "a"}], "n_indent": 1},
    {"memory": "A cat. ", "max_context_length": 16, "genkey": "k"},
    {"negative_prompt": "A dog", "cfg_scale": 2},
    {"logit_bias": [[40, 1], ["a", False]], "stop": ["a"], "banned_strings": ["ab"], "sampler_order": [6, 0, 5]},
    {"dry_multiplier": 1, "repeat_penalty": 2, "xtc_probability": 1, "typical_p": 0.5, "dynatemp_range": 1},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}},
    {
        "tools": [TOOL],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "noon"},
        ],
    },
]
NUMBERS = [0, 1, -1, 2, 5, 0.5, 1e-45, 1e-320, -1e30, 1e30, 1000, 2**31 - 1, -(2**31), 2**63, 10**29, float("nan")]
TEXTS = [
    "", " ", "a", "-1", "1e999", "nan", "\0", "\r\n", "\udc00", "\ufeff", "\u2028", "\u202ea", "İß", "٣", "²",
    "🦊" * 40, "e" + "\u0301" * 99, '["', "{", "{{ 1 / 0 }}", "%s", "..", "<|im_end|>", "text", "user", "a " * 600,
]  # fmt: skip
KEYS = ["role", "content", "type", "text", "function", "name", "schema", "5", "-", "²", '"', ""]


def names_for(route):
    """The route's fields, and the words in its handler's code, which may name query parameters."""
    constants = route.handler.__code__.co_consts if isinstance(route.handler, FunctionType) else ()
    return route.field_names | {word for word in constants if isinstance(word, str) and word.isidentifier()}


def odd_value(rng, depth=0):
    kind = rng.random()
    if kind < 0.7 or depth == 2:
        return rng.choice(rng.choice([NUMBERS, NUMBERS, TEXTS, [None, True, False]]))
    if kind < 0.73:
        levels = rng.choice([30, 62, 200])
        return json.loads(rng.choice(["[" * levels + "]" * levels, '{"type":' * levels + "0" + "}" * levels]))
    items = [odd_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if kind < 0.88 else {rng.choice(KEYS): item for item in items}


def mutated(rng, value):
    """With one part, at any depth, replaced or left out."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.2:
        return odd_value(rng)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutated(rng, value[key])
    if rng.random() < 0.15:
        del copy[key]
    return copy


def damaged(rng, raw):
    at = rng.randrange(len(raw))
    return rng.choice(
        [raw[:at], raw[:at] + rng.randbytes(2) + raw[at:], b"[" * 5000 + raw, raw.decode().encode("utf-16")]
    )


def bodies(rng, names, rounds):
    def sound():
        return {name: value for name, value in (SOUND | rng.choice([{}, *RICHER])).items() if name in names}

    def encoded(body):
        return json.dumps(body).encode()

    for name in sorted(names) * rounds:
        yield encoded(sound() | {name: odd_value(rng)})
    for _ in range(min(len(names), 20) * rounds):
        yield encoded(mutated(rng, sound()))
    for _ in range(2 * rounds):
        yield damaged(rng, encoded(sound()))


def target(rng, path, names):
    def escaped(value):
        return quote(str(value), safe="", errors="surrogatepass")

    path = re.sub(r"\{[^}]*\}", lambda _: escaped(rng.choice(NUMBERS + TEXTS)), path)
    asked = rng.sample(sorted(names), min(len(names), rng.randrange(3)))
    return path + "?" + "&".join(f"{name}={escaped(rng.choice(NUMBERS + TEXTS))}" for name in asked)


def hang_up(rng, server, method, path, raw):
    """Before the body is whole, before the answer, or within it; politely or with a reset."""
    message = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(raw)}\r\n\r\n".encode() + raw
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", rng.randrange(2), 0))
        moment = rng.randrange(3)
        client.sendall(message if moment else message[: rng.randrange(len(message))])
        if moment == 2:
            client.recv(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its own, with a short context for the answers that lose their limit."""
    model = write_marked_model(tmp_path_factory.mktemp("fuzzed") / "m.gguf", CONTROL, markers=FIM_MARKERS)
    with serving("-m", model, "--in-process", "-np", 2, "--request-ctx", 192, "-t", 1, "--embeddings") as server:
        yield server


ROUTES = all_routes()
FUZZED = [route for route in ROUTES if not route.path.startswith("/workers/")]  # those end workers on purpose


def is_first_of_its_kind(route):
    """Several paths can share a handler, and one of them is enough to fuzz thoroughly."""

    def kind(route):
        return route.method, getattr(route.handler, "args", route.handler)

    return route is next(other for other in ROUTES if kind(other) == kind(route))


@pytest.mark.parametrize("route", FUZZED, ids=[f"{route.method} {route.path}" for route in FUZZED])
def test_no_request_gives_a_server_error_or_leaks_a_slot(server, route):
    method, path, names = route.method, route.path, names_for(route)
    rng = random.Random(f"{SEED} {method} {path}")
    is_thorough = is_first_of_its_kind(route) and (route.field_names or method != "GET")
    is_ollama = path.startswith("/api/") and not path.startswith(KOBOLD_PATHS)
    tries = list(bodies(rng, names, 3))
    for raw in tries if is_thorough else rng.sample(tries, min(len(tries), 6)):
        url = target(rng, path, names)
        answer = server.request(method, url, raw)
        is_busy = answer.status in (429, 503) and "Retry-After" in answer.headers
        assert answer.status < 500 or answer.status == 501 or is_busy, (url, raw, answer.raw)
        if answer.headers.get_content_type() == "application/json":
            assert answer.json is not None
        if answer.status >= 400:
            error = answer.json["error"]
            assert error if is_ollama else error["message"], (url, raw)
            assert "{" in path or ("detail" in answer.json) == path.startswith(KOBOLD_PATHS)
        if answer.status == 200:
            assert not re.search(rb'"(server|api|unavailable|overloaded)_error"', answer.raw), (url, raw, answer.raw)
    for _ in range(8 if is_thorough else 1):
        body = SOUND | {"max_tokens": -1, "ignore_eos": True, "stream": rng.random() < 0.5, "genkey": "left"}
        hang_up(rng, server, method, target(rng, path, set()), json.dumps(body).encode())

    if path == "/models/unload":
        eventually(
            lambda: server.post("/models/load", {}).status == 200 and server.post("/completion", SOUND).status == 200
        )
    eventually(lambda: server.get("/api/extra/perf").json["idle"] and not server.workers()[0]["used_pages"], 60)
    eventually(lambda: server.ask("/api/extra/abort", {"genkey": "left"})["success"] == "false", 60)
    assert server.workers()[0]["restarts"] == 0
    assert "Traceback" not in server.log
