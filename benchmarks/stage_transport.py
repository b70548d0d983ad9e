"""Time a step's activations from one node to another and back, by plain actor calls and by a compiled graph of Ray's.

python -m benchmarks.stage_transport

It runs in network namespaces of its own, on a cluster of two nodes with TLS. Between two round trips both actors rest,
as a stage's links do while it computes.
"""

import asyncio
import os
import sys
import time
from pathlib import Path
from queue import SimpleQueue
from statistics import median

import numpy as np
import psutil

from tests.support.machines import Machine, main_sealed, start_cluster
from treadle.daemon.cluster.joined.joined_ray import JoinedRay
from treadle.daemon.settings.serve import ServeSettings

HIDDEN_SIZE = 2048
ROUND_TRIPS = 100
REST_SECONDS = 0.02


class Echo:
    """The second stage, with no layers."""

    def link(self, first_stage) -> None:
        self._first_stage = first_stage

    def deliver(self, activations) -> None:
        self._first_stage.deliver.remote(activations)

    def echo(self, activations):
        return activations


class Timer:
    """The first stage, whose engine starts each round trip."""

    def __init__(self, second_stage) -> None:
        self._second_stage = second_stage
        self._inbox = SimpleQueue()
        self._graph = None

    def deliver(self, activations) -> None:
        self._inbox.put(activations)

    def compile(self) -> None:
        from ray.dag import InputNode

        with InputNode() as activations:
            graph = self._second_stage.echo.bind(activations)
        self._graph = graph.experimental_compile(_buffer_size_bytes=4 << 20)

    def time(self, rows: int) -> float:
        activations = np.ones((rows, HIDDEN_SIZE), np.float32)
        seconds = []
        for _ in range(ROUND_TRIPS):
            time.sleep(REST_SECONDS)
            start = time.perf_counter()
            if self._graph:
                self._graph.execute(activations).get()
            else:
                self._second_stage.deliver.remote(activations)
                self._inbox.get()
            seconds.append(time.perf_counter() - start)
        return median(seconds)


def cpu_seconds() -> float:
    """Of every process in these namespaces."""
    return sum(sum(process.cpu_times()[:2]) for process in psutil.process_iter())


def measure(folder: Path) -> None:
    head, far = machines = Machine(1, folder), Machine(2, folder)
    start_cluster(machines)
    os.environ.update({name: str(value) for name, value in head.variables.items()})
    cluster = JoinedRay("auto", ServeSettings())
    asyncio.run(cluster.start(first_workers=0))
    import ray

    def start(actor_class, machine, *arguments):
        options = {"num_cpus": 0, "max_concurrency": 3, "resources": {f"node:{machine.ip}": 0.001}}
        return ray.remote(actor_class).options(**options).remote(*arguments)

    second_stage = start(Echo, head)
    first_stage = start(Timer, far, second_stage)
    ray.get(second_stage.link.remote(first_stage))
    print("| Transport | Rows | Round trip | CPU time for it | CPU at rest |\n|---|---|---|---|---|")
    for transport in ("Actor calls", "Compiled graph"):
        if transport == "Compiled graph":
            ray.get(first_stage.compile.remote())
        before = cpu_seconds()
        time.sleep(2)
        resting_cores = (cpu_seconds() - before) / 2
        for rows in (1, 8, 256):
            before = cpu_seconds()
            seconds = ray.get(first_stage.time.remote(rows))
            cpu_ms = 1000 * (cpu_seconds() - before) / ROUND_TRIPS
            print(
                f"| {transport} | {rows} | {1000 * seconds:.1f} ms | {cpu_ms:.1f} ms | {resting_cores:.0%} of a core |"
            )
    sys.stdout.flush()
    os._exit(0)  # The namespaces end with this process, and Ray with them.


if __name__ == "__main__":
    sys.exit(main_sealed("benchmarks.stage_transport", measure))
