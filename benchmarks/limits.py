"""Check the stated limits on a real daemon: python -m benchmarks.limits MODEL.gguf [CASE ...]

For each kind of input it prints the cost of a usual size and of ten times that, and the time that it takes to refuse
one past its limit. The daemon's data segment is capped, so an input that takes much memory to refuse fails the run.
Every input differs from the one before, so that no cache answers it, and asks for no token.
"""

import argparse
import gzip
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import psutil

from tests.support.server import Server, serving

SPARE_MEMORY_BYTES = 512 << 20  # beyond what the daemon holds when it is ready
MAX_REFUSAL_SECONDS = 1.0
MAX_COST_RATIO = 15  # for ten times the size
REPEATS = 5

COMPLETION, CHAT, TEMPLATE = "/v1/completions", "/v1/chat/completions", "/apply-template"
_serial = count()


@dataclass(frozen=True)
class LimitCase:
    path: str
    usual_size: int
    size_past_limit: int
    fields: Callable[[int], dict[str, Any]]
    is_compressed: bool = False


def words(how_many: int) -> list[str]:
    serial = next(_serial)
    return [f"w{serial}x{number}" for number in range(how_many)]


def text(characters: int) -> str:
    return " ".join(words(characters // 4))[:characters]


def nested(depth: int) -> Any:
    return json.loads("[" * depth + "]" * depth)


def object_schema(properties: int) -> dict[str, Any]:
    names = words(properties)
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def tools(how_many: int, description: str = "") -> list[dict[str, Any]]:
    functions = [{"name": name, "description": description, "parameters": object_schema(2)} for name in words(how_many)]
    return [{"type": "function", "function": function} for function in functions]


def turns(how_many: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[number % 2], "content": word} for number, word in enumerate(words(how_many))]


def grammar(rules: int) -> str:
    names = words(rules)
    return f"root ::= {' | '.join(names)}\n" + "".join(f'{name} ::= "{name}" [0-9]*\n' for name in names)


CASES = {
    "body": LimitCase(COMPLETION, 100_000, 9 << 20, lambda size: {"user": "a" * size}),
    "compressed body": LimitCase(COMPLETION, 100_000, 1 << 29, lambda size: {"user": "a" * size}, is_compressed=True),
    "nesting": LimitCase(COMPLETION, 6, 900, lambda depth: {"metadata": nested(depth)}),
    "lists": LimitCase(COMPLETION, 10_000, 1_000_000, lambda how_many: {"metadata": [[]] * how_many}),
    "text to tokenise": LimitCase("/tokenize", 50_000, 2_000_000, lambda size: {"content": text(size)}),
    "prompt text": LimitCase(COMPLETION, 100, 1_000_000, lambda size: {"prompt": text(size)}),
    "prompt ids": LimitCase(COMPLETION, 50, 2_000_000, lambda how_many: {"prompt": [9] * how_many}),
    "prompts": LimitCase(COMPLETION, 10, 3000, lambda how_many: {"prompt": words(how_many)}),
    "embedding input": LimitCase("/v1/embeddings", 100, 1_000_000, lambda size: {"input": text(size)}),
    "messages": LimitCase(TEMPLATE, 100, 5000, lambda how_many: {"messages": turns(how_many)}),
    "tools": LimitCase(CHAT, 2, 300, lambda how_many: {"tools": tools(how_many)}),
    "tool description": LimitCase(CHAT, 100, 1_000_000, lambda size: {"tools": tools(1, text(size))}),
    "stop strings": LimitCase(COMPLETION, 20, 100_000, lambda how_many: {"stop": words(how_many)}),
    "biases": LimitCase(COMPLETION, 100, 100_000, lambda how_many: {"logit_bias": dict.fromkeys(words(how_many), 1)}),
    "banned strings": LimitCase(COMPLETION, 100, 100_000, lambda how_many: {"banned_strings": words(how_many)}),
    "schema": LimitCase(COMPLETION, 20, 20_000, lambda properties: {"json_schema": object_schema(properties)}),
    "grammar": LimitCase(COMPLETION, 20, 20_000, lambda rules: {"grammar": grammar(rules)}),
    "regex": LimitCase(COMPLETION, 50, 100_000, lambda how_many: {"regex": "|".join(words(how_many))}),
}


def send(server: Server, case: LimitCase, size: int) -> tuple[int, float]:
    """The status of one request of this size, and the seconds that it took."""
    plain = {"messages": turns(1)} if case.path in (CHAT, TEMPLATE) else {"prompt": "a"}
    body = json.dumps(plain | {"max_tokens": 0} | case.fields(size)).encode()
    headers = {}
    if case.is_compressed:
        body = gzip.compress(body)
        headers["Content-Encoding"] = "gzip"
    start = time.perf_counter()
    status = server.post(case.path, body, headers).status
    return status, time.perf_counter() - start


def served_seconds(server: Server, case: LimitCase, size: int) -> float:
    outcomes = [send(server, case, size) for _ in range(REPEATS)]
    assert all(status == 200 for status, _ in outcomes), outcomes
    return statistics.median(seconds for _, seconds in outcomes)


def cap_memory(server: Server) -> None:
    most_bytes = psutil.Process(server.process.pid).memory_info().data + SPARE_MEMORY_BYTES
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (most_bytes, most_bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    args = parser.parse_args()
    has_missed = False
    with serving("-m", args.model, "--embeddings", "-t", 1, "--request-ctx", 8192) as server:
        cap_memory(server)
        print(f"{'input':18}{'usual, ms':>11}{'10 times, ms':>14}{'ratio':>7}{'refused, ms':>13}{'status':>8}")
        for name in args.cases:
            case = CASES[name]
            usual_seconds = served_seconds(server, case, case.usual_size)
            larger_seconds = served_seconds(server, case, 10 * case.usual_size)
            ratio = larger_seconds / usual_seconds
            status, refusal_seconds = send(server, case, case.size_past_limit)
            holds = ratio <= MAX_COST_RATIO and status in (400, 413) and refusal_seconds <= MAX_REFUSAL_SECONDS
            has_missed |= not holds
            times = (
                f"{1000 * usual_seconds:11.1f}{1000 * larger_seconds:14.1f}{ratio:7.1f}{1000 * refusal_seconds:13.1f}"
            )
            print(f"{name:18}{times}{status:8}{'' if holds else '  MISSED'}", flush=True)
    sys.exit(1 if has_missed else 0)


if __name__ == "__main__":
    main()
