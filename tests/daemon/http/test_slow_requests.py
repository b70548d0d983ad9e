"""Why a request was slow, from its line in the log and from its trace."""

import json
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import eventually, serving

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}
SHORT = {"prompt": "Once", "ignore_eos": True, "max_tokens": 8}
ENDLESS = SHORT | {"max_tokens": 30_000}
FLAGS = "--log-format", "json", "-t", 1, "-np", 1


def line_of(server, request_id):
    def found():
        lines = (json.loads(line) for line in server.log.splitlines() if line.endswith("}"))
        return next((line for line in lines if line.get("request_id") == request_id), None)

    return eventually(found)


def cause_in(line):
    """The manual's table, in its order."""
    if line["moves"]:
        return "lost worker"
    if line["preemptions"]:
        return "preemption"
    if line["queue_seconds"] > line["first_token_seconds"] / 2:
        return "queue"
    is_cold = line["cached_tokens"] < line["prompt_tokens"] / 2 and line["first_token_seconds"] > line["seconds"] / 2
    return "cold prompt" if is_cold else None


@contextmanager
def streaming(server, request_id, body=ENDLESS, **headers):
    with (
        server.sending("POST", "/v1/completions", body | {"stream": True}, {"X-Request-Id": request_id} | headers) as c,
        c.getresponse() as response,
    ):
        yield response


@pytest.fixture(scope="module")
def collector():
    """A receiver of OTLP over HTTP, which reads it with OpenTelemetry's own protobuf classes."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/v1/traces":
                spans.extend(
                    span for part in batch.resource_spans for scope in part.scope_spans for span in scope.spans
                )
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}", spans
        receiver.shutdown()


@pytest.fixture(scope="module")
def server(tiny_file, collector):
    with serving(
        "-m", tiny_file, "-a", "tiny", "--in-process", *FLAGS, "--otlp-traces-endpoint", collector[0]
    ) as server:
        yield server


def test_a_full_queue(server):
    with ExitStack() as waiting:
        with streaming(server, "holder") as holder:
            holder.readline()
            (slot,) = server.get("/slots").json
            assert slot["request_id"] == "holder"
            queued = waiting.enter_context(server.sending("POST", "/v1/completions", SHORT, {"X-Request-Id": "queued"}))
            time.sleep(0.5)
        assert queued.getresponse().status == 200
    line = line_of(server, "queued")
    assert (cause_in(line), line["tenant"]) == ("queue", slot["tenant"])


def test_a_cold_prompt(server):
    body = {"prompt": [5 + index % 50 for index in range(6000)], "max_tokens": 2, "ignore_eos": True}
    for request_id in ("cold", "warm"):
        assert server.post("/v1/completions", body, {"X-Request-Id": request_id}).status == 200
    assert (cause_in(line_of(server, "cold")), cause_in(line_of(server, "warm"))) == ("cold prompt", None)
    assert line_of(server, "cold")["finish_reason"] == "length"


def test_preemption(tiny_file):
    with serving("-m", tiny_file, "--in-process", *FLAGS, "-np", 2) as server:
        with streaming(server, "greedy", ENDLESS | {"n": 2}) as greedy:
            greedy.readline()
            server.from_address("127.0.0.2").ask("/v1/completions", SHORT)
        line = line_of(server, "greedy")
    assert (cause_in(line), line["finish_reason"]) == ("preemption", "cancelled")


@pytest.mark.tier2
def test_a_lost_worker(tiny_file, collector):
    url, spans = collector
    with serving("-m", tiny_file, *FLAGS, "--otlp-traces-endpoint", url) as server:
        with streaming(server, "moved", SHORT | {"max_tokens": 3000}) as stream:
            stream.readline()
            os.kill(server.workers()[0]["pid"], signal.SIGKILL)
            stream.read()
        line = line_of(server, "moved")
    assert (cause_in(line), line["generated_tokens"], line["worker"]) == ("lost worker", 3000, "0")
    (move,) = (span for span in spans if span.trace_id.hex() == line["trace_id"] and span.name == "move")
    assert line["longest_pause_seconds"] >= (move.end_time_unix_nano - move.start_time_unix_nano) / 1e9 - 0.01 > 0


def test_a_call_is_one_trace_below_its_callers_span_and_holds_no_prompt(server, collector):
    body = {"messages": [{"role": "user", "content": "secret"}], "max_tokens": 5, "ignore_eos": True, "user": "ann"}
    usage = server.post("/v1/chat/completions", body, TRACED | {"X-Request-Id": "traced"}).json["usage"]

    def spans_by_name():
        return {span.name: span for span in collector[1] if span.trace_id.hex() == TRACE_ID}

    eventually(lambda: "chat tiny" in spans_by_name())
    spans = spans_by_name()
    root = spans.pop("chat tiny")
    attributes = {item.key: item.value for item in root.attributes}
    assert (root.parent_span_id.hex(), line_of(server, "traced")["trace_id"]) == (PARENT_ID, TRACE_ID)
    assert attributes["gen_ai.usage.input_tokens"].int_value == usage["prompt_tokens"]
    assert (attributes["gen_ai.usage.output_tokens"].int_value, attributes["user.id"].string_value) == (5, "ann")
    assert {name: span.parent_span_id for name, span in spans.items()} == dict.fromkeys(
        ("queue", "prompt", "generation"), root.span_id
    )
    times = [moment for span in spans.values() for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert [root.start_time_unix_nano, *times, root.end_time_unix_nano] == sorted(
        [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    )
    assert b"secret" not in root.SerializeToString()


@pytest.mark.parametrize(
    ("path", "fields", "headers", "user"),
    [
        ("/v1/completions", {"user": 'a\n{"b'}, {}, 'a\n{"b'),
        ("/v1/completions", {"user": "body"}, {"X-Forwarded-User": "gateway"}, "gateway"),
        ("/v1/completions", {"user": "x" * 5000}, {}, "x" * 128),
        ("/v1/completions", {"user": "\ud800"}, {}, "?"),
        ("/v1/completions", {"user": {"name": 1}}, {}, None),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "metadata": {"user_id": "bo"}}, {}, "bo"),
    ],
)
def test_the_user_is_the_gateways_or_the_bodys_and_stays_text(server, path, fields, headers, user):
    answer = server.post(path, SHORT | fields, headers)
    assert answer.status == 200
    assert line_of(server, answer.headers["X-Request-Id"]).get("user") in (user, user and user.replace("?", "\ufffd"))


@pytest.mark.parametrize(("header", "trace_id"), [(TRACED["traceparent"], TRACE_ID), (f"00-{'0' * 32}-1-01", None)])
def test_a_call_that_is_not_traced_still_logs_its_callers_trace(server, header, trace_id):
    answer = server.post("/tokenize", {"content": "a"}, {"traceparent": header})
    assert line_of(server, answer.headers["X-Request-Id"]).get("trace_id") == trace_id
