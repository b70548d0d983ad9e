"""How many workers there should be, from the queue. No I/O."""

from dataclasses import dataclass

QUEUE_SECONDS = 2.0  # a queue that lasts this long calls for more workers
SPARE_SHARE = 0.5  # a worker may go when the others would be no fuller than this


@dataclass(slots=True)
class Autoscaler:
    least: int
    most: int
    idle_seconds: float = 60.0  # how long a worker must have been spare
    wanted: int = 0
    _queued_since: float | None = None
    _spare_since: float | None = None

    def __post_init__(self) -> None:
        self.wanted = self.least

    def update(self, now: float, queued: int, running: int, slots: int, ready: int) -> None:
        """`slots` is one worker's. It asks for no more until the `ready` workers are as many as it wanted."""
        is_short = queued > 0 and ready >= self.wanted
        is_spare = not queued and running <= SPARE_SHARE * slots * (self.wanted - 1)
        self._queued_since = (now if self._queued_since is None else self._queued_since) if is_short else None
        self._spare_since = (now if self._spare_since is None else self._spare_since) if is_spare else None
        if self._queued_since is not None and now - self._queued_since >= QUEUE_SECONDS:
            self.wanted, self._queued_since = min(self.most, self.wanted - (-queued // slots)), None
        if self._spare_since is not None and now - self._spare_since >= self.idle_seconds:
            self.wanted, self._spare_since = max(self.least, self.wanted - 1), None
