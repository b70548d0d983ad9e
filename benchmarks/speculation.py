"""What speculation gains and costs: python -m benchmarks.speculation MODEL.gguf [--draft SMALL.gguf [--peer BIN]]

Two daemons, one with --no-speculation, take turns through Ray and HTTP, and must give the same text. Each figure is the
median of the rounds. With --peer, llama-server takes turns too, with the same draft at each of --peer-drafts.

--crowd instead alternates the decode steps of two engines that serve sixteen users, which shows a difference of 1%.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.pairs import LEAST_PAIRS
from benchmarks.peer_server import llama_server, post
from tests.support.engines import start_engine
from tests.support.server import Server, serving
from treadle.workers.engine.engine import Engine
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.text.tokenizer import Tokenizer

THREADS = len(os.sched_getaffinity(0))
CROWD_STEPS = 4  # of one engine, before the other has its turn

CODE = '''def load_orders(path, minimum=0):
    """Read the orders in a file, and keep those that are large enough."""
    orders = []
    with open(path, encoding="utf-8") as handle:
        for number, line in enumerate(handle, start=1):
            fields = line.strip().split(",")
            if len(fields) != 3:
                raise ValueError(f"line {number} should have three fields")
            name, quantity, price = fields[0], int(fields[1]), float(fields[2])
            if quantity * price >= minimum:
                orders.append({"name": name, "quantity": quantity, "price": price})
    return sorted(orders, key=lambda order: order["name"])
'''
EDIT = f"""```python
{CODE}```

The same function, with `orders` renamed to `rows`:

```python
def load_rows(path, minimum=0):
    \"""Read the rows"""
TOPICS = [
    *("rivers", "bees", "glass", "chess", "volcanoes", "bread", "maps", "sleep"),
    *("trains", "salt", "clocks", "owls", "paper", "tides", "wool", "ice"),
]
PROGRAMS = [
    "a class for an LRU cache",
    "a function that merges overlapping intervals",
    "a command that counts the words in some files",
    "a function that finds the shortest path in a graph",
    "a class for a bank account",
]


def chat(question: str) -> dict:
    return {"messages": [{"role": "user", "content": question}], "ignore_eos": True}


def essay(topic: str) -> dict:
    return chat(f"Write an essay about {topic}.")


# For each task, the bodies that are sent together in a round.
TASKS = {
    "prose": lambda turn: [essay(TOPICS[turn % len(TOPICS)])],
    "code": lambda turn: [chat(f"Write in Python {PROGRAMS[turn % len(PROGRAMS)]}, with docstrings and tests.")],
    "edit": lambda _: [{"prompt": EDIT, "max_tokens": 200, "stop": "```"}],
    "four-users": lambda _: [essay(topic) for topic in TOPICS[:4]],
    "sixteen-users": lambda _: [essay(topic) | {"max_tokens": 48} for topic in TOPICS],
}


class Run(NamedTuple):
    tokens_per_second: float
    choices: list


def timed(url: str, bodies: list[dict]) -> Run:
    """The prompts go once beforehand, so that only the answers are timed."""

    def ask(body: dict) -> dict:
        return post(url + ("/v1/chat/completions" if "messages" in body else "/v1/completions"), body)

    with ThreadPoolExecutor(len(bodies)) as users:
        list(users.map(ask, [body | {"max_tokens": 1} for body in bodies]))
        start = time.perf_counter()
        replies = list(users.map(ask, bodies))
        seconds = time.perf_counter() - start
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return Run(tokens / seconds, [reply["choices"] for reply in replies])


def draft_counts(server: Server) -> tuple[int, int]:
    [worker] = server.workers()
    return worker["drafted_tokens"], worker["accepted_tokens"]


def start_peers(args: argparse.Namespace, servers: ExitStack) -> dict[str, str]:
    """Start llama-server with each of the draft settings, and return its URLs by their columns' names."""
    urls = {}
    for setting in args.peer_drafts.split(",") if args.peer else ():
        length, _, min_probability = setting.partition(":")
        flags = ["-m", args.model, "-t", THREADS, "-c", 4096]
        if int(length):
            flags += "-md", args.draft, "--spec-type", "draft-simple"
            flags += "--spec-draft-n-max", length, "--spec-draft-p-min", min_probability or 0
        urls[f"llama-server, {setting}"] = servers.enter_context(llama_server(args.peer, *flags))
    return urls


