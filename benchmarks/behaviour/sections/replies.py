"""The `replies` section: every route's status, headers and reply, with and without keys."""

import re
from functools import partial
from itertools import groupby
from typing import Any

from benchmarks.behaviour.bodies import (
    CHAT,
    COMPLETION,
    KOBOLD,
    KOBOLD_STREAM,
    NO_WHITE_SPACE,
    TEXT,
    TOOL_MESSAGES,
    TOOLS,
    prompt_for,
)
from benchmarks.behaviour.client import Client, HttpCall, HttpReply
from benchmarks.behaviour.command import SMALL_SERVER, Invocation, Treadle, run_case_groups
from benchmarks.behaviour.outcomes import leaves, reply_outcome, stream_events

GET_ROUTES = """
    /health /v1/health /readyz /livez /props /slots /workers /metrics /v1/models /models /v1/models/tiny
    /v1/models/other/name /lora-adapters / /console/static/main.js /console/static/base.css /console/static/icon.svg
    /console/static/missing.js /console/about /console/activity /console/queue /api/extra/generate/check /api/v1/model
    /api/v1/info/version /api/extra/version /api/v1/config/max_length /api/v1/config/max_context_length
    /api/extra/true_max_context_length /api/v1/config/soft_prompt /api/v1/config/soft_prompts_list /api/extra/perf
    /tokenizer_info /openapi.json /usage
    /api/version /api/tags /api/ps /v1/responses/none /v1/responses/none/input_items /nowhere /api/nowhere
"""
UNSUPPORTED_ROUTES = """
    /infill /rerank /reranking /v1/rerank /v1/reranking /v2/rerank /lora-adapters /slots/0 /v1/messages/batches
    /v1/responses/compact /api/pull /api/create /api/copy /api/push /api/blobs/0
    /v1/load_lora_adapter /v1/unload_lora_adapter
"""
# One token, the letter A: a stream then has the same events in every run, and on every processor.
_ONE_TOKEN = {"seed": 1, "max_tokens": 1, "logit_bias": {"68": 100}}
_TEXT_BODY = _ONE_TOKEN | {"prompt": "Hello"}
_CHAT_BODY = _ONE_TOKEN | prompt_for(CHAT)
POST_ROUTES: dict[str, Any] = {
    **dict.fromkeys((COMPLETION, "/completions", TEXT, KOBOLD, KOBOLD_STREAM), _TEXT_BODY),
    **dict.fromkeys((CHAT, "/chat/completions"), _CHAT_BODY),
    **dict.fromkeys((f"{CHAT}/input_tokens", "/chat/completions/input_tokens"), _CHAT_BODY),
    **dict.fromkeys(("/v1/responses", "/responses"), _ONE_TOKEN | {"input": "Hello"}),
    **{route: {"input": "Hello"} for route in ("/v1/responses/input_tokens", "/responses/input_tokens")},
    **{route: {"input": "Hello"} for route in ("/v1/embeddings", "/api/extra/embeddings", "/embedding", "/embeddings")},
    **{route: {"prompt": "Hello world"} for route in ("/api/extra/tokencount", "/api/extra/tokenize")},
    **{route: {"genkey": "none"} for route in ("/api/extra/generate/check", "/api/extra/abort")},
    **{route: {} for route in UNSUPPORTED_ROUTES.split()},
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), _CHAT_BODY),
    "/api/chat": _CHAT_BODY | {"stream": False},
    "/api/generate": _TEXT_BODY | {"stream": False},
    "/api/embed": {"input": "Hello"},
    "/api/embeddings": {"prompt": "Hello"},
    "/api/show": {},
    "/v1/choices": {"prompt": "Hello", "choices": [" world", " there"]},
    "/apply-template": {"messages": TOOL_MESSAGES, "tools": TOOLS},
    "/tokenize": {"content": "Hello é", "with_pieces": True},
    "/detokenize": {"tokens": [1, 300, 68]},
    "/api/extra/detokenize": {"ids": [1, 300, 68]},
    "/console/session": {"key": "sesame", "salt": "pepper"},
    "/console/rope": {"ctx": 16384},
    "/console/plan": {"ctx_size": 4096, "parallel": 2, "batch_size": 64, "gpu_memory": "1GiB"},
}
GENERATION_OPTIONS: dict[str, Any] = {
    "logprobs": {"n_probs": 1},
    "post-sampling": {"n_probs": 1, "post_sampling_probs": True},
    "streamed": {"stream": True},
    "streamed with logprobs": {"stream": True, "n_probs": 1},
    "streamed with usage": {"stream": True, "stream_options": {"include_usage": True}},
    "streamed with timings": {"stream": True, "timings_per_token": True, "return_progress": True},
}
BAD_BODIES = {
    "empty": b"",
    "not JSON": b"{",
    "a list": b"[]",
    "null": b"null",
    "not UTF-8": b'{"prompt": "\xff", "max_tokens": 0, "seed": 1}',
    "NaN": b'{"prompt": "a", "temperature": NaN, "max_tokens": 0, "seed": 1}',
    "overflow": b'{"prompt": "a", "temperature": 1e999, "max_tokens": 0, "seed": 1}',
    "repeated key": b'{"prompt": "a", "prompt": "b c", "max_tokens": 0, "seed": 1}',
    "byte order mark": b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 0, "seed": 1}',
    "lone surrogate": b'{"prompt": "a\\ud800", "max_tokens": 0, "seed": 1}',
    "deeply nested": b'{"prompt": "a", "max_tokens": 0, "seed": 1, "user": ' + b"[" * 5000 + b"]" * 5000 + b"}",
}
WORKER_CONTROL_ROUTES = (
    "/workers/0/drain",
    "/workers/0/resume",
    "/workers/0/replace",
    "/workers/replace",
    "/workers/9/drain",
)
KEY_FILE = """version = 1
[keys.user]
key = "user-key"
[keys.admin]
key = "admin-key"
admin = true
[keys.limited]
key = "limited-key"
tokens-per-minute = 1
"""
IGNORED_HEADERS = ("date", "content-length", "server")
VARYING_HEADERS = re.compile("x-request-id|etag|retry-after.*|x-ratelimit-re.*")


