"""Streams that have nothing to say yet, directly and through a proxy."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import openai
import pytest

from tests.daemon.calls import CHAT, COMP, FRUIT, KOBOLD_STREAM, NATIVE, STORY, streamed_text, text_of, whole_text
from tests.support.server import TIMEOUT_SECONDS, Stream, eventually, free_port, serving

ENDLESS = STORY | {"max_tokens": -1, "ignore_eos": True}
EAGER = """
import runpy
from treadle.daemon.dialects import reply_stream
reply_stream.KEEP_ALIVE_SECONDS = 0.01
runpy.run_module("treadle.daemon.cli", run_name="__main__")
"""
# Only where it listens and what it writes: every setting of the proxy is nginx's default.
NGINX = """
daemon off; master_process off; pid pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server { listen 127.0.0.1:%d; location / { proxy_pass %s; } }
}
"""


@pytest.fixture(scope="module")
def server(tiny_file):
    with serving("-m", tiny_file, "--in-process", "-np", 1, "-t", 1, command=(sys.executable, "-c", EAGER)) as server:
        yield server


@contextmanager
def crowded(server):
    """Holds the only slot, until the function that it gives is called."""
    with ExitStack() as held:
        held.enter_context(server.stream(COMP, ENDLESS))
        yield held.close


@pytest.mark.parametrize(("path", "body"), [(COMP, STORY), (CHAT, FRUIT), (NATIVE, STORY), (KOBOLD_STREAM, STORY)])
def test_a_queued_stream_sends_comments_and_then_its_whole_answer(server, path, body):
    with crowded(server) as release, server.stream(path, body) as stream:
        lines = iter(stream.response.readline, b"")
        for _ in range(2):
            assert b": keep-alive\n" in lines
            assert next(lines) == b"\n"
        release()
        text = "".join(map(text_of, stream))
    assert text == streamed_text(server, path, body) != ""


def test_the_openai_sdk_passes_over_the_comments(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none") as client, crowded(server) as release:
        chunks = client.chat.completions.create(model="any", stream=True, **FRUIT)
        with server.stream(COMP, STORY) as later:  # by its first comment, the earlier stream has had one
            assert later.response.readline().startswith(b":")
        release()
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == streamed_text(server, CHAT, FRUIT)


@contextmanager
def nginx(folder, url):
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
    if not program:
        pytest.skip("nginx is not installed")
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX % (port, url))

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            eventually(is_listening)
            yield port
        finally:
            process.terminate()


@pytest.mark.tier2
def test_nginx_passes_a_stream_on_unbuffered_and_a_disconnect_back(tiny_file, tmp_path):
    with serving("-m", tiny_file, "--in-process", "-np", 1, "-t", 1) as server, nginx(tmp_path, server.url) as port:
        proxied = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
        with crowded(server) as release, closing(proxied):
            proxied.request("POST", CHAT, json.dumps(FRUIT | {"stream": True, "max_tokens": -1, "ignore_eos": True}))
            with proxied.getresponse() as response:
                # One small event is all that a queued chat has sent, and a buffer would still be holding it.
                assert next(Stream(response))["choices"][0]["delta"]["role"] == "assistant"
                assert server.get("/api/extra/perf").json["queue"] == 1
                release()
                assert any(map(text_of, Stream(response)))
        eventually(lambda: not server.busy_slots())
        assert server.workers()[0]["generated_tokens"] < 30000


@pytest.mark.parametrize(("path", "body"), [(COMP, STORY), (CHAT, FRUIT)])
def test_an_http_1_0_client_gets_its_stream_without_chunks(server, path, body):
    body = body | {"max_tokens": 300, "ignore_eos": True, "seed": 1}
    data = json.dumps(body | {"stream": True}).encode()
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT_SECONDS) as client:
        client.sendall(b"POST %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(data), data))
        reply = client.makefile("rb").read().decode()
    *events, done = [part for part in reply.partition("\r\n\r\n")[2].split("\n\n") if part not in ("", ": keep-alive")]
    assert done == "data: [DONE]"
    text = "".join(text_of(json.loads(event.removeprefix("data: "))) for event in events)
    assert text == whole_text(server, path, body)
