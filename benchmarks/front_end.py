"""How many streams and tokens one front end carries, over real Ray workers that only pace out tokens.

python -m benchmarks.front_end --streams 2000 --rate 11 --workers 4

Every token is an event of its own, which is the dearest way for them to come.
With --against OTHER_TREE, it compares the daemon's CPU time for a token in the two trees. Choose a load that leaves the
daemon well under a core: a daemon that falls behind joins tokens into fewer events, and so seems cheaper.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.pairs import add_comparison_flags, compare_trees
from tests.support.altered import altered_workers
from tests.support.models import write_tiny_model
from tests.support.server import Server, serving
from treadle.daemon.loadtest.experiments import measure
from treadle.daemon.loadtest.settings import Load, Workload


async def watched(server, load: Load, workload: Workload) -> dict:
    """The middle half of the run is the steady state."""
    daemon, samples = psutil.Process(server.process.pid), []
    run = asyncio.create_task(measure(server.url, load, workload))
    while not run.done():
        workers = await asyncio.to_thread(server.workers)
        tokens, busy = (sum(worker[key] for worker in workers) for key in ("generated_tokens", "busy_slots"))
        samples.append((time.monotonic(), tokens, sum(daemon.cpu_times()[:2]), busy))
        await asyncio.wait([run], timeout=1)
    steady = samples[len(samples) // 4 : len(samples) * 3 // 5]
    seconds, tokens, cpu, _ = (last - first for first, last in zip(steady[0], steady[-1], strict=True))
    print(f"Steady: {min(sample[3] for sample in steady):,} streams or more, {tokens / seconds:,.0f} tokens/s")
    print(f"The daemon: {cpu / seconds:.0%} of a core, {1e6 * cpu / tokens:.0f} µs a token")
    return run.result()


def cpu_microseconds_a_token(server: Server, load: Load, workload: Workload) -> float:
    """The daemon's CPU time over a whole run, for each token. The run is the same work in any tree."""
    daemon = psutil.Process(server.process.pid)
    before = daemon.cpu_times()
    asyncio.run(measure(server.url, load, workload))
    after = daemon.cpu_times()
    cpu_seconds = (after.user - before.user) + (after.system - before.system)
    tokens = sum(worker["generated_tokens"] for worker in server.workers())
    return 1e6 * cpu_seconds / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--rate", type=float, default=11, help="tokens a second in each stream")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=20, help="of each stream")
    add_comparison_flags(parser)
    args = parser.parse_args()
    if args.against:
        flags = [f"--{name}={getattr(args, name)}" for name in ("streams", "rate", "workers", "seconds")]
        compare_trees("benchmarks.front_end", flags, args.against, args.pairs)
        return
    os.environ["PACED_TOKENS_A_SECOND"], tokens = str(args.rate), round(args.rate * args.seconds)
    with tempfile.TemporaryDirectory() as folder:
        model, command = (
            write_tiny_model(Path(folder) / "m.gguf"),
            altered_workers(Path(folder), "benchmarks.paced_worker"),
        )
        flags = "--workers", args.workers, "-np", -(-args.streams // args.workers), "--max-queue", args.streams
        with serving("-m", model, *flags, command=command) as server:
            workload = Workload(prompt_tokens=(40, 40), output_tokens=(tokens, tokens))
            load = Load(args.streams, requests=args.streams)
            if args.json:
                print(json.dumps({"daemon CPU, µs a token": cpu_microseconds_a_token(server, load, workload)}))
                return
            figures = asyncio.run(watched(server, load, workload))
    for name, value in figures.items():
        if name.endswith("_ms") or name in ("completed", "errors", "output_tokens", "warnings"):
            print(name, value)


if __name__ == "__main__":
    main()
