"""What the models' workers take of each memory, and whether one more would fit. No I/O."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.placement.inventory import Claim, Memory

InstanceKey = Hashable  # stands for one `ModelInstance`


@dataclass(frozen=True, slots=True)
class Limits:
    """What all models share."""

    capacities: Mapping[Memory, int]  # in bytes. A memory that is not listed has room for one instance
    max_models: int | None = None


@dataclass(frozen=True, slots=True)
class MemoryUsage:
    """The claims of a set of workers.

    An instance's workers never stand in each other's way, since they were planned as if it were alone. So one that
    wants more of a memory than there is takes all of it, and fits only where nothing else is.
    """

    limits: Limits
    names: Mapping[InstanceKey, str]  # A model and its replacement have one name, and count as one model.
    workers: Mapping[InstanceKey, Mapping[WorkerResources, Claim]] = field(default_factory=dict)

    def adding(self, key: InstanceKey, place: WorkerResources, claim: Claim) -> Self:
        return self._with(key, {**self.workers.get(key, {}), place: claim})

    def removing(self, key: InstanceKey, place: WorkerResources | None = None) -> Self:
        """The usage without one of an instance's workers, or with no `place`, without any of them."""
        if place is None:
            return self._with(key, {})
        return self._with(key, {other: claim for other, claim in self.workers[key].items() if other != place})

    def fits(self, key: InstanceKey, claim: Claim) -> bool:
        """Whether the instance could have one more worker, with this claim."""
        others = [other for other, workers in self.workers.items() if workers and other != key]
        if not others:
            return True
        other_names = {self.names[other] for other in others}
        is_one_more_model = not self.workers.get(key) and self.names[key] not in other_names
        if is_one_more_model and self.limits.max_models and len(other_names) >= self.limits.max_models:
            return False
        taken = Counter(self._total([*self.workers.get(key, {}).values(), claim]))
        for other in others:
            taken.update(self._total(self.workers[other].values()))
        return all(taken[memory] <= self._capacity(memory) for memory in claim)

    def neighbours(self, key: InstanceKey, claim: Claim) -> int:
        """How many other instances a worker with this claim would meet, summed over its memories."""
        others = (workers for other, workers in self.workers.items() if other != key)
        return sum(len(claim.keys() & self._total(workers.values()).keys()) for workers in others)

    def _total(self, claims: Iterable[Claim]) -> dict[Memory, int]:
        """What one instance with these claims takes of each memory."""
        total: Counter[Memory] = Counter()
        for claim in claims:
            total.update(claim)
        return {memory: min(size_bytes, self._capacity(memory)) for memory, size_bytes in total.items()}

    def _capacity(self, memory: Memory) -> int:
        return max(1, self.limits.capacities.get(memory, 1))

    def _with(self, key: InstanceKey, workers: Mapping[WorkerResources, Claim]) -> Self:
        return type(self)(self.limits, self.names, {**self.workers, key: workers})
