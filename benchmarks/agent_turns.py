"""What the daemon spends on a coding agent's turns: python -m benchmarks.agent_turns MODEL.gguf [SERVER FLAG ...]

The conversation has 250 tools in 400 KB, 2,000 messages and over 200,000 tokens. For each dialect, it prints the CPU
time of the first turn and the median of further turns, in the daemon and its sandboxes together. It also prints the
longest pause of another tenant's stream meanwhile. The worker only paces out tokens, so the model gives just its
tokenizer and template. The exit status is 1 if a further turn costs more than a fifth of the first.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from threading import Event, Thread
from typing import Any, NamedTuple

import psutil

from tests.support.altered import altered_workers
from tests.support.server import Server, serving
from treadle.workers.files.gguf.model_file import open_gguf

TOOLS = 250
MESSAGES = 2000
FURTHER_TURNS = 7
CONTEXT_TOKENS = 1 << 19
TARGET_SHARE = 0.2

Json = dict[str, Any]


class Round(NamedTuple):
    """One call of the agent's, and its result."""

    reasoning: str
    call_id: str
    tool: str
    arguments: Json
    result: str


class Agent:
    """Makes up tools and rounds, from the prose of this project's manual and the code of its daemon."""

    def __init__(self, seed: str) -> None:
        root = Path(__file__).resolve().parents[1]
        self._rng = random.Random(seed)
        self._prose = " ".join(path.read_text() for path in sorted(root.glob("docs/*.md")))
        self._code = "".join(path.read_text() for path in sorted(root.glob("daemon/**/*.py")))
        self.tools = [self._tool(f"mcp__server{index // 10}__action_{index}") for index in range(TOOLS)]
        self.rounds = [self.new_round() for _ in range(MESSAGES // 2)]

    def new_round(self) -> Round:
        rng = self._rng
        arguments = {"path": self._excerpt(self._code, 20)}
        tool = rng.choice(self.tools)["name"]
        return Round(
            self._excerpt(self._prose, 40),
            f"{rng.getrandbits(36):09x}",
            tool,
            arguments,
            self._excerpt(self._code, 150),
        )

    def _excerpt(self, text: str, characters: int) -> str:
        start = self._rng.randrange(len(text) - characters)
        return text[start : start + characters]

    def _tool(self, name: str) -> Json:
        kinds: list[Json] = [
            {"type": "string"},
            {"type": "boolean"},
            {"type": "integer", "minimum": 1, "maximum": self._rng.randrange(10, 1000)},
            {"enum": ["open", "closed", name]},
            {"type": "array", "items": {"type": "string"}},
            {"type": "object", "properties": {"key": {"type": "string"}, "value": {"type": "number"}}},
        ]
        names = ["path", *(f"option_{self._rng.randrange(1000)}" for _ in range(4))]
        properties = {
            name: self._rng.choice(kinds) | {"description": self._excerpt(self._prose, 110)} for name in names
        }
        schema = {"type": "object", "properties": properties, "required": names[:2], "additionalProperties": False}
        return {"name": name, "description": self._excerpt(self._prose, 480), "parameters": schema}


def messages_body(agent: Agent) -> Json:
    messages: list[Json] = [{"role": "user", "content": "Mend the build."}]
    for step in agent.rounds:
        call = {"type": "tool_use", "id": step.call_id, "name": step.tool, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": step.reasoning}, call]})
        messages.append({"role": "user", "content": [result]})
    tools = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in agent.tools]
    return {"system": "You write code.", "messages": messages, "tools": tools}


def responses_body(agent: Agent) -> Json:
    items: list[Json] = [{"role": "user", "content": "Mend the build."}]
    for step in agent.rounds:
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": step.reasoning}]},
            {
                "type": "function_call",
                "call_id": step.call_id,
                "name": step.tool,
                "arguments": json.dumps(step.arguments),
            },
            {"type": "function_call_output", "call_id": step.call_id, "output": step.result},
        ]
    tools = [{"type": "function", **tool} for tool in agent.tools]
    return {"instructions": "You write code.", "input": items, "tools": tools, "store": False}


def chat_body(agent: Agent) -> Json:
    messages: list[Json] = [
        {"role": "system", "content": "You write code."},
        {"role": "user", "content": "Mend the build."},
    ]
    for step in agent.rounds:
        call = {"id": step.call_id, "function": {"name": step.tool, "arguments": json.dumps(step.arguments)}}
        messages.append({"role": "assistant", "reasoning_content": step.reasoning, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": step.call_id, "content": step.result})
    return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in agent.tools]}


DIALECTS: dict[str, Callable[[Agent], Json]] = {
    "/v1/messages": messages_body,
    "/v1/responses": responses_body,
    "/v1/chat/completions": chat_body,
    "/api/chat": chat_body,
}


def cpu_seconds(server: Server) -> float:
    """Of the daemon, and of its sandboxes, living or ended."""
    daemon = psutil.Process(server.process.pid)
    sandboxes = [child for child in daemon.children() if "treadle.workers.sandbox.child" in child.cmdline()]
    return sum(sum(process.cpu_times()[:4]) for process in (daemon, *sandboxes))


def turn_cpu_seconds(server: Server, path: str, body: Json) -> float:
    data = json.dumps(body | {"max_tokens": 2, "stream": True}).encode()
    before = cpu_seconds(server)
    answer = server.post(path, data)
    assert answer.status == 200 and b"\nevent: response.failed" not in answer.raw, answer.raw[-1000:]
    return cpu_seconds(server) - before


@contextmanager
def bystander(server: Server) -> Iterator[list[float]]:
    """Another tenant's stream. The list gets the time of each of its events."""
    arrivals: list[float] = []
    stopped = Event()

    def listen() -> None:
        with server.from_address("127.0.0.2").stream("/completion", {"prompt": "Once"}) as stream:
            for _ in stream:
                arrivals.append(time.monotonic())
                if stopped.is_set():
                    return

    thread = Thread(target=listen)
    thread.start()
    try:
        yield arrivals
    finally:
        stopped.set()
        thread.join()


def measure(server: Server, path: str) -> bool:
    """Print one dialect's row, and return whether it meets the target."""
    agent = Agent(path)
    bodies = [DIALECTS[path](agent)]
    for _ in range(FURTHER_TURNS):
        agent.rounds.append(agent.new_round())
        bodies.append(DIALECTS[path](agent))
    first, *further = (turn_cpu_seconds(server, path, body) for body in bodies)
    with bystander(server) as arrivals:  # Apart, so that its own cost is not counted above.
        turn_cpu_seconds(server, path, DIALECTS[path](Agent(f"another {path}")))
    pause_seconds = max(later - earlier for earlier, later in pairwise(arrivals))
    share = statistics.median(further) / first
    print(f"{path:22} {first * 1e3:7.0f} ms {share * first * 1e3:10.0f} ms {share:6.0%} {pause_seconds * 1e3:11.0f} ms")
    return share <= TARGET_SHARE


def main(model: Path, flags: list[str]) -> int:
    os.environ["PACED_TOKENS_A_SECOND"] = "50"
    context_key = f"{open_gguf(model).text('general.architecture')}.context_length"
    flags = [*flags, "--override-kv", f"{context_key}=int:{CONTEXT_TOKENS}", "--request-ctx", str(CONTEXT_TOKENS)]
    with tempfile.TemporaryDirectory() as folder:
        command = altered_workers(Path(folder), "benchmarks.paced_worker")
        with serving("-m", model, "--workers", 1, "-np", 2, *flags, command=command) as server:
            sample = chat_body(Agent("to start the sandboxes"))
            tokens = server.ask("/v1/chat/completions/input_tokens", sample)["input_tokens"]
            turn_cpu_seconds(server, "/v1/chat/completions", sample)
            print(f"{len(json.dumps(sample['tools'])):,} bytes of tools, {MESSAGES:,} messages, {tokens:,} tokens")
            print("Route                  First turn  Further turn  Share  Longest pause")
            results = [measure(server, path) for path in DIALECTS]
    return int(not all(results))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
