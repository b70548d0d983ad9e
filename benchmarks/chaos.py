"""Kill, stop and drain real Ray workers under seeded streams, and compare each with its undisturbed text.

python -m benchmarks.chaos [MODEL.gguf] [--stages N]

The model is a tiny random one by default, whose prompts take no time, so a pause is the failover's alone.

With --stages, two workers have that many stages each, on nodes in network namespaces with one to spare. Each blow then
hits one stage, and some cut its node off.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from bisect import bisect
from collections import defaultdict
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

from tests.support.chaos import FAULTS, PARTITION_SECONDS, ChaosRun, bodies, is_leaking, run_chaos
from tests.support.machines import Machine, main_sealed, start_cluster
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE, eventually, serving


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


def measure(args: argparse.Namespace, folder: Path) -> int:
    rng = random.Random(args.seed)
    model = args.model or write_tiny_model(folder / "tiny.gguf", context=2048, layers=max(2, args.stages))
    flags = ["-m", model, "-t", 1, "-np", 16, "-c", 32768, "--drain-timeout", 0.1]
    faults, machines, command = [*FAULTS], [], TREADLE
    if args.stages > 1:
        machines = [Machine(1 + index, folder) for index in range(2 * args.stages + 2)]
        start_cluster(machines, head_has_workers=False)
        flags += ["--workers", 2, "--pipeline-parallel-size", args.stages, "--ray-address", "auto"]
        faults, command = [*FAULTS, *PARTITION_SECONDS], machines[0].command
    else:
        flags += ["--workers", 3]
    with serving(*flags, command=command) as server:
        kinds = (kind for _ in count() for kind in rng.sample(faults, len(faults)))
        streams = bodies(args.streams, args.seed, args.tokens)
        chaos = asyncio.run(run_chaos(server, streams, kinds, args.seed, gap_seconds=(0.1, 0.9), machines=machines))
        eventually(lambda: not is_leaking(server), seconds=10)
        moved = next(
            line for line in server.get("/metrics").raw.decode().splitlines() if line.startswith("treadle_failovers")
        )
    print(
        f"{len(chaos.outcomes)} streams: {len(chaos.differing)} differ, errors {dict(chaos.errors)}, no leak. {moved}"
    )
    print("\n| Blow | Count | The longest pause after it: median | Worst |\n|---|---|---|---|")
    for kind, seconds in sorted(pauses(chaos).items()):
        print(f"| {kind} | {len(seconds)} | {median(seconds):.2f} s | {max(seconds):.2f} s |")
    return bool(chaos.differing or chaos.errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=1200, help="the most in a stream")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stages", type=int, default=1, help="of each worker")
    args = parser.parse_args()
    if args.stages > 1:
        return main_sealed("benchmarks.chaos", partial(measure, args))
    with tempfile.TemporaryDirectory() as folder:
        return measure(args, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
