"""Kill, stop and drain real Ray workers under seeded streams, and compare each with its undisturbed text.

python -m benchmarks.chaos [MODEL.gguf]

The model is a tiny random one by default, whose prompts take no time, so a pause is the failover's alone.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from bisect import bisect
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import median

from tests.support.chaos import FAULTS, ChaosRun, bodies, is_leaking, run_chaos
from tests.support.models import write_tiny_model
from tests.support.server import eventually, serving


def pauses(chaos: ChaosRun) -> dict[str, list[float]]:
    """For each blow, the longest pause that was going on when it landed, or began before the next."""
    worst = [0.0] * len(chaos.faults)
    for seconds, start in (outcome.pause for outcome in chaos.outcomes):
        if (index := bisect(chaos.faults, (start + 0.1, "")) - 1) >= 0:
            worst[index] = max(worst[index], seconds)
    found = defaultdict(list)
    for (_, kind), seconds in zip(chaos.faults, worst, strict=True):
        found[kind].append(seconds)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=1200, help="the most in a stream")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or write_tiny_model(Path(folder) / "tiny.gguf", context=2048)
        with serving("-m", model, "--workers", 3, "-t", 1, "-np", 16, "-c", 32768, "--drain-timeout", 0.1) as server:
            kinds = (kind for _ in count() for kind in rng.sample(FAULTS, len(FAULTS)))
            chaos = asyncio.run(
                run_chaos(
                    server, bodies(args.streams, args.seed, args.tokens), kinds, args.seed, gap_seconds=(0.1, 0.9)
                )
            )
            eventually(lambda: not is_leaking(server), seconds=10)
            moved = next(
                line
                for line in server.get("/metrics").raw.decode().splitlines()
                if line.startswith("treadle_failovers")
            )
    print(
        f"{len(chaos.outcomes)} streams: {len(chaos.differing)} differ, errors {dict(chaos.errors)}, no leak. {moved}"
    )
    print("\n| Blow | Count | The longest pause after it: median | Worst |\n|---|---|---|---|")
    for kind, seconds in sorted(pauses(chaos).items()):
        print(f"| {kind} | {len(seconds)} | {median(seconds):.2f} s | {max(seconds):.2f} s |")
    return bool(chaos.differing or chaos.errors)


if __name__ == "__main__":
    sys.exit(main())
