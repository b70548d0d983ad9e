"""Check `treadle bench`'s figures: python -m benchmarks.harness_check [--guidellm PATH -m GGUF --tokenizer FOLDER]

It measures a server in another process whose delays are known, up to 2,000 streams and 20,000 tokens/s. Given guidellm
0.8, both tools then load one Treadle daemon side by side. Run it from the repository's root, on a quiet machine with
two cores or more. It exits with 1 if a figure is out of tolerance.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.daemon.loadtest.mock import Mock
from tests.support.server import serving
from treadle.daemon.loadtest.experiments import measure
from treadle.daemon.loadtest.run import max_connections
from treadle.daemon.loadtest.settings import Json, Load, Workload
from treadle.daemon.terminal.client import DaemonClient

Row = tuple[str, float, float, float]  # a figure's name, the expected value, ours, and the tolerance as a share

USERS, REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 2, 16, 64, 48  # for each tool


@contextmanager
def mock_server(mock: Mock) -> Iterator[str]:
    async def serve() -> None:
        await (await asyncio.get_running_loop().create_server(mock, sock=listener, backlog=4096)).serve_forever()

    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def measured(title: str, url: str, load: Load, prompt_tokens: int, output_tokens: int) -> Json:
    workload = Workload("chat", (prompt_tokens, prompt_tokens), (output_tokens, output_tokens))
    run = asyncio.run(measure(url, load, workload))
    harness = run["harness"]
    print(
        f"\n{title}: the harness used {harness['cpu_share']:.0%} of a core, p99 lag {harness['lag_ms']['p99']:.1f} ms"
    )
    for warning in run["warnings"]:
        print("  warning:", warning)
    return run


def known_delays() -> Iterator[Row]:
    with mock_server(Mock(0.2, 0.01, tokens_an_event=4)) as url:
        run = measured("16 users, 4 tokens an event", url, Load(users=16, requests=48), 100, 81)
    for name, expected in (("first_token_ms", 200), ("per_token_ms", 10), ("gap_ms", 40), ("total_ms", 1000)):
        yield f"{name} p50", expected, run[name]["p50"], 0.05
        yield f"{name} p99", expected, run[name]["p99"], 0.1
    yield "output tokens/s", 16 * 81, run["output_tokens_per_second"], 0.03
    yield "prompt tokens", 48 * 100, run["prompt_tokens"], 0
    yield "output tokens", 48 * 81, run["output_tokens"], 0

    # Request k is due at 50 k ms and gets the slot at 100 k, so its first token takes 50 + 50 k, for k up to 20.
    with mock_server(Mock(0.05, 0.01, slots=1)) as url:
        run = measured("An open loop at twice the capacity", url, Load(rate=20, burst=1, requests=21), 100, 6)
    for at, expected in (("p50", 550), ("p95", 1000), ("p99", 1040)):
        yield f"first_token_ms {at}", expected, run["first_token_ms"][at], 0.05

    # Answers of 8 s begin evenly over 4 s, so for the 4 s after that all 2,000 are open.
    with mock_server(Mock(0.1, 0.1)) as url:
        run = measured("2,000 streams at 10 events/s each", url, Load(rate=500, burst=1, requests=2000), 100, 80)
    yield "streams at once", 2000, run["most_in_flight"], 0
    yield "output tokens", 2000 * 80, run["output_tokens"], 0
    yield "first_token_ms p50", 100, run["first_token_ms"]["p50"], 0.05  # includes a connection between two busy loops
    for name, expected in (("per_token_ms", 100), ("gap_ms", 100), ("total_ms", 8000)):
        yield f"{name} p50", expected, run[name]["p50"], 0.05


@contextmanager
def guidellm(executable: str, url: str, tokenizer: str, output: Path) -> Iterator[subprocess.Popen[bytes]]:
    options = {
        "backend": f"kind=openai_http,target={url}",
        "profile": json.dumps({"kind": "concurrent", "streams": [USERS]}),
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "tokenizer": f"kind=hf_auto,model={tokenizer}",
        "data": f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "output": f"kind=json,path={output}",
    }
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL": "WARNING"}
    line = [executable, "run", "--disable-console", *(f"--{name}={value}" for name, value in options.items())]
    with subprocess.Popen(line, env=os.environ | quiet | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}) as process:
        try:
            yield process
        finally:
            process.terminate()


def slots(url: str) -> list[Json]:
    with urllib.request.urlopen(f"{url}/slots") as response:
        return list(json.load(response))


def against_guidellm(executable: str, model: str, tokenizer: str) -> Iterator[Row]:
    """Both tools run at once, so that whatever slows the server slows it for both."""
    flags = ["-m", model, "-np", str(2 * USERS), "-t", "1"]  # one thread leaves a core for the tools
    with serving(*flags) as server, tempfile.TemporaryDirectory() as folder:
        url = server.url
        client, output = DaemonClient(url), Path(folder, "report.json")
        empty = client.request_json(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": ""}], "max_tokens": 1}
        )
        prompt_tokens = PROMPT_TOKENS + empty["usage"]["prompt_tokens"]  # guidellm's lengths leave out the template
        with guidellm(executable, url, tokenizer, output) as process:
            while process.poll() is None and not any(slot["is_processing"] for slot in slots(url)):
                time.sleep(0.1)
            run = measured("Beside guidellm", url, Load(users=USERS, requests=REQUESTS), prompt_tokens, OUTPUT_TOKENS)
            if process.wait():
                sys.exit("guidellm failed")
        theirs = json.loads(output.read_text())["benchmarks"][0]["requests"]["successful"]
    output_tokens = sum(request["output_tokens"] for request in theirs)
    seconds = max(request["request_end_time"] for request in theirs) - min(
        request["request_start_time"] for request in theirs
    )
    yield "output tokens", output_tokens, run["output_tokens"], 0
    yield "prompt tokens", sum(request["prompt_tokens"] for request in theirs), run["prompt_tokens"], 0.01
    yield "output tokens/s", output_tokens / seconds, run["output_tokens_per_second"], 0.1
    # How a wait splits between the first token and the rest depends on which prompts happen to arrive together.
    for name, their_name, scale, tolerance in (
        ("first_token_ms", "time_to_first_token_ms", 1, 0.25),
        ("per_token_ms", "inter_token_latency_ms", 1, 0.15),
        ("total_ms", "request_latency", 1000, 0.1),
    ):
        mean = scale * sum(request[their_name] for request in theirs) / len(theirs)
        yield f"{name} mean", mean, run[name]["mean"], tolerance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guidellm", help="its executable")
    parser.add_argument("-m", "--model", help="a GGUF file")
    parser.add_argument("--tokenizer", help="that model's folder, or its name in the Hugging Face cache")
    options = parser.parse_args()
    if options.guidellm and not (options.model and options.tokenizer):
        parser.error("--guidellm needs --model and --tokenizer")
    max_connections()  # for the mock too
    checks = [known_delays()]
    if options.guidellm:
        checks.append(against_guidellm(options.guidellm, options.model, options.tokenizer))
    failures = 0
    for check in checks:
        for name, expected, ours, tolerance in check:
            is_close = abs(ours - expected) <= tolerance * expected
            failures += not is_close
            verdict = "ok" if is_close else f"OUTSIDE {tolerance:.0%}"
            print(f"  {name:22}{expected:12,.1f} expected{ours:12,.1f} ours{ours / expected - 1:+8.1%}  {verdict}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
