"""Several models, beside llama-server's router: python -m benchmarks.several_models MODEL.gguf [--peer BIN]

It serves the file under two names. It times a first token from an unloaded model, and two models that are busy at
once, and reads the memory of all the server's processes before a load and after an unload.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from benchmarks.peer_server import llama_server, post
from tests.support.server import serving

ROUNDS = 5
ANSWER_TOKENS = 32
BUSY_SECONDS = 4.0
SETTLE_SECONDS = 3.0  # for processes to end, and for Treadle's spare one to start


def complete(url: str, name: str, tokens: int) -> float:
    """The seconds that one answer takes."""
    body = {"model": name, "prompt": "Once upon a time", "n_predict": tokens, "ignore_eos": True, "seed": 1}
    started_at = time.perf_counter()
    post(f"{url}/completion", body)
    return time.perf_counter() - started_at


def tokens_a_second(url: str, name: str) -> float:
    """The speed of one user who asks again and again."""
    seconds: list[float] = []
    while sum(seconds) < BUSY_SECONDS:
        seconds.append(complete(url, name, ANSWER_TOKENS))
    return len(seconds) * ANSWER_TOKENS / sum(seconds)


def memory_mb() -> float:
    """The proportional set size of the server, which is all of this process's descendants."""
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)) / 1e6


def measure(url: str) -> dict[str, float]:
    time.sleep(SETTLE_SECONDS)
    figures = {"Memory at the start (MB)": memory_mb()}
    cold_seconds = []
    for _ in range(ROUNDS):
        cold_seconds.append(complete(url, "a", 1))
        figures["Memory with one model loaded (MB)"] = memory_mb()
        post(f"{url}/models/unload", {"model": "a"})
        time.sleep(SETTLE_SECONDS)
    figures[f"Memory after {ROUNDS} loads and unloads (MB)"] = memory_mb()
    figures["First token from an unloaded model, median (s)"] = statistics.median(cold_seconds)
    figures["The same, slowest (s)"] = max(cold_seconds)

    for name in "ab":
        complete(url, name, 1)
    time.sleep(SETTLE_SECONDS)
    figures["One model busy (tokens/s)"] = tokens_a_second(url, "a")
    with ThreadPoolExecutor(2) as pool:
        figures["Two models busy, together (tokens/s)"] = sum(pool.map(partial(tokens_a_second, url), "ab"))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, help="The folder of llama.cpp's programs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in "ab":
            Path(folder, f"{name}.gguf").symlink_to(arguments.model.absolute())
        flags = "--models-dir", folder, "-c", 4096
        with serving(*flags, "--no-speculation") as server:
            columns = {"Treadle": measure(server.url)}
        if arguments.peer:
            with llama_server(arguments.peer, *flags) as url:
                columns["llama-server"] = measure(url)
                for name in "ab":  # Its router is about to be killed, and would leave these running.
                    post(f"{url}/models/unload", {"model": name})
    print("|", *(f"| {name} " for name in columns), "|")
    for row in columns["Treadle"]:
        print(f"| {row}", *(f"| {figures[row]:,.2f}" for figures in columns.values()), "|")


if __name__ == "__main__":
    main()