def compare_servers(args: argparse.Namespace) -> None:
    with ExitStack() as servers:
        draft_flags = ("-md", args.draft) if args.draft else ()
        drafting = servers.enter_context(serving("-m", args.model, "-c", 4096, *draft_flags))
        plain = servers.enter_context(serving("-m", args.model, "-c", 4096, "--no-speculation"))
        urls = {"With": drafting.url, "Without": plain.url} | start_peers(args, servers)
        others = list(urls)[1:]
        print(f"| Task | Temperature | Accepted | Tokens/s | {' | '.join(others)} |\n{'|---' * (4 + len(others))}|")
        for task, temperature in ((task, temperature) for task in args.tasks for temperature in args.temperatures):
            speeds: dict[str, list[float]] = {name: [] for name in urls}
            drafted_before, accepted_before = draft_counts(drafting)
            for turn in range(args.rounds):
                settings = {"max_tokens": args.max_tokens, "temperature": temperature, "seed": turn}
                bodies = [settings | body for body in TASKS[task](turn)]
                runs = {name: timed(urls[name], bodies) for name in list(urls)[:: -1 if turn % 2 else 1]}
                assert runs["With"].choices == runs["Without"].choices
                for name, run in runs.items():
                    speeds[name].append(run.tokens_per_second)
            drafted, accepted = draft_counts(drafting)
            share = (
                f"{(accepted - accepted_before) / (drafted - drafted_before):.0%}" if drafted > drafted_before else ""
            )
            cells = [describe_ratio(speeds["With"], speeds[name]) for name in others]
            print(
                f"| {task} | {temperature:g} | {share} | {median(speeds['With']):.1f} | {' | '.join(cells)} |",
                flush=True,
            )


def describe_ratio(speeds: list[float], other_speeds: list[float]) -> str:
    """The other's median speed, and the median and the range of the rounds' ratios to it."""
    ratios = [speed / other for speed, other in zip(speeds, other_speeds, strict=True)]
    return f"{median(other_speeds):.1f}: {median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def crowd_speed(engine: Engine) -> float:
    """Take a few steps, and return their tokens a second."""
    tokens, start = engine.generated_tokens, time.perf_counter()
    for _ in range(CROWD_STEPS):
        engine.step()
    return (engine.generated_tokens - tokens) / (time.perf_counter() - start)


def compare_crowds(args: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(open_gguf(Path(args.model)))
    sizes = {"threads": THREADS, "pool_tokens": 16384, "request_tokens": 1024}
    drafting = start_engine(args.model, drafts=DraftOptions(args.draft or ""), **sizes)
    plain = start_engine(args.model, speculation=False, **sizes)
    speeds: dict[Engine, list[float]] = {drafting: [], plain: []}
    for engine in speeds:
        for id, topic in enumerate(TOPICS):
            prompt = tokenizer.encode(f"An essay about {topic}\n\n", add_special=True, parse_special=False)
            sampling = SamplingParams(seed=id, temperature=args.temperatures[-1], ignore_eos=True)
            engine.submit(EngineRequest(id, tuple(prompt), 1000, sampling))
        crowd_speed(engine)  # which includes the prompts
    for pair in range(max(args.rounds, LEAST_PAIRS)):
        for engine in list(speeds)[:: -1 if pair % 2 else 1]:
            speeds[engine].append(crowd_speed(engine))
    print(f"With: {median(speeds[drafting]):.1f} tokens/s. Without: {describe_ratio(*speeds.values())}")
    print(f"{drafting.accepted_tokens} of {drafting.drafted_tokens} draft tokens were accepted.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a draft model or an MTP head")
    parser.add_argument("--peer", type=Path, metavar="BIN", help="the folder of llama.cpp's programs")
    parser.add_argument("--peer-drafts", default="0,1,2,3", help="its lengths of draft, each perhaps with :P_MIN")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0, 0.8])
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--crowd", action="store_true")
    args = parser.parse_args()
    if args.peer and not args.draft:
        parser.error("--peer needs --draft")
    (compare_crowds if args.crowd else compare_servers)(args)


if __name__ == "__main__":
    main()
