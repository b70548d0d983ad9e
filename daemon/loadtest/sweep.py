"""The search for the most load that meets an objective."""

from dataclasses import dataclass, replace

from treadle.daemon.loadtest.settings import Load

PRECISION = 0.1
LEAST_RATE_SHARE = 1 / 8  # of the first rate; slower runs take too long to be worth waiting for


@dataclass
class Sweep:
    """Doubles the users or the rate until the objective is missed, then halves the interval that is left."""

    start: Load
    limit: float
    met: float | None = None  # the most that met it
    missed: float | None = None  # the least that did not
    is_abandoned: bool = False

    def next_load(self) -> Load | None:
        if self.is_abandoned:
            return None
        first = self.start.rate or self.start.users
        if self.met is None:
            level = first if self.missed is None else self.missed / 2
        elif self.missed is None:
            level = min(2 * self.met, self.limit)
        elif self.missed - self.met > PRECISION * self.met:
            level = (self.met + self.missed) / 2
        else:
            return None
        if not self.start.rate:
            level = int(level)
        if level == self.met or level < (first * LEAST_RATE_SHARE if self.start.rate else 1):
            return None
        return replace(self.start, rate=level) if self.start.rate else replace(self.start, users=int(level))

    def abandon(self) -> None:
        """A server that has gone would miss every further load, and the search would close in on a false limit."""
        self.is_abandoned = True

    def record(self, load: Load, is_met: bool) -> None:
        if is_met:
            self.met = load.rate or load.users
        else:
            self.missed = load.rate or load.users
