"""A daemon's start, its idle cost, and its memory under a long mixed load: python -m benchmarks.soak [MODEL.gguf]

The model is a tiny random one by default, which lets far more requests through than a real one would.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from itertools import count, cycle
from pathlib import Path

from tests.support.chaos import is_leaking
from tests.support.models import write_tiny_model
from tests.support.server import Server, eventually, serving
from treadle.daemon.loadtest.experiments import measure
from treadle.daemon.loadtest.settings import Load, Workload
from treadle.daemon.loadtest.workloads import WORKLOAD_KINDS

IDLE_SECONDS, ROWS = 15, 10


def cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.processes())


def megabytes(server: Server) -> float:
    """Resident, less what files back, which comes and goes with the rest of the machine."""
    return sum(use.rss - use.shared for use in (process.memory_info() for process in server.processes())) / 1e6


def soak(server: Server, seconds: float) -> int:
    """Returns the number of errors."""
    print("\n| Minutes | Requests | Tokens | Errors | Pool in use or cached | Memory, MB |\n" + "|---" * 6 + "|")
    start, totals, turns = (
        time.monotonic(),
        dict.fromkeys(("requests", "output_tokens", "errors"), 0),
        zip(count(), cycle([*WORKLOAD_KINDS, "mix"])),
    )
    for row in range(1, ROWS + 1):
        while time.monotonic() - start < seconds * row / ROWS:
            seed, name = next(turns)
            figures = asyncio.run(measure(server.url, Load(users=24, seconds=3), Workload(name, seed=seed)))
            totals = {key: total + figures[key] for key, total in totals.items()}
            if figures["errors"]:
                print(name, figures["errors_by_cause"], file=sys.stderr)
        eventually(lambda: not is_leaking(server), seconds=30)
        [worker] = server.workers()
        cells = f"{(time.monotonic() - start) / 60:.0f}", *(f"{total:,}" for total in totals.values())
        print(
            "|",
            " | ".join(cells),
            f"| {worker['cached_pages'] / worker['total_pages']:.0%} | {megabytes(server):,.1f} |",
            flush=True,
        )
    return totals["errors"] + worker["restarts"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--minutes", type=float, default=30, help="0 measures only the start and the idle cost")
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or write_tiny_model(Path(folder) / "tiny.gguf", context=8192)
        start = time.monotonic()
        with serving("-m", model, "-c", 32768, "-t", args.threads) as server:
            server.ask("/completion", {"prompt": "Hello", "n_predict": 1})
            print(f"From the command to a first token: {time.monotonic() - start:.1f} s")
            time.sleep(5)
            before = cpu_seconds(server)
            time.sleep(IDLE_SECONDS)
            print(f"Idle, Ray included: {(cpu_seconds(server) - before) / IDLE_SECONDS:.1%} of a core", flush=True)
            return bool(args.minutes and soak(server, 60 * args.minutes))


if __name__ == "__main__":
    sys.exit(main())
