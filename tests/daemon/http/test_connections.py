"""Connections that are silent, half-sent or too many, and requests that are refused before any route sees them."""

import gzip
import json
import select
import socket
import sys
import zlib
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.daemon.calls import COMP, NATIVE, STORY
from tests.support.server import eventually, serving
from treadle.daemon.http.body import MAX_BODY_BYTES
from treadle.daemon.http.connections import connection_cap
from treadle.daemon.http.content_encoding import inflate

FILE_LIMIT = 128
CAP = connection_cap(FILE_LIMIT)
HALF_SENT = (
    b"",
    b"POST /completion HTTP/1.1\r\nHo",
    b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
)
LIVEZ = b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n"
ENDLESS = STORY | {"max_tokens": -1, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_file):
    """A daemon with few files, and short deadlines."""
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({FILE_LIMIT}, {FILE_LIMIT})); "
        "from treadle.daemon import cli; from treadle.daemon.http import connections; "
        "connections.HEADER_SECONDS = 1.5; connections.IDLE_SECONDS = 2; connections.SWEEP_SECONDS = 0.1; cli.main()"
    )
    with serving("-m", tiny_file, "--in-process", "-np", 1, "-t", 1, command=(sys.executable, "-c", script)) as server:
        yield server


def connect(server, sent=b"", source="127.0.0.1"):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=30, source_address=(source, 0))
    client.sendall(sent)
    return client


def is_closed(client):
    try:
        return bool(select.select([client], [], [], 0)[0]) and client.recv(1 << 16) == b""
    except ConnectionError:
        return True


def raw_refusal(server, sent):
    with closing(connect(server, sent)) as client:
        head, _, body = client.recv(1 << 16).partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(body or client.recv(1 << 16))["error"]["message"]


def test_more_silent_connections_than_there_are_files_keep_nobody_out_and_make_one_line(server):
    with ExitStack() as stack:
        neighbour = stack.enter_context(connect(server, source="127.0.0.2"))
        for number in range(3 * FILE_LIMIT):
            stack.enter_context(connect(server, HALF_SENT[number % 3]))
        neighbour.sendall(LIVEZ)
        assert neighbour.recv(12) == b"HTTP/1.1 200"  # the oldest of all, but not of the address that holds the most
        assert server.get("/livez").status == 200
        assert server.ask(COMP, STORY)["choices"]
        assert psutil.Process(server.process.pid).num_fds() < FILE_LIMIT
    assert server.log.count("which is the most") == 1
    assert "Traceback" not in server.log


def test_an_address_whose_requests_hold_every_connection_yields_one_to_another_address(server):
    body = json.dumps(ENDLESS | {"stream": True}).encode()
    request = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    with ExitStack() as stack:
        for _ in range(CAP):
            assert stack.enter_context(connect(server, request, "127.0.0.3")).recv(12) == b"HTTP/1.1 200"
        assert server.get("/livez").status == 200
    eventually(lambda: not server.busy_slots())


def test_silent_half_sent_and_idle_connections_are_closed_though_bytes_trickle_in(server):
    with ExitStack() as stack:
        silent, idle = stack.enter_context(connect(server)), stack.enter_context(connect(server, LIVEZ))
        trickling = stack.enter_context(connect(server, b"GET /livez HTTP/1.1\r\nX: "))

        def is_trickle_closed():
            if is_closed(trickling):
                return True
            trickling.send(b"a")
            return False

        eventually(is_trickle_closed, 30)
        eventually(lambda: is_closed(silent) and is_closed(idle), 30)


def test_a_large_cookie_is_served(tiny_server):
    assert tiny_server.post(NATIVE, STORY, {"Cookie": "session=" + "a" * 8200}).status == 200


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (b"GET / HTTP/1.1\r\nCookie: " + b"secret" * 6000 + b"\r\n\r\n", 431, "longer than 32768 bytes"),
        (b"GET / HTTP/1.1\r\nsecret header\r\n\r\n", 400, "not valid HTTP"),
        (b"\x16\x03\x01\x02\x00\x01secret\r\n\r\n", 400, "not HTTP"),
    ],
    ids=["long header", "broken header", "TLS"],
)
def test_what_is_not_a_request_gets_json_and_is_logged_and_counted(server, sent, status, cause):
    found_status, message = raw_refusal(server, sent)
    assert (found_status, cause in message) == (status, True)
    eventually(lambda: cause in server.log)
    assert f'route="other",status="{status}"' in server.get("/metrics").raw.decode()
    assert "secret" not in server.log


def test_an_encoding_that_we_lack_is_refused_by_name(server):
    answer = server.post(NATIVE, STORY, {"Content-Encoding": "zstd"})
    assert (answer.status, "gzip or deflate" in answer.json["error"]["message"]) == (415, True)
    eventually(lambda: "gzip or deflate" in server.log)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"top_p": 7}, "top_p must be a number from 0 to 1"),
        ({"samplers": ["hunter2"]}, "samplers names"),
        ({"grammar": "root ::= hunter2"}, "grammar "),
        ({"regex": "(hunter2"}, "regex "),
        ({"json_schema": {"type": "hunter2"}}, "json_schema "),
        ({"json_schema": {"$ref": "#/hunter2"}}, "json_schema "),
    ],
)
def test_a_400_is_logged_with_its_cause_and_without_the_users_text(server, body, cause):
    before = len(server.log)
    assert server.post(NATIVE, STORY | body).status == 400
    eventually(lambda: cause in server.log[before:])
    assert "hunter2" not in server.log


@pytest.mark.parametrize(("encoding", "wbits"), [("gzip", 31), ("deflate", 15), ("deflate", -15)])
def test_a_compressed_body_is_inflated_only_to_the_limit(encoding, wbits):
    assert inflate(zlib.compress(b"a" * 100, wbits=wbits), encoding, 100) == b"a" * 100
    assert len(inflate(zlib.compress(bytes(1 << 24), 1, wbits=wbits), encoding, 100)) == 101


def test_a_body_that_inflates_past_the_limit_is_too_large(tiny_server):
    bomb = gzip.compress(bytes(4 * MAX_BODY_BYTES), 1)
    assert tiny_server.post(NATIVE, bomb, {"Content-Encoding": "gzip"}).status == 413
