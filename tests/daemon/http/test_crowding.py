"""More demand than there is room for, and clients that misbehave."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.calls import COMP, STORY
from tests.support.models import write_tiny_model
from tests.support.server import eventually, serving

ENDLESS = STORY | {"max_tokens": -1, "ignore_eos": True}
STALL_SECONDS = 1
IMPATIENT = (
    sys.executable,
    "-c",
    "from treadle.daemon import cli; from treadle.daemon.http import responses; "
    f"responses.STALL_SECONDS = {STALL_SECONDS}; cli.main()",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An answer that fills its context outlasts the time after which a client that does not read is dropped."""
    model = write_tiny_model(tmp_path_factory.mktemp("crowding") / "tiny.gguf", context=131072)
    with serving("-m", model, "--in-process", "-np", 2, "--max-queue", 1, "-t", 1, command=IMPATIENT) as server:
        yield server


def test_a_full_queue_gets_a_429_that_says_when_to_retry(server):
    with server.stream(COMP, ENDLESS), server.stream(COMP, ENDLESS), server.stream(COMP, ENDLESS):
        answer = server.post(COMP, STORY | {"stream": True})
        assert (answer.status, answer.json["error"]["code"], answer.headers["Retry-After"]) == (429, 429, "1")
        assert server.get("/slots?fail_on_no_slot=1").status == 503
        assert server.ask("/tokenize", {"content": "Hello"})["tokens"]
    eventually(lambda: not server.busy_slots())
    server.ask(COMP, STORY)


def test_a_burst_is_served_or_refused_and_leaves_the_daemon_idle(server):
    with ThreadPoolExecutor(50) as clients:
        statuses = set(clients.map(lambda _: server.post(COMP, STORY | {"max_tokens": 4}).status, range(300)))
    assert {200} <= statuses <= {200, 429}
    assert (server.busy_slots(), server.workers()[0]["restarts"]) == (0, 0)


def test_slots_show_nothing_that_a_user_wrote(server):
    with server.stream(COMP, ENDLESS | {"prompt": "secret", "stop": "secret", "seed": 987654321}):
        slots = server.get("/slots").raw
    assert b"n_decoded" in slots
    assert b"secret" not in slots
    assert b"987654321" not in slots
    eventually(lambda: not server.busy_slots())


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(server):
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20}).encode()
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", server.port))
        deaf.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        eventually(server.busy_slots)
        while server.busy_slots():
            assert server.ask(COMP, ENDLESS | {"max_tokens": 200})["usage"]["completion_tokens"] == 200
        deaf.settimeout(30)
        assert b"[DONE]" not in b"".join(iter(lambda: deaf.recv(1 << 16), b""))


def test_a_client_that_reads_slowly_gets_all_of_its_answer(server):
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "max_tokens": 300}).encode()
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.settimeout(30)
        slow.connect(("127.0.0.1", server.port))
        slow.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        for _ in range(25):  # far less than the buffers hold, in more than twice the time for a stall
            slow.recv(2048)
            time.sleep(STALL_SECONDS / 10)
        rest = b"".join(iter(lambda: slow.recv(1 << 16), b""))
    assert len(rest) > 400_000
    assert rest.endswith(b"data: [DONE]\n\n")
