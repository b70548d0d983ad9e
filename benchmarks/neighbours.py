"""The demanding neighbours that benchmarks/bystander.py sets beside a stream. Each runs in a process of its own."""

import http.client
import json
import resource
import socket
import struct
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from multiprocessing.connection import Connection
from string import ascii_lowercase
from typing import Any, NoReturn

SLOTS = 16
CONTEXT_TOKENS = 8192
FILE_LIMIT = 1024  # the daemon's
KEY_LIMITS = {"bystander": "", "neighbour": "", "spent": "tokens-per-minute = 1", "single": "max-concurrent = 1"}
ROUND_SECONDS = 1.0  # A neighbour starts again when it has been answered, but no sooner than this.

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MEGABYTE_OF_TEXT = "many small words " * (1_000_000 // 17)
ENDLESS = {"prompt": "Once upon a time", "max_tokens": 900, "ignore_eos": True, "stream": True}

Round = Callable[[], list[str]]  # sends a neighbour's calls once, and returns how each ended


def key_of(tenant: str) -> str:
    return f"benchmark-key-of-{tenant}"


@dataclass(frozen=True)
class Client:
    """Calls the benchmark's daemon as one tenant."""

    port: int
    tenant: str = "neighbour"

    def connect(self) -> http.client.HTTPConnection:
        """On Linux, neighbours come from another loopback address than the bystander, as they would in earnest."""
        is_elsewhere = sys.platform == "linux" and self.tenant != "bystander"
        source_address = ("127.0.0.2", 0) if is_elsewhere else None
        return http.client.HTTPConnection("127.0.0.1", self.port, source_address=source_address)

    @contextmanager
    def sending(self, path: str, body: Any, **headers: str) -> Iterator[http.client.HTTPConnection]:
        """A call that has been sent. Leaving the block hangs up."""
        usual = {"Content-Type": "application/json", "Authorization": f"Bearer {key_of(self.tenant)}"}
        with closing(self.connect()) as connection:
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            connection.request("POST", path, data, usual | headers)
            yield connection

    def call(self, path: str, body: Any, **headers: str) -> str:
        """Read a whole reply, and return its status."""
        try:
            with self.sending(path, body, **headers) as connection, connection.getresponse() as response:
                response.read()
                return str(response.status)
        except (OSError, http.client.HTTPException):
            return "cut off"

    def round_of(self, calls: int, path: str, body: Any, **headers: str) -> Round:
        """A round that makes the same call several times at once."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        threads = ThreadPoolExecutor(calls)
        return lambda: list(threads.map(lambda _: self.call(path, data, **headers), range(calls)))


def ambiguous_grammar(client: Client) -> Round:
    grammar = 'root ::= e\ne ::= e e | e " " e | [a-z] | "(" e ")"'
    return client.round_of(1, COMPLETIONS, ENDLESS | {"grammar": grammar, "seed": 1})


def gzip_with_a_wrong_key(client: Client) -> Round:
    """1 MB that inflates to 1,000 MiB. After a full flush a block stands alone, so one is compressed and repeated."""
    mebibyte, repeats = b" " * (1 << 20), 1000
    compressor = zlib.compressobj(9, wbits=-zlib.MAX_WBITS)
    block = compressor.compress(mebibyte) + compressor.flush(zlib.Z_FULL_FLUSH)
    checksum = 0
    for _ in range(repeats):
        checksum = zlib.crc32(mebibyte, checksum)
    header = b"\x1f\x8b\x08" + bytes(7)
    body = header + block * repeats + compressor.flush() + struct.pack("<II", checksum, repeats << 20)
    return replace(client, tenant="stranger").round_of(1, COMPLETIONS, body, **{"Content-Encoding": "gzip"})


def idle_connections(client: Client) -> Round:
    """More than the daemon may have files. Every other one sends half of a request's head."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * FILE_LIMIT, hard_limit), hard_limit))
    held = ExitStack()

    def open_one(index: int) -> str:
        connection = held.enter_context(closing(client.connect()))
        connection.timeout = 0.5
        try:
            connection.connect()
            if index % 2:
                connection.send(b"POST /v1/completions HTTP/1.1\r\nHost: 127.0")
        except OSError:
            return "refused"
        return "opened"

    indices = iter(range(FILE_LIMIT + 6))  # Later rounds only hold them.
    return lambda: [open_one(index) for index in indices]


def shared_negative_prompt(client: Client) -> Round:
    body = {"prompt": ["a"] * 2000, "negative_prompt": MEGABYTE_OF_TEXT[:26_000], "cfg_scale": 2, "max_tokens": 1}
    return client.round_of(1, COMPLETIONS, body)


def _over_its_limit(client: Client) -> Client:
    spent = replace(client, tenant="spent")
    spent.call(COMPLETIONS, {"prompt": "one two three four five six seven eight", "max_tokens": 1})
    return spent


def _tool(name: str, description: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def prompts_over_the_limit(client: Client) -> Round:
    return _over_its_limit(client).round_of(16, COMPLETIONS, {"prompt": MEGABYTE_OF_TEXT})


def chats_over_the_limit(client: Client) -> Round:
    messages = [{"role": ("assistant", "user")[index % 2], "content": f"Message {index}"} for index in range(1, 2000)]
    tools = [_tool(f"tool_{index}", "Looks something up.") for index in range(100)]
    return _over_its_limit(client).round_of(8, CHAT, {"messages": messages, "tools": tools})


def waiting_bodies(client: Client) -> Round:
    return replace(client, tenant="single").round_of(60, COMPLETIONS, {"prompt": 6 * MEGABYTE_OF_TEXT})


def every_slot(client: Client) -> Round:
    return client.round_of(1, COMPLETIONS, ENDLESS | {"n": SLOTS})


def every_page(client: Client) -> Round:
    return client.round_of(1, COMPLETIONS, ENDLESS | {"prompt": [100] * (CONTEXT_TOKENS - 32), "max_tokens": 16})


def many_logprobs(client: Client) -> Round:
    body = ENDLESS | {"n": SLOTS, "logprobs": 128, "max_tokens": CONTEXT_TOKENS, "stream": False}
    return client.round_of(1, COMPLETIONS, body)


def many_token_ids(client: Client) -> Round:
    return client.round_of(1, COMPLETIONS, {"prompt": [7] * 2_000_000})


def long_embedding_input(client: Client) -> Round:
    return client.round_of(1, "/v1/embeddings", {"input": MEGABYTE_OF_TEXT})


def long_tool_description(client: Client) -> Round:
    body = {"messages": [{"role": "user", "content": "Hello"}], "tools": [_tool("search", MEGABYTE_OF_TEXT)]}
    return client.round_of(1, CHAT, body)


def banned_phrases(client: Client) -> Round:
    phrases = [f"{letter} " for letter in ascii_lowercase]
    return client.round_of(1, COMPLETIONS, ENDLESS | {"banned_strings": phrases})


def cancelled_prompt(client: Client) -> Round:
    first_tokens = count(100)  # so that no round finds the last one's prompt in the cache

    def send_and_leave() -> list[str]:
        with client.sending(COMPLETIONS, ENDLESS | {"prompt": [next(first_tokens)] * 7000}):
            time.sleep(1)
        return ["left"]

    return send_and_leave


def slow_reader(client: Client) -> Round:
    def read_6_kb_a_second() -> list[str]:
        with client.sending(COMPLETIONS, ENDLESS | {"logprobs": 128}) as connection:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            response = connection.getresponse()
            while response.read(600):
                time.sleep(0.1)
            return [str(response.status)]

    return read_6_kb_a_second


@dataclass(frozen=True)
class Neighbour:
    prepare: Callable[[Client], Round]
    has_target: bool  # It should get next to no forward pass, so the bystander should keep most of its rate.


NEIGHBOURS = {
    "grammar": Neighbour(ambiguous_grammar, has_target=True),
    "gzip": Neighbour(gzip_with_a_wrong_key, has_target=True),
    "connections": Neighbour(idle_connections, has_target=True),
    "negative-prompt": Neighbour(shared_negative_prompt, has_target=True),
    "over-limit-prompts": Neighbour(prompts_over_the_limit, has_target=True),
    "over-limit-chats": Neighbour(chats_over_the_limit, has_target=True),
    "waiting-bodies": Neighbour(waiting_bodies, has_target=True),
    "slots": Neighbour(every_slot, has_target=False),
    "pages": Neighbour(every_page, has_target=False),
    "logprobs": Neighbour(many_logprobs, has_target=True),
    "token-ids": Neighbour(many_token_ids, has_target=True),
    "embedding-input": Neighbour(long_embedding_input, has_target=True),
    "tool-description": Neighbour(long_tool_description, has_target=True),
    "banned-phrases": Neighbour(banned_phrases, has_target=False),
    "cancelled-prompt": Neighbour(cancelled_prompt, has_target=False),
    "slow-reader": Neighbour(slow_reader, has_target=False),
}


def run_neighbour(name: str, port: int, outcomes: Connection) -> NoReturn:
    """Send an empty list once the neighbour is prepared, and then each round's outcomes, until the process is ended."""
    one_round = NEIGHBOURS[name].prepare(Client(port))
    outcomes.send([])
    while True:
        next_start = time.monotonic() + ROUND_SECONDS
        outcomes.send(one_round())
        time.sleep(max(0, next_start - time.monotonic()))
