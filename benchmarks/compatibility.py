"""Send llama-server and Treadle the same requests: python benchmarks/compatibility.py PEER_URL TREADLE_URL

It prints where the statuses, keys and JSON types of their replies differ. Start both on the same chat model,
with `--embeddings --pooling mean`. No client misses a key that only Treadle has, so those need --extras.
"""

import argparse
import json
import urllib.error
import urllib.request
from collections import defaultdict
from typing import Any

Shape = dict[str, set[str]]  # the types found at each path
Case = tuple[str, Any]  # a route, and a body: JSON, raw bytes, or None for a GET

SHORT = {"max_tokens": 4, "temperature": 0, "seed": 1}
STORY = SHORT | {"prompt": "The old lighthouse keeper"}
TURNS = [{"role": "user", "content": "Name a fruit."}]
CHAT = SHORT | {"messages": TURNS}
USAGE = {"stream_options": {"include_usage": True}}
TOOL = {"name": "time", "description": "Tell the time", "parameters": {"type": "object", "properties": {}}}
KEYED_BY_TOKEN = ("top_logprobs[]", "logit_bias")

GENERATIONS: dict[str, Case] = {
    "plain": ("/completion", STORY),
    "tokens": ("/completion", SHORT | {"prompt": [504, " old", 1573], "return_tokens": True}),
    "several": ("/completion", SHORT | {"prompt": ["One", [504, 1573]]}),
    "n": ("/completion", STORY | {"n_cmpl": 2}),
    "stop": ("/completion", STORY | {"stop": ["e", ","], "logit_bias": [[28, 1.5]]}),
    "probs": ("/completion", STORY | {"n_probs": 2}),
    "drawn probs": ("/completion", STORY | {"n_probs": 2, "post_sampling_probs": True}),
    "progress": ("/completion", STORY | {"return_progress": True, "timings_per_token": True}),
    "no tokens": ("/completion", STORY | {"max_tokens": 0}),
    "fields": ("/completion", STORY | {"response_fields": ["content", "timings/cache_n"]}),
    "text": ("/v1/completions", STORY),
    "text usage": ("/v1/completions", STORY | USAGE),
    "text several": ("/v1/completions", SHORT | {"prompt": ["One", "Two"]}),
    "text logprobs": ("/v1/completions", STORY | {"logprobs": 2}),
    "text progress": ("/v1/completions", STORY | {"return_progress": True, "timings_per_token": True}),
    "chat": ("/v1/chat/completions", CHAT),
    "chat usage": ("/v1/chat/completions", CHAT | USAGE),
    "chat logprobs": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
    "chat progress": ("/v1/chat/completions", CHAT | {"return_progress": True, "timings_per_token": True}),
    "chat tools": ("/v1/chat/completions", CHAT | {"tools": [{"type": "function", "function": TOOL}]}),
    "chat without v1": ("/chat/completions", CHAT),
}
CASES: dict[str, Case] = {
    **GENERATIONS,
    **{f"{name}, streamed": (route, body | {"stream": True}) for name, (route, body) in GENERATIONS.items()},
    **{route: (route, None) for route in ("/health", "/v1/health", "/props", "/slots", "/models", "/v1/models")},
    "tokenize": ("/tokenize", {"content": "Hello 🧵"}),
    "pieces": ("/tokenize", {"content": "Hello 🧵", "with_pieces": True}),
    "detokenize": ("/detokenize", {"tokens": [504, 1573]}),
    "template": ("/apply-template", {"messages": TURNS}),
    "embedding": ("/embedding", {"content": "Hello there"}),
    "embeddings": ("/embeddings", {"input": ["Hello", [504, 1573]]}),
    "vectors": ("/v1/embeddings", {"input": ["Hello", "there"]}),
    "base64": ("/v1/embeddings", {"input": "Hello", "encoding_format": "base64"}),
    "no route": ("/nowhere", None),
    "not JSON": ("/completion", b"{"),
    "no prompt": ("/completion", {}),
    "empty prompt": ("/completion", SHORT | {"prompt": ""}),
    "bad token": ("/completion", SHORT | {"prompt": [10**8]}),
    "bad grammar": ("/completion", STORY | {"grammar": "root ::= ("}),
    "too long": ("/completion", SHORT | {"prompt": [504] * 100_000}),
    "text too long": ("/v1/completions", SHORT | {"prompt": [504] * 100_000, "stream": True}),
    "chat too long": ("/v1/chat/completions", SHORT | {"messages": [{"role": "user", "content": "a " * 100_000}]}),
    "no messages": ("/v1/chat/completions", SHORT),
    "no input": ("/v1/embeddings", {}),
    "bad encoding": ("/v1/embeddings", {"input": "Hello", "encoding_format": "hex"}),
}


def ask(url: str, route: str, body: Any) -> tuple[int, Shape]:
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url + route, data, {"Content-Type": "application/json"}))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        text, shape = reply.read().decode(), defaultdict(set)
    shape["(content type)"].add(reply.headers.get_content_type())
    if reply.headers.get_content_type() != "text/event-stream":
        note(shape, "", json.loads(text))
        return reply.status, shape
    events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    if events[-1] == "[DONE]":
        shape[events.pop()].add("marker")
    for index, event in enumerate(events):
        note(shape, "last" if index == len(events) - 1 else "event", json.loads(event))
    return reply.status, shape


def note(shape: Shape, path: str, value: Any) -> None:
    shape[path].add("number" if type(value) in (int, float) else "null" if value is None else type(value).__name__)
    if isinstance(value, list):
        for item in value:
            note(shape, f"{path}[]", item)
    elif isinstance(value, dict):
        is_keyed = path.endswith(KEYED_BY_TOKEN) and "token" not in value and "bias" not in value
        for key, item in value.items():
            note(shape, f"{path}.{'*' if is_keyed else key}".lstrip("."), item)


def absent(shape: Shape, other: Shape) -> list[str]:
    """The outermost paths of `shape` that `other` lacks."""
    paths = [path for path in shape if path not in other]
    return [path for path in paths if not any(path.startswith((f"{parent}.", f"{parent}[")) for parent in paths)]


def differences(peer: Shape, ours: Shape, extras: bool) -> list[str]:
    found = [f"missing {path}" for path in absent(peer, ours)]
    found += [
        f"{path or 'the reply'} is {'/'.join(sorted(ours[path]))}, not {'/'.join(sorted(kinds))}"
        for path, kinds in peer.items()
        if not ours.get(path, kinds) <= kinds
    ]
    return found + [f"extra {path}" for path in absent(ours, peer) if extras]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs=2)
    parser.add_argument("--extras", action="store_true")
    args = parser.parse_args()
    cases_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, (route, body) in CASES.items():
        (peer_status, peer), (status, ours) = (ask(url, route, body) for url in args.urls)
        found = (
            differences(peer, ours, args.extras) if status == peer_status else [f"status {status}, not {peer_status}"]
        )
        for difference in found:
            cases_of[route, difference].append(name)
    for (route, difference), names in sorted(cases_of.items()):
        print(f"{route:22} {difference}  ({'; '.join(names[:3])}{'; ...' * (len(names) > 3)})")
    differing = {name for names in cases_of.values() for name in names}
    print(f"{len(CASES) - len(differing)} of {len(CASES)} requests got replies with no difference")


if __name__ == "__main__":
    main()
