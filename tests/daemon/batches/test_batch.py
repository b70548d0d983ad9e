"""`treadle batch`, on its own workers and against a server."""

import asyncio
import json
import signal
import subprocess
from contextlib import asynccontextmanager
from itertools import groupby
from types import SimpleNamespace

import psutil
import pytest

from tests.support.server import TREADLE, eventually, free_port, serving
from treadle.daemon.batches import input_file, targets
from treadle.daemon.batches.output_file import LineReply, opening_output
from treadle.daemon.batches.run import run_batch
from treadle.daemon.http.error_shapes import ErrorReport
from treadle.workers.protocol.errors import TreadleError

SAMPLED = {"max_tokens": 4, "seed": 3, "ignore_eos": True}


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body or SAMPLED | {"prompt": f"{custom_id}"}}


def write_lines(path, lines, encoding="utf-8", ending="\n"):
    texts = [line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines]
    path.write_bytes(ending.join(texts).encode(encoding, "surrogateescape"))


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Files:
    def __init__(self, folder):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"

    def command(self, *flags):
        return [*TREADLE, "batch", "-i", str(self.input), "-o", str(self.output), *map(str, flags)]

    def run_command(self, *flags):
        return subprocess.run(self.command(*flags), capture_output=True, text=True, timeout=120)

    async def send_to(self, server, concurrency=None):
        return await run_batch(
            self.input, self.output, lambda: targets.remote_daemon(server.url, server.key), concurrency
        )


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def content_of(body):
    """A reply without its ids and times."""
    if "output" in body:
        return [item["content"] for item in body["output"]]
    return body.get("choices") or body.get("data") or body["error"]


def test_each_route_and_refusal_gets_what_http_gives(files, tiny_file, tiny_server):
    lines = [
        request("text", prompt="one", logprobs=2, **SAMPLED),
        request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "hé"}], **SAMPLED),
        request("response", "/v1/responses", input="one", **SAMPLED),
        request("vector", "/v1/embeddings", input=["one", "two"]),
        request("bad field", prompt="one", top_p="high"),
        request("too long", prompt=[5] * 600),
        request("no reranker", "/v1/rerank", query="one", documents=["two"]),
    ]
    write_lines(files.input, lines)
    result = files.run_command("-m", tiny_file, "--in-process", "--embeddings", "-t", 1, "--request-ctx", 512)
    assert result.returncode == 0, result.stderr
    assert "7. Errors among them: 3." in result.stderr
    results = {result["custom_id"]: result for result in results_in(files.output)}
    for line in lines:
        expected = tiny_server.post(line["url"], line["body"])
        result = results[line["custom_id"]]
        assert result["response"]["status_code"] == expected.status
        assert content_of(result["response"]["body"]) == content_of(expected.json)
        assert (result["error"] is None) == (expected.status == 200)