def record(treadle: Treadle) -> dict[str, Any]:
    return run_case_groups({"open": partial(_open_server, treadle), "keys": partial(_server_with_keys, treadle)})


def _route_calls(headers: dict[str, str]) -> dict[str, HttpCall]:
    calls = {f"GET {path}": HttpCall(path, headers=headers) for path in GET_ROUTES.split()}
    return calls | {f"POST {path}": HttpCall(path, body, headers=headers) for path, body in POST_ROUTES.items()}


def _open_server(treadle: Treadle) -> dict[str, Any]:
    calls = _route_calls({})
    for name, call in list(calls.items()):
        if call.path.startswith("/api/"):
            other_spelling = call.path.replace("/v1/", "/latest/") + "/"
            calls[f"{name} as {other_spelling}"] = HttpCall(other_spelling, call.body)
    for route in (COMPLETION, TEXT, CHAT):
        for name, options in GENERATION_OPTIONS.items():
            calls[f"POST {route} {name}"] = HttpCall(route, POST_ROUTES[route] | options)
    forced_call = {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none", "parallel_tool_calls": False}
    forced_call |= {"max_tokens": 200, "logit_bias": NO_WHITE_SPACE}
    calls[f"POST {CHAT} tool call"] = HttpCall(CHAT, _CHAT_BODY | forced_call)
    for route in (COMPLETION, TEXT, KOBOLD):
        for name, body in BAD_BODIES.items():
            calls[f"POST {route} body {name}"] = HttpCall(route, body)
        calls[f"POST {route} prompt too long"] = HttpCall(route, _TEXT_BODY | {"prompt": [5] * 5000})
        calls[f"GET {route}"] = HttpCall(route)
    calls["DELETE /api/delete"] = HttpCall("/api/delete", {}, method="DELETE")
    calls |= _browser_calls()
    for path in WORKER_CONTROL_ROUTES:
        calls[f"POST {path}"] = HttpCall(path, {})
        calls[f"GET /health after {path}"] = HttpCall("/health")
    for path in ("/models/unload", "/models/load"):
        calls[f"POST {path}"] = HttpCall(path, {"model": "tiny"})
    calls["PUT /models/tiny"] = HttpCall("/models/tiny", {"model": "chat.gguf"}, method="PUT")
    calls["DELETE /models/tiny"] = HttpCall("/models/tiny", {}, method="DELETE")
    with treadle.serve(Invocation(f"-m chat.gguf -a tiny {SMALL_SERVER} -np 2 --embeddings")) as server:
        tag = server.client.send(HttpCall("/", headers={"Accept": "text/html"})).headers.get("etag", "")
        calls["GET / unchanged"] = HttpCall("/", headers={"Accept": "text/html", "If-None-Match": tag})
        outcomes = _send_in_order(server.client, calls)
        for base in ("/v1/responses", "/responses"):
            stored_id = server.client.send(HttpCall(base, POST_ROUTES[base])).json()["id"]
            for method in ("GET", "DELETE"):
                reply = server.client.send(HttpCall(f"{base}/{stored_id}", method=method))
                outcomes[f"{method} {base}/stored"] = _outcome(reply)
        return outcomes


def _browser_calls() -> dict[str, HttpCall]:
    """Calls whose headers matter. Every one goes to the same loopback server."""
    calls = {
        "HEAD /health": HttpCall("/health", method="HEAD"),
        "DELETE /props": HttpCall("/props", method="DELETE"),
        "GET /props for another host": HttpCall("/props", headers={"Host": "other.example"}),
        "GET /workers through a proxy": HttpCall("/workers", headers={"X-Forwarded-For": "127.0.0.2"}),
        "GET /health with an id": HttpCall("/health", headers={"X-Request-Id": "my-id"}),
        "POST /completion as a form": HttpCall(COMPLETION, _TEXT_BODY, headers={"Content-Type": "text/plain"}),
    }
    for origin in ("http://localhost:3000", "https://other.example"):
        preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        calls[f"OPTIONS from {origin}"] = HttpCall(CHAT, method="OPTIONS", headers={"Origin": origin} | preflight)
        calls[f"POST from {origin}"] = HttpCall(KOBOLD_STREAM, _TEXT_BODY, headers={"Origin": origin})
        calls[f"steering from {origin}"] = HttpCall("/workers/0/resume", {}, headers={"Origin": origin})
    return calls


def _server_with_keys(treadle: Treadle) -> dict[str, Any]:
    """Who may call what. This server has no embeddings, so their refusal is recorded too."""
    callers = {
        "no key": {},
        "wrong key": {"Authorization": "Bearer wrong"},
        "user": {"Authorization": "Bearer user-key"},
        "admin": {"X-Api-Key": "admin-key"},
    }
    calls = {}
    for caller, headers in callers.items():
        calls |= {f"{name} ({caller})": call for name, call in _route_calls(headers).items()}
        calls[f"POST /workers/0/resume ({caller})"] = HttpCall("/workers/0/resume", {}, headers=headers)
    for attempt in ("first", "second"):
        calls[f"POST {TEXT} (limited, {attempt})"] = HttpCall(TEXT, _TEXT_BODY, headers={"X-Api-Key": "limited-key"})
    flags = f"-m chat.gguf -a tiny {SMALL_SERVER} -np 2 --api-key-file keys.toml"
    with treadle.serve(Invocation(flags, files={"keys.toml": KEY_FILE})) as server:
        return _send_in_order(server.client, calls)


def _send_in_order(client: Client, calls: dict[str, HttpCall]) -> dict[str, Any]:
    return {name: _outcome(client.send(call)) for name, call in calls.items()}


def _outcome(reply: HttpReply) -> dict[str, Any]:
    outcome = reply_outcome(reply, ran_alone=True)
    if isinstance(outcome["body"], dict) and "openapi" in outcome["body"]:  # The section `fields` holds the rest.
        outcome["body"] = outcome["body"] | {part: sorted(outcome["body"][part]) for part in ("paths", "components")}
    outcome["headers"] = {
        name: "<varies>" if VARYING_HEADERS.fullmatch(name) and value != "my-id" else value
        for name, value in sorted(reply.headers.items())
        if name not in IGNORED_HEADERS
    }
    content_type = reply.headers.get("content-type", "")
    if content_type.startswith("text/event-stream"):
        events = [" ".join([name, *sorted(dict(leaves(data)))]) for name, data in stream_events(reply.text)]
        outcome["keys_of_events"] = [keys for keys, _ in groupby(events)]
    elif reply.status == 200 and not content_type.startswith("application/json"):
        # The console's files are source code, which may change, and metrics have a section of their own.
        outcome["body"] = "<text>" if reply.text else ""
    return outcome
