"""The registry's policy: single decisions, and seeded simulations of a daemon that obeys them."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from math import inf

import pytest

from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.placement.inventory import Memory
from treadle.daemon.registry.memory_usage import Limits
from treadle.daemon.registry.policy import InstanceState, decide

NOW = 1000.0
GPUS = [WorkerResources("node", index) for index in range(3)]


def limits_of(*gpu_bytes, max_models=None):
    return Limits({Memory("", index): size for index, size in enumerate(gpu_bytes)}, max_models)


def offers(size_bytes, gpus=1):
    return {place: {Memory("", place.index): size_bytes} for place in GPUS[:gpus]}


def waiting(name, size_bytes, gpus=1, **others):
    return InstanceState(name, "waiting", offers(size_bytes, gpus), **{"since": NOW} | others)


def loaded(name, size_bytes, on=(0,), gpus=1, **others):
    all_offers = offers(size_bytes, gpus)
    workers = {GPUS[index]: all_offers[GPUS[index]] for index in on}
    fields = {"since": 0.0, "last_used_at": 0.0, "wanted_workers": len(on)} | others
    return InstanceState(name, fields.pop("phase", "loaded"), all_offers, workers=workers, **fields)


def decide_for(limits, *states, **named):
    return decide({state.name: state for state in states} | named, limits, NOW)


def test_small_models_share_a_gpu():
    decisions = decide_for(limits_of(10), loaded("a", 4), waiting("b", 3), waiting("c", 3))
    assert (decisions.room["b"], decisions.room["c"], decisions.unload) == ([GPUS[0]], [GPUS[0]], set())


def test_a_model_takes_an_empty_gpu_before_it_shares_one():
    assert decide_for(limits_of(10, 10), loaded("a", 4, gpus=2), waiting("b", 4, gpus=2)).room["b"][0] == GPUS[1]


def test_the_least_recently_used_idle_model_makes_room_and_the_newcomer_waits_until_it_has_gone():
    older, newer = loaded("older", 4, last_used_at=10), loaded("newer", 4, last_used_at=20)
    decisions = decide_for(limits_of(10), newer, older, waiting("b", 4))
    assert (decisions.unload, decisions.room["b"]) == ({"older"}, [])
    decisions = decide_for(limits_of(10), newer, replace(older, phase="stopping"), waiting("b", 4))
    assert (decisions.unload, decisions.room["b"]) == (set(), [])


def test_a_small_model_is_not_unloaded_if_that_would_not_help():
    models = loaded("small", 1, last_used_at=10), loaded("large", 8, last_used_at=20)
    assert decide_for(limits_of(10), *models, waiting("b", 8)).unload == {"large"}


def test_a_busy_model_is_closed_only_after_its_turn_and_never_unloaded():
    fresh = decide_for(limits_of(10), loaded("a", 8, calls=1, since=NOW - 5, load_seconds=2), waiting("b", 8))
    old = decide_for(limits_of(10), loaded("a", 8, calls=1, since=NOW - 9, load_seconds=2), waiting("b", 8))
    assert (fresh.closed, fresh.unload, old.closed, old.unload) == (set(), set(), {"a"}, set())


def test_a_later_model_may_not_take_the_room_that_an_earlier_one_waits_for():
    decisions = decide_for(limits_of(10), loaded("a", 5, calls=1), waiting("large", 8, since=1), waiting("small", 4))
    assert (decisions.closed, decisions.room["small"]) == ({"a"}, [])


def test_a_model_that_stays_loaded_is_named_in_the_refusal():
    decisions = decide_for(limits_of(10), loaded("pinned", 7, stays_loaded=True), loaded("idle", 2), waiting("b", 4))
    assert (decisions.refused, decisions.unload) == ({"b": ["pinned"]}, set())


def test_a_replacement_takes_one_of_two_workers_and_is_refused_the_only_one():
    successor = waiting("a", 8, gpus=2, replaces="a", wanted_workers=2)
    decisions = decide_for(limits_of(10, 10), loaded("a", 8, on=(0, 1), gpus=2, min_workers=2), new=successor)
    assert (decisions.shrink, decisions.unload, decisions.refused) == ([("a", GPUS[1])], set(), {})
    decisions = decide_for(limits_of(10), loaded("a", 8), new=waiting("a", 8, replaces="a"))
    assert (decisions.shrink, decisions.unload, decisions.refused) == ([], set(), {"new": ["a"]})


def test_a_replacement_does_not_count_against_the_most_models():
    decisions = decide_for(limits_of(10, max_models=1), loaded("a", 1), new=waiting("a", 1, replaces="a"))
    assert decisions.room["new"] == [GPUS[0]]


def test_a_model_larger_than_the_memory_runs_only_alone():
    assert decide_for(limits_of(10), waiting("huge", 30)).room["huge"] == [GPUS[0]]
    assert decide_for(limits_of(10), loaded("a", 1), waiting("huge", 30)).unload == {"a"}


def test_an_extra_worker_displaces_only_a_model_that_has_long_been_idle():
    growing = loaded("a", 8, gpus=2, calls=9, wanted_workers=2)
    for idle_seconds, unloaded in ((5, set()), (500, {"b"})):
        other = loaded("b", 8, on=(1,), gpus=2, last_used_at=NOW - idle_seconds)
        assert decide_for(limits_of(10, 10), growing, other).unload == unloaded


# Simulations.

TICK_SECONDS = 0.25
CALL_SECONDS = 3.0
LOAD_SECONDS = 1.0


@dataclass(eq=False)
class Simulated:
    """A model with its one instance. Workers take a while to load, and to leave."""

    name: str
    size_bytes: int
    call_chance: float
    stays_loaded: bool
    wanted_workers: int
    phase: str = "unloaded"
    since: float = 0.0
    last_used_at: float = -inf
    is_closed: bool = False
    workers: list = field(default_factory=list)
    leaving: dict = field(default_factory=dict)  # when each will have gone
    ready_at: float = inf
    waiting_calls: list = field(default_factory=list)  # when each came
    call_ends: list = field(default_factory=list)

    def state(self, gpus):
        all_offers = offers(self.size_bytes, gpus)
        return InstanceState(
            self.name,
            self.phase,
            all_offers,
            self.since,
            {place: all_offers[place] for place in self.workers},
            {place: all_offers[place] for place in self.leaving},
            self.wanted_workers,
            stays_loaded=self.stays_loaded,
            calls=len(self.call_ends),
            last_used_at=self.last_used_at,
            load_seconds=LOAD_SECONDS,
        )

    def advance(self, now, rng):
        self.leaving = {place: gone_at for place, gone_at in self.leaving.items() if gone_at > now}
        if self.call_ends:
            self.last_used_at = now
        self.call_ends = [end for end in self.call_ends if end > now]
        if rng.random() < self.call_chance:
            self.waiting_calls.append(now)
        if self.phase == "stopping" and not self.leaving:
            self.phase = "unloaded"
        if self.phase == "unloaded" and self.waiting_calls:
            self.phase, self.since = "waiting", self.waiting_calls[0]
        if self.phase == "loading" and now >= self.ready_at:
            self.phase, self.since, self.last_used_at = "loaded", now, now
        if self.phase == "loaded" and not self.is_closed:
            self.call_ends += [now + rng.uniform(0, CALL_SECONDS) for _ in self.waiting_calls]
            self.waiting_calls = []

    def obey(self, decisions, now):
        self.is_closed = self.name in decisions.closed
        if self.name in decisions.refused:
            self.phase, self.waiting_calls = "unloaded", []
        gone = [place for name, place in decisions.shrink if name == self.name]
        if self.name in decisions.unload:
            assert self.phase == "loaded" and not self.call_ends and not self.stays_loaded
            self.phase, gone = "stopping", list(self.workers)
        for place in gone:
            self.workers.remove(place)
            self.leaving[place] = now + 0.5
        assert self.workers or self.phase not in ("loading", "loaded")
        self.workers += decisions.room.get(self.name, [])[: self.wanted_workers - len(self.workers)]
        if self.phase == "waiting" and self.workers:
            self.phase, self.ready_at = "loading", now + LOAD_SECONDS


@pytest.mark.parametrize("seed", range(24))
def test_memory_is_never_overdrawn_and_no_call_waits_for_ever(seed):
    rng = random.Random(seed)
    gpus = rng.randint(1, 3)
    limits = limits_of(*[10] * gpus, max_models=rng.choice([None, 1, 2, 3]))
    models = [
        Simulated(f"m{index}", rng.randint(1, 10), rng.choice([0.02, 0.3, 1]), rng.random() < 0.1, rng.randint(1, gpus))
        for index in range(rng.randint(2, 6))
    ]
    # Each model ahead in the line may load, have its turn, finish its calls and leave.
    longest_wait_seconds = (len(models) + 1) * (LOAD_SECONDS + 4 * LOAD_SECONDS + CALL_SECONDS + 1.5)
    for tick in range(400):
        now = tick * TICK_SECONDS
        for model in models:
            model.advance(now, rng)
        present = [model for model in models if model.phase != "unloaded"]
        decisions = decide({model.name: model.state(gpus) for model in present}, limits, now)
        for name, names_in_the_way in decisions.refused.items():
            assert all(model.stays_loaded for model in models if model.name in names_in_the_way), name
        for model in models:
            model.obey(decisions, now)

        taken = Counter()
        for model in models:
            taken.update(dict.fromkeys([*model.workers, *model.leaving], model.size_bytes))
            assert not model.waiting_calls or now - model.waiting_calls[0] <= longest_wait_seconds, model.name
        assert max(taken.values(), default=0) <= 10
        assert sum(bool(model.workers or model.leaving) for model in models) <= (limits.max_models or inf)
