"""An OpenAI-compatible server with known delays, and a loop whose time is virtual.

The server is a bare protocol, so that it can misbehave at will and costs little at 20,000 events a second.
"""

import asyncio
import json
import re
import selectors
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from treadle.daemon.loadtest.experiments import Experiment
from treadle.daemon.loadtest.target import TargetServer

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def text_tokens(text):
    """A token for every three letters of a word, or part of three."""
    return sum(-(-len(word) // 3) for word in text.split())


def prompt_tokens(body):
    if "prompt" in body:
        return text_tokens(body["prompt"])
    return 2 + sum(4 + text_tokens(message["content"]) for message in body["messages"])


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def reply(status, body):
    data = json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (
        status,
        len(data),
        data,
    )


@dataclass
class Mock:
    first_seconds: float = 0.2  # from when a request has a slot
    token_seconds: float | Callable = 0.05  # or a function of the mock
    tokens_an_event: int = 1  # after the first, which has one
    slots: int = 10**6
    has_usage: bool = True
    has_tokenize: bool = True
    has_chat: bool = True
    refuses: tuple[str, ...] = ("min_tokens",)
    stops_at: int | None = None  # tokens, whatever was asked
    key: str | None = None
    name: str = "mock"
    instead: Callable = lambda number, body: None  # bytes to answer a measured request with, and then hang up
    bodies: list = field(default_factory=list)  # of measured requests: those for more than one token
    arrivals: list = field(default_factory=list)
    running: set = field(default_factory=set)
    waiting: deque = field(default_factory=deque)
    abandoned: int = 0

    def __call__(self):
        return Connection(self)

    def admit(self):
        while self.waiting and len(self.running) < self.slots:
            self.running.add(connection := self.waiting.popleft())
            connection.after(self.first_seconds, 1, asyncio.get_running_loop().time())


class Connection(asyncio.Protocol):
    def __init__(self, mock):
        self.mock, self.data, self.timer, self.sent = mock, b"", None, 0

    def connection_made(self, transport):
        self.transport, self.loop = transport, asyncio.get_running_loop()

    def connection_lost(self, error):
        if self in self.mock.running:
            self.mock.abandoned += 1
            self.timer.cancel()
            self.mock.running.remove(self)
            self.mock.admit()
        elif self in self.mock.waiting:
            self.mock.waiting.remove(self)

    def data_received(self, data):
        self.data += data
        head, found, body = self.data.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        if found and len(body) >= int(length[1] if length else 0):
            self.body = json.loads(body or "{}")
            if (whole := self.answer(head.decode())) is not None:
                self.transport.write(whole)
                self.transport.close()

    def answer(self, head):
        mock, body, path = self.mock, self.body, head.split()[1]
        if mock.key and f"Bearer {mock.key}\r\n" not in head + "\r\n":
            return reply(401, {"error": {"message": f"bad key {re.findall('Bearer (.*)', head)}"}})
        if path == "/v1/models":
            return reply(200, {"data": [{"id": mock.name}]})
        if path == "/tokenize" and mock.has_tokenize:
            return reply(200, {"tokens": [0] * text_tokens(body["content"])})
        if path not in ("/v1/completions", mock.has_chat and "/v1/chat/completions"):
            return reply(404, {"error": "no such route"})
        if refused := [name for name in mock.refuses if name in body]:
            return reply(400, {"error": {"message": f"no {refused[0]}"}})
        self.tokens = body.get("max_tokens") or body["max_completion_tokens"]
        if self.tokens > 1:
            mock.bodies.append(body)
            mock.arrivals.append(self.loop.time())
            if (whole := mock.instead(len(mock.bodies) - 1, body)) is not None:
                return whole
        self.tokens = min(self.tokens, mock.stops_at or self.tokens, self.tokens if body.get("ignore_eos") else 3)
        self.transport.write(STREAM_HEAD + chunk(event(choices=[{"delta": {"role": "assistant", "content": ""}}])))
        text = {"text": " té"} if "prompt" in body else {"delta": {"content": " té"}}
        self.piece = chunk(event(id="chatcmpl-0123456789", object="chunk", model="mock", choices=[{"index": 0} | text]))
        if body.get("max_tokens") == 1:  # the harness's trials need not wait
            self.timer = self.loop.call_soon(self.emit, 1, 0)
            mock.running.add(self)
        else:
            mock.waiting.append(self)
            mock.admit()
        return None

    def after(self, seconds, tokens, since):
        self.timer = self.loop.call_at(since + seconds, self.emit, tokens, since + seconds)

    def emit(self, tokens, due):
        mock = self.mock
        self.sent += tokens
        if tokens := min(mock.tokens_an_event, self.tokens - self.sent):
            self.transport.write(self.piece)
            seconds = mock.token_seconds(mock) if callable(mock.token_seconds) else mock.token_seconds
            self.after(tokens * seconds, tokens, due)
            return
        end = event(choices=[{"delta": {}, "finish_reason": "length"}])
        if mock.has_usage and self.body.get("stream_options", {}).get("include_usage"):
            end += event(choices=[], usage={"prompt_tokens": prompt_tokens(self.body), "completion_tokens": self.sent})
        self.transport.write(self.piece + chunk(end + b"data: [DONE]\n\n") + chunk(b""))
        self.transport.close()
        mock.running.remove(self)
        mock.admit()


class VirtualLoop(asyncio.SelectorEventLoop):
    """When nothing is ready, time jumps to the next timer. A Unix socket delivers at once, so none is in transit."""

    def __init__(loop):
        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if not (ready := super().select(0)):
                    loop.now += timeout
                return ready

        loop.now = 1000.0
        super().__init__(Selector())

    def time(self):
        return self.now


class UnixTarget(TargetServer):
    def __init__(self, path, number, api_key):
        super().__init__(f"http://127.0.0.1:{number + 1}", api_key)
        self.path = path

    def connector(self, is_slow):
        return aiohttp.UnixConnector(self.path, limit=0, force_close=True)


def report_on(mocks, *settings, api_key=None, during=None, **more):
    """An experiment's report, in virtual time. `during` is given the experiment's task."""

    async def go(folder):
        loop, paths = asyncio.get_running_loop(), [f"{folder}/{index}" for index in range(len(mocks))]
        servers = [await loop.create_unix_server(*pair, backlog=4096) for pair in zip(mocks, paths, strict=True)]
        experiment = Experiment([UnixTarget(path, n, api_key) for n, path in enumerate(paths)], *settings, **more)
        task = asyncio.create_task(experiment.execute())
        if during:
            during(task)
        await asyncio.wait([task])
        await asyncio.sleep(1)  # lets the mock see every connection end
        for server in servers:
            server.close()
        if not task.cancelled():
            task.result()
        return json.loads(json.dumps(experiment.report(), allow_nan=False))

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(go(folder))


def run_on(mock, *settings, **more):
    return report_on([mock], *settings, **more)["runs"][0]
