"""What a demanding neighbour costs another tenant's stream: python -m benchmarks.bystander MODEL.gguf [ROW ...]

A bystander with its own key streams one short answer after another, each on a new connection, so a wait for a socket,
a slot or pages counts against it. The neighbours of benchmarks/neighbours.py join it in turn. The daemon computes on
all cores but one, and the model needs a context of 8,192 tokens.

A row marked * asks for no forward pass of its own, or with its slow grammar for few. There the bystander should keep
80% of its undisturbed rate, and the exit status is 1 if it does not. A machine's speed drifts, so that rate is the
mean of those just before and just after the neighbour's turn. Each neighbour has several turns, and the median counts.
"""

import argparse
import http.client
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from threading import Event, Thread
from typing import NamedTuple

import psutil

from benchmarks.neighbours import (
    CONTEXT_TOKENS,
    FILE_LIMIT,
    KEY_LIMITS,
    NEIGHBOURS,
    SLOTS,
    Client,
    key_of,
    run_neighbour,
)
from tests.support.server import TREADLE, Server, eventually, starting

TARGET_SHARE = 0.8
ANSWER = {"prompt": "Once upon a time", "n_predict": 64, "ignore_eos": True, "seed": 1, "stream": True}
RECOVERED_SHARE = 0.9  # The next row starts once the bystander has had this much of its rate for a second,
MAX_RECOVERY_SECONDS = 3  # or after this long.


class Window(NamedTuple):
    """What the bystander got in a stretch of time."""

    tokens_per_second: float
    longest_pause_seconds: float
    failed_calls: int


class Bystander:
    """Streams on a thread of its own, and notes when its tokens arrive."""

    def __init__(self, port: int) -> None:
        self.arrivals: list[tuple[float, int]] = []  # when, and how many tokens
        self.stopped = Event()
        self._client = Client(port, "bystander")
        self._failed_calls = 0
        Thread(target=self._run, daemon=True).start()

    def watch(self, seconds: float) -> Window:
        """Wait for this long, and say how the stream fared."""
        failed_before = self._failed_calls
        start = time.perf_counter()
        time.sleep(seconds)
        end = time.perf_counter()
        arrivals = [(moment, tokens) for moment, tokens in self.arrivals if start < moment <= end]
        moments = [start, *(moment for moment, _ in arrivals), end]
        return Window(
            tokens_per_second=sum(tokens for _, tokens in arrivals) / (end - start),
            longest_pause_seconds=max(later - earlier for earlier, later in pairwise(moments)),
            failed_calls=self._failed_calls - failed_before,
        )

    def _run(self) -> None:
        while not self.stopped.is_set():
            try:
                is_whole = self._stream_answer() == ANSWER["n_predict"]
            except (OSError, http.client.HTTPException):
                is_whole = False
            if not is_whole:
                self._failed_calls += 1
                time.sleep(0.1)

    def _stream_answer(self) -> int:
        """Return how many tokens came."""
        seen_tokens = 0
        with self._client.sending("/completion", ANSWER) as connection, connection.getresponse() as response:
            for line in response:
                if line.startswith(b"data: {"):
                    tokens = json.loads(line[6:]).get("tokens_predicted", seen_tokens)
                    self.arrivals.append((time.perf_counter(), tokens - seen_tokens))
                    seen_tokens = tokens
        return seen_tokens


@contextmanager
def daemon(model: str, threads: int) -> Iterator[Server]:
    """A ready daemon with the neighbours' keys and a low limit on files. No draft makes the bystander's rate vary."""
    with tempfile.TemporaryDirectory() as folder:
        key_file = Path(folder, "keys.toml")
        tables = [f'[keys.{tenant}]\nkey = "{key_of(tenant)}"\n{limits}\n' for tenant, limits in KEY_LIMITS.items()]
        key_file.write_text("\n".join(["version = 1", *tables]))
        key_file.chmod(0o600)
        flags = "-m", model, "-t", threads, "-np", SLOTS, "-c", CONTEXT_TOKENS, "--embeddings", "--no-speculation"
        command = "sh", "-c", f'ulimit -n {FILE_LIMIT} && exec "$@"', "sh", *TREADLE
        with starting(*flags, "--api-key-file", key_file, command=command) as server:
            server.wait_until_ready()
            yield server


def watch_beside(name: str, port: int, bystander: Bystander, seconds: float) -> tuple[Window, Counter[str]]:
    """Return how the bystander fared beside a neighbour, and how the neighbour's own calls ended."""
    processes = multiprocessing.get_context("spawn")
    receiver, sender = processes.Pipe(duplex=False)
    process = processes.Process(target=run_neighbour, args=(name, port, sender))
    process.start()
    sender.close()  # so that a neighbour that fails raises EOFError here
    try:
        outcomes = Counter(receiver.recv())
        window = bystander.watch(seconds)
        while receiver.poll():
            outcomes.update(receiver.recv())
    finally:
        process.kill()
        process.join()
    return window, outcomes


def wait_for_recovery(bystander: Bystander, undisturbed: Window) -> None:
    for _ in range(MAX_RECOVERY_SECONDS):
        if bystander.watch(1).tokens_per_second >= RECOVERED_SHARE * undisturbed.tokens_per_second:
            return


def print_row(name: str, windows: list[Window], shares: list[float], remark: str) -> None:
    pause_ms = 1000 * max(window.longest_pause_seconds for window in windows)
    failed_calls = sum(window.failed_calls for window in windows)
    print(
        f"{name:22}{median(shares):6.0%}{min(shares):7.0%}{pause_ms:13,.0f} ms{failed_calls:14}  {remark}", flush=True
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"all by default: {', '.join(NEIGHBOURS)}")
    parser.add_argument("--seconds", type=float, default=6, help="of each turn beside a neighbour")
    parser.add_argument("--turns", type=int, default=3, help="for each neighbour")
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    parser.add_argument("--threads", type=int, default=max(1, cores - 1), help="the daemon's -t")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(NEIGHBOURS):
        parser.error(f"no row is called {', '.join(sorted(unknown))}")
    return args


def main() -> None:
    args = parse_arguments()
    missed = []
    with daemon(args.model, args.threads) as server:
        bystander = Bystander(server.port)
        eventually(lambda: bystander.arrivals)
        before = bystander.watch(args.seconds)
        print(
            f"{'Neighbour':22}{'Share':>6}{'Least':>7}{'Longest pause':>16}{'Failed calls':>14}  The neighbour's calls"
        )
        print_row("none", [before], [1.0], f"({before.tokens_per_second:.1f} tokens/s)")
        for name in args.rows or NEIGHBOURS:
            windows = []
            shares = []
            outcomes: Counter[str] = Counter()
            for _ in range(args.turns):
                window, turn_outcomes = watch_beside(name, server.port, bystander, args.seconds)
                wait_for_recovery(bystander, before)
                after = bystander.watch(args.seconds / 2)
                windows.append(window)
                shares.append(2 * window.tokens_per_second / (before.tokens_per_second + after.tokens_per_second))
                outcomes += turn_outcomes
                before = after
            has_target = NEIGHBOURS[name].has_target
            remark = ", ".join(f"{outcome} ({calls})" for outcome, calls in outcomes.items()) or "still running"
            print_row(f"{name} *" if has_target else name, windows, shares, remark)
            if has_target and median(shares) < TARGET_SHARE:
                missed.append(name)
        bystander.stopped.set()
    if missed:
        sys.exit(f"Below {TARGET_SHARE:.0%}: {', '.join(missed)}")
    print(f"The bystander kept {TARGET_SHARE:.0%} beside every row marked *.")


if __name__ == "__main__":
    main()
