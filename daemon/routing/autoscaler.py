"""How many workers there should be, judged by the queue."""

import math
from dataclasses import dataclass

SCALE_UP_SECONDS = 2.0  # a queue that lasts this long calls for more workers
SCALE_DOWN_UTILISATION = 0.5  # a worker may go when the others would be no fuller than this


@dataclass(slots=True)
class Autoscaler:
    """Keeps `wanted_workers` between two bounds. It rises by as many as the queue needs, and falls by one at a time."""

    min_workers: int
    max_workers: int
    scale_down_seconds: float = 60.0  # how long a worker must have been spare before it goes
    wanted_workers: int = 0
    _short_since: float | None = None
    _spare_since: float | None = None

    def __post_init__(self) -> None:
        self.wanted_workers = self.min_workers

    def update(self, now: float, missing_slots: int, busy_slots: int, worker_slots: int, ready_workers: int) -> None:
        """Update `wanted_workers` from the present load. The count rises only once all wanted workers are ready."""
        is_short = missing_slots > 0 and ready_workers >= self.wanted_workers
        others_slots = worker_slots * (self.wanted_workers - 1)
        is_spare = not missing_slots and busy_slots <= SCALE_DOWN_UTILISATION * others_slots
        self._short_since = _true_since(is_short, self._short_since, now)
        self._spare_since = _true_since(is_spare, self._spare_since, now)

        if self._short_since is not None and now - self._short_since >= SCALE_UP_SECONDS:
            more_workers = math.ceil(missing_slots / worker_slots)
            self.wanted_workers = min(self.max_workers, self.wanted_workers + more_workers)
            self._short_since = None
        if self._spare_since is not None and now - self._spare_since >= self.scale_down_seconds:
            self.wanted_workers = max(self.min_workers, self.wanted_workers - 1)
            self._spare_since = None


def _true_since(condition: bool, since: float | None, now: float) -> float | None:
    """Since when a condition has held without a break, given the last answer. None if it does not hold."""
    if not condition:
        return None
    return now if since is None else since