async def test_a_bad_line_gets_an_error_line_that_names_it_and_stops_nothing(files, tiny_server, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARACTERS", 20_000)
    complaints = {
        '{"custom_id": "cut': "not a JSON object",
        "[1]": "not a JSON object",
        '{"body": ' + "[" * 15_000: "nested too deeply",
        '{"custom_id": "caf\udce9"}': "not UTF-8",
        "x" * 50_000: "longer than 20,000",
        json.dumps(request("nan", prompt=float("nan"))): "not finite",
        json.dumps(request(None)): "custom_id must be",
        json.dumps(request("good")): "that of line 1 too",
        json.dumps(request("get") | {"method": "GET"}): "method must be POST",
        json.dumps(request("admin", "/workers/replace")): "url must be one of",
        json.dumps(request("no body") | {"body": None}): "body must be an object",
        json.dumps(request("stream", prompt="one", stream=True)): "stream must be false",
    }
    write_lines(
        files.input, [request("good"), *complaints, "", json.dumps(request(7, prompt="cut \ud83d", max_tokens=1))]
    )
    assert (await files.send_to(tiny_server))[:3] == (14, 12, 0)
    results = results_in(files.output)
    assert {result["custom_id"] for result in results if not result["error"]} == {"good", 7}
    messages = {result["error"]["message"].split(":")[0]: result["error"]["message"] for result in results[:12]}
    for number, complaint in enumerate(complaints.values(), 2):
        assert complaint in messages[f"line {number}"]
    assert (await files.send_to(tiny_server))[:3] == (14, 12, 14)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_files_from_other_systems_read_alike(files, encoding, ending):
    lines = [request("naïve\u2028"), request("猫")]
    write_lines(files.input, lines)
    expected = list(input_file.read_lines(files.input))
    assert [line.custom_id for line in expected] == ["naïve\u2028", "猫"]
    write_lines(files.input, lines, encoding, ending)
    assert list(input_file.read_lines(files.input)) == expected


@pytest.mark.parametrize("kept_bytes", [3, 100, -1])
async def test_a_result_that_was_cut_short_is_there_once_after_the_next_run(files, tiny_server, kept_bytes):
    write_lines(files.input, map(request, "abc"))
    await files.send_to(tiny_server)
    first, second, _ = files.output.read_bytes().splitlines(keepends=True)
    files.output.write_bytes(first + second[:kept_bytes])
    write_lines(files.input, map(request, "dcba"))
    await files.send_to(tiny_server)
    assert files.output.read_bytes().startswith(first)
    assert sorted(result["custom_id"] for result in results_in(files.output)) == list("abcd")


async def test_an_output_that_is_not_this_batchs_is_refused_and_kept(files, tiny_server):
    write_lines(files.input, [request("a")])
    await files.send_to(tiny_server)
    with opening_output(files.output), pytest.raises(TreadleError, match="another treadle batch"):
        await files.send_to(tiny_server)
    write_lines(files.input, [request("a", prompt="another")])
    for content, complaint in [(files.output.read_text(), "now another request"), ("my notes", "is not a result")]:
        files.output.write_text(content)
        with pytest.raises(TreadleError, match=complaint):
            await files.send_to(tiny_server)
        assert files.output.read_text() == content
    files.output = files.input
    with pytest.raises(TreadleError, match="another file than the input"):
        await files.send_to(tiny_server)


async def test_lines_with_a_common_prefix_are_sent_together(files, tiny_server):
    prompts = [f"{'xyz'[number % 3] * 40} {number}" for number in range(12)]
    write_lines(files.input, [request(prompt) for prompt in prompts])
    await files.send_to(tiny_server, concurrency=1)
    assert len(list(groupby(result["custom_id"][0] for result in results_in(files.output)))) == 3


async def test_a_busy_target_is_waited_for_and_never_becomes_an_error_line(files, monkeypatch):
    statuses = [429, 503, 200]

    class Target:
        useful_calls = 1

        async def send(self, line):
            status = statuses.pop(0) if statuses else 503
            return LineReply(200, "{}") if status == 200 else LineReply.of_error(ErrorReport(status, "it is away"))

    @asynccontextmanager
    async def open_target():
        yield Target()

    monkeypatch.setattr(targets, "RETRY_SECONDS", 0)
    monkeypatch.setattr(targets, "PATIENCE_SECONDS", 0.3)
    write_lines(files.input, map(request, "ab"))
    with pytest.raises(TreadleError, match=r"no line has been answered.*it is away"):
        await run_batch(files.input, files.output, open_target, None)
    assert [(result["custom_id"], result["error"]) for result in results_in(files.output)] == [("a", None)]


@pytest.mark.tier2
def test_a_wrong_key_address_or_flag_stops_it_with_nothing_written(files, tiny_file):
    write_lines(files.input, [request("a")])
    with serving("-m", tiny_file, "--in-process", "--api-key", "right") as server:
        for flags, status, complaint in [
            (["--url", server.url, "--api-key", "wrong"], 1, "status 401"),
            (["--url", f"127.0.0.1:{free_port()}"], 1, "cannot talk to a daemon"),
            (["--url", server.url, "-m", tiny_file], 2, "--model has no use with --url"),
            (["-m", tiny_file, "--port", 1], 2, "--port has no use"),
            (["-m", "missing.gguf"], 1, "does not exist"),
        ]:
            result = files.run_command(*flags)
            assert (result.returncode, result.stderr.count("\n")) == (status, 1), result.stderr
            assert complaint in result.stderr
        assert files.output.read_bytes() == b""
        assert files.run_command("--url", server.url, "--api-key", "right").returncode == 0
    assert results_in(files.output)[0]["response"]["status_code"] == 200


@pytest.mark.tier2
def test_after_three_kills_and_an_interruption_on_ray_each_line_is_answered_once(files, tiny_file, tiny_server):
    lines = [request(f"line {number}") for number in range(2500)]
    write_lines(files.input, lines)
    files.output.touch()
    flags = "-m", tiny_file, "-t", 1
    for own_flags, ending in [*[(["--in-process"], signal.SIGKILL)] * 3, ([], signal.SIGINT)]:
        goal_bytes = files.output.stat().st_size + 100_000
        with subprocess.Popen(files.command(*flags, *own_flags), stderr=subprocess.DEVNULL) as process:
            eventually(lambda goal=goal_bytes: files.output.stat().st_size > goal or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(ending)
        assert process.returncode == (130 if ending == signal.SIGINT else -ending)
    eventually(lambda: not [child for child in children if child.is_running() and child.status() != "zombie"], 20)
    assert files.run_command(*flags, "--in-process").returncode == 0
    results = results_in(files.output)
    assert sorted(result["custom_id"] for result in results) == sorted(line["custom_id"] for line in lines)
    assert not any(result["error"] for result in results)
    for result in results[::400]:
        expected = tiny_server.ask("/v1/completions", request(result["custom_id"])["body"])
        assert result["response"]["body"]["choices"] == expected["choices"]


async def test_a_slow_answer_is_progress_and_a_model_that_cannot_load_is_an_error_line(monkeypatch):
    monkeypatch.setattr(targets, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(targets, "PATIENCE_SECONDS", 0.1)
    is_answered = asyncio.Event()

    class OneAtATime:
        async def send(self, line):
            if line.number == 1:
                await asyncio.sleep(0.3)
                is_answered.set()
            elif not is_answered.is_set():
                return LineReply.of_error(ErrorReport(429, "this key may have 1 requests at once"))
            return LineReply.of_error(ErrorReport(503, "the model b cannot be loaded: it is damaged"))

    sender = targets.PatientSender(OneAtATime())
    replies = await asyncio.gather(*(sender.send(SimpleNamespace(number=number)) for number in (1, 2)))
    assert [reply.status for reply in replies] == [503, 503]
