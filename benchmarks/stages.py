"""Two pipeline stages of one thread each, on two nodes, beside one worker of one thread.

python -m benchmarks.stages MODEL.gguf --delays 0 1 10

The nodes are network namespaces, with TLS between them. A delay holds each packet back for that many milliseconds in
each direction, and needs Debian's vde2. Both servers stay up, and take turns in each round.
"""

import argparse
import random
import socket
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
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
    start_cluster(machines)
    staged_flags = "--ray-address", "auto", "--pipeline-parallel-size", 2
    alone_seconds, ratios, round_trips = defaultdict(list), defaultdict(list), {}
    differing = 0
    with (
        serving("-m", args.model, *FLAGS, *staged_flags, command=head.command) as staged,
        serving("-m", args.model, *FLAGS) as alone,
    ):
        print("Layers:", [stage["layers"] for stage in staged.workers()[0]["stages"]])
        for server in (alone, staged):
            run(server, Workload(2, 2, 2), seed=0)
        for seed in range(args.rounds):
            expected = {workload: run(alone, workload, seed) for workload in args.workloads}
            for workload, (seconds, _) in expected.items():
                alone_seconds[workload].append(seconds)
            for delay in args.delays:
                with far.delayed(delay) if delay else nullcontext():
                    round_trips[delay] = round_trip_ms(far)
                    for workload in args.workloads:
                        seconds, answers = run(staged, workload, seed)
                        ratios[workload, delay].append(expected[workload][0] / seconds)
                        differing += answers != expected[workload][1]
        restarts = staged.workers()[0]["restarts"]

    print(
        "| Users | Prompt | Output | One worker | Delay | Round trip | Two stages | Each round |\n" + "|---" * 8 + "|"
    )
    for (workload, delay), found in ratios.items():
        users, prompt_tokens, output_tokens = workload
        print(
            f"| {users} | {prompt_tokens} | {output_tokens} | {median(alone_seconds[workload]):.2f} s | {delay} ms "
            f"| {round_trips[delay]:.1f} ms | {median(found):.2f}x | {' '.join(f'{ratio:.2f}' for ratio in found)} |"
        )
    print(f"Runs whose tokens differ: {differing}. Restarts: {restarts}.")
    return bool(differing or restarts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--delays", type=int, nargs="+", default=[0], metavar="MS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--workloads",
        type=Workload.parse,
        nargs="+",
        default=[Workload(16, 64, 96), Workload(1, 8, 64)],
        metavar="USERS,PROMPT,OUTPUT",
    )
    return main_sealed("benchmarks.stages", partial(measure, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
