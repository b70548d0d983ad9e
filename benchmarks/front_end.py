"""The daemon's CPU time for a token and for a request, over real Ray workers that only pace out tokens.

python -m benchmarks.front_end [--against OTHER_TREE] [--apis chat messages]

By default each token comes in an event of its own, which is the dearest way. A real worker with many streams sends ten
frames a second, so --rate 60 --tokens-a-frame 6 is what a faster one does. A daemon that falls behind may join tokens
and so seem cheaper, which "tokens an event" would show. With --against, one client measures both trees in turn.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from yarl import URL

from benchmarks.pairs import THIS_TREE, Figures

PACED_WORD = b" word"  # the text of each of a paced worker's tokens
REQUEST_CLIENTS = 64
REQUESTS_A_CLIENT = 20

# Runs in the tree that is measured, with that tree's own paced worker, until its standard input closes.
SERVE = """
import pathlib, sys, tempfile
from tests.support.altered import altered_workers
from tests.support.models import write_tiny_model
from tests.support.server import serving
with tempfile.TemporaryDirectory() as name:
    folder = pathlib.Path(name)
    command = altered_workers(folder, "benchmarks.paced_worker")
    with serving("-m", write_tiny_model(folder / "m.gguf"), *sys.argv[1:], command=command) as server:
        print(server.url, server.process.pid, flush=True)
        sys.stdin.read()
"""


class Api(NamedTuple):
    """A route that streams, and how to ask it."""

    path: str
    prompt_field: str
    limit_field: str

    def body(self, number: int, tokens: int) -> dict[str, Any]:
        text = f"{number}: tell me a story about the sea."
        prompt = text if self.prompt_field == "prompt" else [{"role": "user", "content": text}]
        limit = {"num_predict": tokens} if self.limit_field == "options" else tokens
        return {"model": "m", self.prompt_field: prompt, self.limit_field: limit, "stream": True}


APIS = {
    "chat": Api("/v1/chat/completions", "messages", "max_tokens"),
    "completions": Api("/v1/completions", "prompt", "max_tokens"),
    "responses": Api("/v1/responses", "input", "max_output_tokens"),
    "messages": Api("/v1/messages", "messages", "max_tokens"),
    "llama": Api("/completion", "prompt", "n_predict"),
    "kobold": Api("/api/extra/generate/stream", "prompt", "max_length"),
    "ollama": Api("/api/chat", "messages", "options"),
}


class Daemon(NamedTuple):
    url: URL
    process: psutil.Process

    def cpu_seconds(self) -> float:
        """Of all its threads, in user space and in the kernel."""
        return sum(self.process.cpu_times()[:2])


class CountingStream(asyncio.Protocol):
    """A client that only counts what it gets, so that it takes little of the machine from the daemon."""

    def __init__(self) -> None:
        self.tokens = 0
        self.events = 0
        self.has_begun = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.tokens += data.count(PACED_WORD)
        self.events += data.count(PACED_WORD + b'"')
        if self.tokens:
            self.has_begun.set()


@contextmanager
def paced_daemon(tree: Path, args: argparse.Namespace) -> Iterator[Daemon]:
    slots = -(-max(args.streams, REQUEST_CLIENTS) // args.workers)
    flags = ["--workers", args.workers, "-np", slots, "--max-queue", args.streams]
    variables = os.environ | {"PYTHONPATH": str(tree / "src"), "PACED_TOKENS_A_SECOND": str(args.rate)}
    variables["PACED_TOKENS_A_FRAME"] = str(args.tokens_a_frame)
    command = [sys.executable, "-c", SERVE, *map(str, flags)]
    with subprocess.Popen(command, cwd=tree, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        assert host.stdout
        url, pid = host.stdout.readline().decode().split()
        yield Daemon(URL(url), psutil.Process(int(pid)))


async def measure_tokens(daemon: Daemon, api: Api, args: argparse.Namespace) -> Figures:
    """Open the streams, wait until each has begun, and measure for some seconds."""
    loop = asyncio.get_running_loop()
    connections = []
    for number in range(args.streams):
        body = json.dumps(api.body(number, tokens=round(args.rate * (args.seconds + 20))))
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        transport, stream = await loop.create_connection(
            CountingStream, str(daemon.url.host), int(daemon.url.port or 0)
        )
        transport.write(f"POST {api.path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        connections.append((transport, stream))
    streams = [stream for _, stream in connections]
    async with asyncio.timeout(60):
        for stream in streams:
            await stream.has_begun.wait()
    await asyncio.sleep(0.5)

    for stream in streams:
        stream.tokens = stream.events = 0
    cpu_before = daemon.cpu_seconds()
    await asyncio.sleep(args.seconds)
    cpu_seconds = daemon.cpu_seconds() - cpu_before
    tokens = sum(stream.tokens for stream in streams)
    events = sum(stream.events for stream in streams)
    for transport, _ in connections:
        transport.close()
    await asyncio.sleep(1)  # The daemon cancels them.
    return {
        "tokens/s": tokens / args.seconds,
        "tokens an event": tokens / events,
        "tokens a CPU second": tokens / cpu_seconds,
    }


async def measure_requests(daemon: Daemon, api: Api) -> Figures:
    """Send streamed requests for one token, on connections that stay open."""

    async def send(session: aiohttp.ClientSession, client: int) -> None:
        for turn in range(REQUESTS_A_CLIENT):
            async with session.post(daemon.url.with_path(api.path), json=api.body(100 * client + turn, 1)) as reply:
                assert PACED_WORD in await reply.read()

    async with aiohttp.ClientSession() as session:
        cpu_before = daemon.cpu_seconds()
        await asyncio.gather(*(send(session, client) for client in range(REQUEST_CLIENTS)))
        return {"requests a CPU second": REQUEST_CLIENTS * REQUESTS_A_CLIENT / (daemon.cpu_seconds() - cpu_before)}


def measure_tree(tree: Path, args: argparse.Namespace) -> dict[str, Figures]:
    with paced_daemon(tree, args) as daemon:
        return {
            name: asyncio.run(measure_tokens(daemon, APIS[name], args))
            | asyncio.run(measure_requests(daemon, APIS[name]))
            for name in args.apis
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=10, help="tokens a second in each stream")
    parser.add_argument("--tokens-a-frame", type=int, default=1, help="for each stream")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=5, help="for which the streams are measured")
    parser.add_argument("--apis", nargs="+", choices=APIS, default=["chat"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, metavar="OTHER_TREE")
    args = parser.parse_args()

    trees = [THIS_TREE, args.against.resolve()] if args.against else [THIS_TREE]
    rounds = [[measure_tree(tree, args) for tree in trees] for _ in range(args.rounds)]
    print(f"Medians of {args.rounds} rounds, with this tree's range")
    for api, figures in rounds[0][0].items():
        for name in figures:
            these, *others = zip(*([run[api][name] for run in runs] for runs in rounds), strict=True)
            this = statistics.median(these)
            line = f"{api:<12}{name:<24}{this:12,.2f}  ({min(these):,.2f} to {max(these):,.2f})"
            for other in map(statistics.median, others):
                line += f"  other tree {other:,.2f}, ratio {this / other:.2f}"
            print(line)


if __name__ == "__main__":
    main()
