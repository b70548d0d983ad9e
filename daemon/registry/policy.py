"""Decides where models' workers may start, and which models are unloaded. It is a pure function of their states.

Instances that have no worker are served in the order in which they began to wait. Each takes a place that is free, or
else reserves the place that is cheapest to clear, and nobody behind it may take that room. Room is made from:

1. Idle models, the least recently used first.
2. Workers that a model has beyond the fewest that it must keep.
3. Busy models, the longest loaded first. Such a model is never unloaded under a call. Once it has had its turn, it is
   *closed*: when the calls that it has then have ended, new calls wait, so that it becomes idle. Those then load it
   again in their turn. So nobody starves.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.placement.inventory import Claim
from treadle.daemon.registry.memory_usage import InstanceKey, Limits, MemoryUsage

# A model's turn lasts this many times as long as its loading did, which bounds the share of time that swapping takes.
TURN_LOADS = 4
MIN_TURN_SECONDS = 2.0
MAX_TURN_SECONDS = 60.0
PAUSE_SECONDS = 0.25  # Within its turn, a model is not idle in a pause this short, as between a client's calls.
LONG_IDLE_SECONDS = 60.0  # Only a model that has been idle this long gives way to another model's extra worker.

Phase = Literal[
    "waiting",  # for room for its first worker
    "loading",
    "loaded",
    "retired",  # replaced, removed or told to unload: it serves only the calls that it has
    "stopping",
]


@dataclass(frozen=True, slots=True)
class InstanceState:
    """What the policy knows of one instance of a model."""

    name: str
    phase: Phase
    offers: Mapping[WorkerResources, Claim]  # where it could have a worker, best first
    since: float  # when it began to wait, or once it is loaded, when that was
    workers: Mapping[WorkerResources, Claim] = field(default_factory=dict)  # The last would be missed the least.
    leaving: Mapping[WorkerResources, Claim] = field(default_factory=dict)  # workers that are being drained or ended
    wanted_workers: int = 1
    min_workers: int = 1  # while it is loaded
    stays_loaded: bool = False
    calls: int = 0
    last_used_at: float = -inf
    load_seconds: float = 0.0
    idle_seconds: float = inf  # after which it is unloaded
    replaces: InstanceKey | None = None  # which must go on serving until this one is loaded


@dataclass(slots=True)
class Decisions:
    """What is to be done now. It is worked out afresh whenever anything has changed."""

    room: dict[InstanceKey, list[WorkerResources]] = field(default_factory=dict)  # where each may start workers
    unload: set[InstanceKey] = field(default_factory=set)  # None of them has a call.
    shrink: list[tuple[InstanceKey, WorkerResources]] = field(default_factory=list)  # workers to drain
    closed: set[InstanceKey] = field(default_factory=set)  # which are to take no new call
    refused: dict[InstanceKey, list[str]] = field(default_factory=dict)  # with the names of the models in the way


class _Victim(NamedTuple):
    """Something that could give up its memory: one worker of an instance, or with no `place`, the whole instance."""

    key: InstanceKey
    place: WorkerResources | None = None


def decide(instances: Mapping[InstanceKey, InstanceState], limits: Limits, now: float) -> Decisions:
    return _Round(instances, limits, now).decide()


class _Round:
    """The steps of one call of `decide`."""

    def __init__(self, instances: Mapping[InstanceKey, InstanceState], limits: Limits, now: float) -> None:
        self._instances = instances
        self._now = now
        self._decisions = Decisions()
        names = {key: state.name for key, state in instances.items()}
        # What is taken now, and what will be once all that is to leave has left and all reservations are filled.
        present = {key: {**state.workers, **state.leaving} for key, state in instances.items()}
        staying = {key: state.workers for key, state in instances.items() if state.phase != "stopping"}
        self._present = MemoryUsage(limits, names, present)
        self._future = self._unreserved = MemoryUsage(limits, names, staying)

    def decide(self) -> Decisions:
        for key, state in self._instances.items():
            has_slept = state.phase == "loaded" and self._now - state.last_used_at >= state.idle_seconds
            if not state.calls and (state.phase == "retired" or has_slept):
                self._take_from(_Victim(key))
        in_order = sorted(self._instances, key=lambda key: self._instances[key].since)
        for key in in_order:
            if self._may_grow(key) and not self._instances[key].workers:
                self._find_first_place(key)
        for key in in_order:
            if self._may_grow(key) and self._future.workers.get(key):
                self._find_more_places(key)
        for key in filter(self._may_grow, in_order):
            # The pool tries one of these if a worker keeps failing.
            spare = [place for place, claim in self._untaken_offers(key).items() if self._fits_now(key, claim)]
            self._decisions.room.setdefault(key, []).extend(spare)
        return self._decisions

    def _may_grow(self, key: InstanceKey) -> bool:
        """Whether the instance is neither on its way out nor giving room to another."""
        decisions = self._decisions
        is_giving_way = key in decisions.unload or key in decisions.closed or key in decisions.refused
        return self._instances[key].phase in ("waiting", "loading", "loaded") and not is_giving_way

    def _find_first_place(self, key: InstanceKey) -> None:
        offers = self._untaken_offers(key)
        if not offers or self._take_free_place(key) or self._clear_a_place(key, self._victims_for(key)):
            return
        least = _without(self._unreserved, self._victims_for(key, self._unreserved))
        could_ever_fit = any(least.fits(key, claim) for claim in self._instances[key].offers.values())
        has_lost_its_workers = self._instances[key].phase == "loaded"  # Its router decides how long calls wait.
        if not could_ever_fit and not has_lost_its_workers:
            names = [self._instances[other].name for other, workers in least.workers.items() if workers]
            self._decisions.refused[key] = sorted(set(names))

    def _find_more_places(self, key: InstanceKey) -> None:
        state = self._instances[key]
        if not state.workers and not self._decisions.room.get(key):
            return  # Its first place is only reserved.
        while (workers := len(self._future.workers[key])) < state.wanted_workers:
            if self._take_free_place(key):
                continue
            idle_seconds = 0.0 if workers < state.min_workers else LONG_IDLE_SECONDS
            victims = [victim for victim in self._victims_for(key) if self._yields_to_growth(victim, idle_seconds)]
            if not self._clear_a_place(key, victims):
                return

    def _yields_to_growth(self, victim: _Victim, idle_seconds: float) -> bool:
        state = self._instances[victim.key]
        if victim.place:
            return state.phase == "retired"
        return self._is_idle(state) and self._now - state.last_used_at >= idle_seconds

    def _untaken_offers(self, key: InstanceKey) -> dict[WorkerResources, Claim]:
        """The instance's offers in which it has no worker and no reservation."""
        present = self._present.workers[key]
        future = self._future.workers.get(key, {})
        offers = self._instances[key].offers
        return {place: claim for place, claim in offers.items() if place not in present and place not in future}

    def _fits_now(self, key: InstanceKey, claim: Claim) -> bool:
        return self._present.fits(key, claim) and self._future.fits(key, claim)

    def _take_free_place(self, key: InstanceKey) -> bool:
        """Give the instance the free place that it would share with the fewest others, if there is any."""
        free = {place: claim for place, claim in self._untaken_offers(key).items() if self._fits_now(key, claim)}
        if not free:
            return False
        place = min(free, key=lambda place: self._future.neighbours(key, free[place]))
        self._present = self._present.adding(key, place, free[place])
        self._future = self._future.adding(key, place, free[place])
        self._decisions.room.setdefault(key, []).append(place)
        return True

    def _clear_a_place(self, key: InstanceKey, candidates: list[_Victim]) -> bool:
        """Reserve the place that needs the fewest busy victims, and then the fewest. Returns whether any can be had."""
        offers = self._untaken_offers(key)
        victims_by_place = {
            place: victims
            for place, claim in offers.items()
            if (victims := self._fewest_victims(key, claim, candidates)) is not None
        }
        if not victims_by_place:
            return False

        def cost(place: WorkerResources) -> tuple[int, int, list[int]]:
            victims = victims_by_place[place]
            busy = [victim for victim in victims if not victim.place and not self._is_idle(self._instances[victim.key])]
            return len(busy), len(victims), [candidates.index(victim) for victim in victims]

        place = min(victims_by_place, key=cost)
        for victim in victims_by_place[place]:
            self._take_from(victim)
        self._future = self._future.adding(key, place, offers[place])
        return True

    def _fewest_victims(self, key: InstanceKey, claim: Claim, candidates: list[_Victim]) -> list[_Victim] | None:
        """The earliest candidates that make room for the claim, with none that could be spared. None if all cannot."""
        if not _without(self._future, candidates).fits(key, claim):
            return None
        victims = list(candidates)
        for candidate in reversed(candidates):
            others = [victim for victim in victims if victim != candidate]
            if _without(self._future, others).fits(key, claim):
                victims = others
        return victims

    def _victims_for(self, key: InstanceKey, usage: MemoryUsage | None = None) -> list[_Victim]:
        """All that may give way to this instance, in the order of the module's docstring."""
        predecessor = self._instances[key].replaces
        idle: list[InstanceKey] = []
        busy: list[InstanceKey] = []
        surplus: list[_Victim] = []
        for other, workers in (usage or self._future).workers.items():
            state = self._instances[other]
            running = [place for place in workers if place in state.workers]
            if other == key or not running or len(running) < len(workers):  # A reservation is never taken away.
                continue
            is_on_its_way_out = other == predecessor or state.phase == "retired"
            fewest_workers = 1 if is_on_its_way_out else state.min_workers
            if state.phase != "loading":
                surplus += [_Victim(other, place) for place in reversed(running[fewest_workers:])]
            if other != predecessor and (state.phase == "retired" or not state.stays_loaded):
                (idle if self._is_idle(state) else busy).append(other)
        idle.sort(key=lambda other: self._instances[other].last_used_at)
        busy.sort(key=lambda other: _closing_rank(self._instances[other]))
        return [*map(_Victim, idle), *surplus, *map(_Victim, busy)]

    def _take_from(self, victim: _Victim) -> None:
        """Count the victim's memory as promised, and begin to free it if that may be done yet."""
        state = self._instances[victim.key]
        self._future = self._future.removing(*victim)
        if victim.place:
            self._decisions.shrink.append((victim.key, victim.place))
        elif self._is_idle(state):
            self._decisions.unload.add(victim.key)
        elif state.phase == "loaded" and self._has_had_turn(state):
            self._decisions.closed.add(victim.key)

    def _is_idle(self, state: InstanceState) -> bool:
        if state.calls or state.phase not in ("loaded", "retired"):
            return False
        has_paused = self._now - state.last_used_at >= min(PAUSE_SECONDS, state.idle_seconds)
        return state.phase == "retired" or has_paused or self._has_had_turn(state)

    def _has_had_turn(self, state: InstanceState) -> bool:
        return self._now - state.since >= min(MAX_TURN_SECONDS, max(MIN_TURN_SECONDS, TURN_LOADS * state.load_seconds))


def _closing_rank(state: InstanceState) -> tuple[int, float]:
    """Of the busy instances, a retired one goes first, since it takes no new calls anyway, and a loading one last."""
    return {"retired": 0, "loaded": 1}.get(state.phase, 2), state.since


def _without(usage: MemoryUsage, victims: Iterable[_Victim]) -> MemoryUsage:
    for victim in victims:
        usage = usage.removing(*victim)
    return usage
