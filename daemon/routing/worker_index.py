"""The ready workers, indexed by what they would add to a request's cost, so that choosing one need not look at all."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from treadle.daemon.routing.prefix_tracker import ALL_WORKERS, WorkerMask
from treadle.daemon.routing.worker_load import WorkerLoad

Key = TypeVar("Key")

SAME_SPEED_RATIO = 1.5  # Speeds within this ratio differ by their traffic, more likely than by their hardware.
PROBE_SECONDS = 60.0  # without a request, after which a slow worker of the fastest one's kind is given one


class WorkerIndex:
    """The router's workers by id, and sets of them as bit masks. Call `update` after changing a worker."""

    def __init__(self) -> None:
        self.by_id: dict[int, WorkerLoad] = {}
        self.top_speed = 0.0  # the fastest worker's prompt tokens a second
        self.available: WorkerMask = 0  # those that can take a request now
        self.full: WorkerMask = 0  # those that accept requests, and have no free slot
        self.backlogged: WorkerMask = 0  # those that have prompts yet to compute
        self.slow: WorkerMask = 0  # those whose `slowdown` is above 1
        self._by_load: dict[int, WorkerMask] = {}  # by the number of running requests. No set is empty
        self._indexed_loads: dict[int, int] = {}  # each worker's key in `_by_load`, by its id
        self._adapter_holders: dict[str, WorkerMask] = {}  # by digest. No set is empty

    def add(self, worker: WorkerLoad) -> None:
        self.by_id[worker.id] = worker
        self.update(worker)

    def remove(self, worker: WorkerLoad) -> None:
        worker.is_accepting = False
        self.update(worker)
        self.record_adapters(worker, ())
        _discard(self._by_load, self._indexed_loads.pop(worker.id), 1 << worker.id)
        del self.by_id[worker.id]

    def update(self, worker: WorkerLoad) -> None:
        bit = 1 << worker.id
        self.available = _with(self.available, bit, worker.is_available)
        self.full = _with(self.full, bit, worker.is_accepting and not worker.free_slots)
        self.backlogged = _with(self.backlogged, bit, worker.backlog_tokens > 0)
        self.slow = _with(self.slow, bit, self.slowdown(worker) > 1)
        load, indexed_load = len(worker.running), self._indexed_loads.get(worker.id)
        if load != indexed_load:
            if indexed_load is not None:
                _discard(self._by_load, indexed_load, bit)
            self._by_load[load] = self._by_load.get(load, 0) | bit
            self._indexed_loads[worker.id] = load

    def record_adapters(self, worker: WorkerLoad, digests: tuple[str, ...]) -> None:
        """Note which adapters a worker holds."""
        if digests == worker.adapters:
            return
        bit = 1 << worker.id
        for digest in worker.adapters:
            _discard(self._adapter_holders, digest, bit)
        for digest in digests:
            self._adapter_holders[digest] = self._adapter_holders.get(digest, 0) | bit
        worker.adapters = digests

    def compare_speeds(self, now: float) -> None:
        """Find the top speed, and mark the workers that are due for a "probe": a request that measures their speed.

        Only work measures a speed, so a worker that was slow for a moment must be tried again.
        """
        workers = self.by_id.values()
        fastest = max(workers, key=lambda worker: worker.tokens_per_second, default=None)
        if fastest is None:
            return
        self.top_speed = fastest.tokens_per_second
        for worker in workers:
            worker.is_due_for_probe = worker.kind == fastest.kind and now - worker.last_leased_at >= PROBE_SECONDS
        self.slow = mask_of(worker for worker in workers if self.slowdown(worker) > 1)

    def slowdown(self, worker: WorkerLoad) -> float:
        """How many times slower than the fastest the worker counts as being."""
        speed = worker.tokens_per_second
        is_slow = 0 < speed * SAME_SPEED_RATIO < self.top_speed and not worker.is_due_for_probe
        return self.top_speed / speed if is_slow else 1.0

    def holders_of(self, adapter_digests: Iterable[str]) -> WorkerMask:
        """The workers that last reported holding all of these adapters."""
        holders = ALL_WORKERS
        for digest in adapter_digests:
            holders &= self._adapter_holders.get(digest, 0)
        return holders

    def least_busy_first(self, workers: WorkerMask) -> Iterator[WorkerLoad]:
        """These workers, in the order of their numbers of running requests, and then of their ids."""
        for load in sorted(self._by_load):
            remaining = workers & self._by_load[load]
            while remaining:
                lowest_bit = remaining & -remaining
                yield self.by_id[lowest_bit.bit_length() - 1]
                remaining ^= lowest_bit


def mask_of(workers: Iterable[WorkerLoad]) -> WorkerMask:
    return sum(1 << worker.id for worker in workers)


def _with(workers: WorkerMask, bit: WorkerMask, is_member: bool) -> WorkerMask:
    return workers | bit if is_member else workers & ~bit


def _discard(sets: dict[Key, WorkerMask], key: Key, bit: WorkerMask) -> None:
    """Take a worker out of one of these sets, and drop the set if that empties it."""
    if others := sets.pop(key, 0) & ~bit:
        sets[key] = others
