"""Divides a machine's cores among the workers that are busy on it. It is a pure function.

Each model's workers have threads for all the cores, so that a model is as fast as if it were alone while the others are
idle. With more busy threads than cores, each of the kernels' loops would wait for a thread that has no core, while
the others spin. The number of threads changes no result.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CoreUse:
    """The cores that one worker runs on."""

    cores_id: Hashable  # the same for all workers that share them: a node, or one of its NUMA nodes
    cores: int
    threads: int


def share_cores(uses: Mapping[int, CoreUse], busy_workers: set[int]) -> dict[int, int]:
    """The most threads for each worker, by its id. An idle worker is given what it would get if it were busy."""
    busy_threads: Counter[Hashable] = Counter()
    for worker_id in busy_workers & uses.keys():
        busy_threads[uses[worker_id].cores_id] += uses[worker_id].threads
    limits = {}
    for worker_id, use in uses.items():
        wanted_threads = busy_threads[use.cores_id] + (0 if worker_id in busy_workers else use.threads)
        available_cores = max(use.cores, use.threads)  # -t may ask for more threads than there are cores.
        limits[worker_id] = max(1, min(use.threads, use.threads * available_cores // wanted_threads))
    return limits
