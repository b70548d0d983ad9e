"""Two pipeline stages of one thread each, beside one worker of one thread in the daemon's own process.

python -m benchmarks.stages MODEL.gguf --delays 0 1 10

The stages run on the embedded Ray, and for each delay on two nodes: network namespaces, with TLS between them. A delay
holds each packet back for that many milliseconds in each direction, and needs Debian's vde2.
"""

import argparse
import random
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.support.machines import Machine, main_sealed, start_cluster
from tests.support.server import Server, serving

FLAGS = ("-t", 1, "-np", 16, "-c", 4096, "--no-speculation")


class Workload(NamedTuple):
    users: int
    prompt_tokens: int
    output_tokens: int

    @classmethod
    def parse(cls, text: str) -> "Workload":
        return cls(*map(int, text.split(",")))


def run(server: Server, workload: Workload, seed: int) -> tuple[float, list]:
    """Send each user's request at once. Return the seconds until the last has ended, and the answers' tokens."""

    def ask(user: int) -> list:
        prompt = random.Random(1000 * seed + user).choices(range(3, 384), k=workload.prompt_tokens)
        body = {"prompt": prompt, "n_predict": workload.output_tokens, "seed": user, "ignore_eos": True}
        return server.ask("/completion", body | {"cache_prompt": False, "return_tokens": True})["tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(workload.users) as users:
        answers = list(users.map(ask, range(workload.users)))
    return time.perf_counter() - start, answers


def round_trip_ms(machine: Machine) -> float:
    """The time that a refused connection takes."""

    def once() -> float:
        start = time.perf_counter()
        with socket.socket() as probe:
            probe.connect_ex((machine.ip, 1))
        return 1000 * (time.perf_counter() - start)

    return median(once() for _ in range(9))


def measure(args: argparse.Namespace, folder: Path) -> int:
    head, far = machines = Machine(1, folder), Machine(2, folder)
    flags = "-m", args.model, *FLAGS
    staged_flags = *flags, "--pipeline-parallel-size", 2
    print("| Stages | Users | Prompt | Output | One worker | Two stages | Each round |\n" + "|---" * 7 + "|")

    def compare(staged: Server, where: str) -> None:
        """The one worker runs each round only once, beside the first of these comparisons."""
        layers = "+".join(str(stage["layers"]) for stage in staged.workers()[0]["stages"])
        run(staged, Workload(2, 2, 2), seed=0)
        for workload in args.workloads:
            alone_seconds, ratios = [], []
            for seed in range(args.rounds):
                seconds, expected = run_alone(workload, seed)
                staged_seconds, answers = run(staged, workload, seed)
                assert answers == expected
                alone_seconds.append(seconds)
                ratios.append(seconds / staged_seconds)
            cells = [f"{layers} layers {where}", *workload, f"{median(alone_seconds):.2f} s", f"{median(ratios):.2f}x"]
            print("|", " | ".join(map(str, cells)), "|", *(f"{ratio:.2f}" for ratio in ratios), "|", flush=True)
        assert not staged.workers()[0]["restarts"]

    with serving(*flags, "--in-process") as alone:
        run(alone, Workload(2, 2, 2), seed=0)
        run_alone = cache(partial(run, alone))
        with serving(*staged_flags) as staged:
            compare(staged, "on one machine")
        if not args.delays:
            return 0
        start_cluster(machines)
        with serving(*staged_flags, "--ray-address", "auto", command=head.command) as staged:
            for delay in args.delays:
                with far.delayed(delay) if delay else nullcontext():
                    compare(staged, f"on two nodes, with a round trip of {round_trip_ms(far):.1f} ms")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--delays", type=int, nargs="+", default=[], metavar="MS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--workloads",
        type=Workload.parse,
        nargs="+",
        default=[Workload(16, 2, 64), Workload(16, 64, 96), Workload(1, 8, 64)],
        metavar="USERS,PROMPT,OUTPUT",
    )
    return main_sealed("benchmarks.stages", partial(measure, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
