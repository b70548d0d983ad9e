"""The search for the most load that meets an objective."""

from dataclasses import dataclass, replace

from treadle.daemon.loadtest.settings import Load

PRECISION = 0.1  # the search ends when the levels that met and missed are within this share of each other
MIN_RATE_SHARE = 1 / 8  # of the first rate; slower runs take too long to be worth waiting for


@dataclass
class CapacitySweep:
    """Doubles the level until the objective is missed, and then bisects. A level is a number of users, or a rate."""

    first_load: Load
    max_level: float
    highest_met: float | None = None
    lowest_missed: float | None = None
    is_abandoned: bool = False

    def next_load(self) -> Load | None:
        """The load to try next, or None when the search is over."""
        level = None if self.is_abandoned else self._next_level()
        if level is None:
            return None
        if self.first_load.rate:
            if level == self.highest_met or level < self.first_load.rate * MIN_RATE_SHARE:
                return None
            return replace(self.first_load, rate=level)
        users = int(level)
        if users == self.highest_met or users < 1:
            return None
        return replace(self.first_load, users=users)

    def record(self, load: Load, is_met: bool) -> None:
        """Notes whether a run at this load met the objective."""
        if is_met:
            self.highest_met = _level_of(load)
        else:
            self.lowest_missed = _level_of(load)

    def abandon(self) -> None:
        """Ends the search. A server that has gone would miss every further load, and so give a false limit."""
        self.is_abandoned = True

    def _next_level(self) -> float | None:
        if self.highest_met is None:
            return _level_of(self.first_load) if self.lowest_missed is None else self.lowest_missed / 2
        if self.lowest_missed is None:
            return min(2 * self.highest_met, self.max_level)
        if self.lowest_missed - self.highest_met > PRECISION * self.highest_met:
            return (self.highest_met + self.lowest_missed) / 2
        return None


def _level_of(load: Load) -> float:
    return load.rate or load.users
