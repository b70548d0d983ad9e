"""The scheduler and page pool, without a model: a page "holds" the prefix that was last computed into it."""

import random
from collections import Counter

import pytest

from treadle.kernels.batch import PAGE_TOKENS
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.page_pool import root_key
from treadle.workers.kv_cache.sequences import Sequence, Slot


class Simulation:
    def __init__(self, pages=1000, slots=4, batch_tokens=64, busy_tokens=16):
        self.scheduler = Scheduler(KvCacheManager(pages), slots, batch_tokens, busy_tokens)
        self.limits = slots, batch_tokens, busy_tokens
        self.stored = {}
        self.left = {}
        self.computed_tokens = 0

    def add(self, *prompts, tokens=1, tenant="", reads_cache=True, **more):
        slot = Slot(0, tuple(Sequence(list(prompt), root_key(tenant)) for prompt in prompts), reads_cache, **more)
        slot.tenant = tenant
        self.scheduler.add(slot)
        self.left[slot] = tokens
        return slot

    def remove(self, slot):
        self.scheduler.remove(slot)
        del self.left[slot]

    def step(self):
        chunks = self.scheduler.schedule()
        self.audit_step(chunks)
        for chunk in chunks:
            sequence = chunk.sequence
            for position in range(sequence.computed_tokens + chunk.token_count):
                cell = sequence.tables[0].pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                prefix = hash((sequence.root_key, *sequence.tokens[: position + 1]))
                if position >= sequence.computed_tokens:
                    assert self.scheduler.cache.pool.ref_count(cell[0]) == 1
                    self.stored[cell] = prefix
                assert self.stored[cell] == prefix
            self.computed_tokens += chunk.token_count
        self.scheduler.cache.commit(chunks)
        for slot, count in Counter(chunk.slot for chunk in chunks if chunk.is_last).items():
            assert count == len(slot.sequences)
            assert slot.pending_tokens == 0
            for sequence in slot.sequences:
                sequence.tokens.append(len(slot.sequences[0].tokens) % 2)
            self.left[slot] -= 1
            if not self.left[slot]:
                self.remove(slot)
        self.audit_pages()
        return chunks

    def finish(self):
        steps = 0
        while self.left:
            self.step()
            steps += 1
        return steps

    def audit_step(self, chunks):
        slots, batch_tokens, busy_tokens = self.limits
        assert chunks or not self.left
        assert len(self.scheduler.running) <= slots
        streams = {slot for slot in self.scheduler.running if slot.pending_tokens == len(slot.sequences)}
        assert streams <= {chunk.slot for chunk in chunks if chunk.is_last}
        prompts = [chunk for chunk in chunks if chunk.slot not in streams]
        if sum(chunk.token_count for chunk in prompts) > 1:  # One token always runs, whatever it costs.
            cost_tokens = sum(chunk.token_count * chunk.slot.token_cost for chunk in prompts)
            assert cost_tokens <= (busy_tokens if streams else batch_tokens)

    def audit_pages(self):
        pool = self.scheduler.cache.pool
        held = Counter(page for slot in self.left for sequence in slot.sequences for page in sequence.tables[0].pages)
        assert [pool.ref_count(page) for page in range(pool.total_pages)] == [
            held[page] for page in range(pool.total_pages)
        ]
        assert pool.available_pages == pool.total_pages - len(held)
        owners = {
            page: slot.tenant for slot in self.left for sequence in slot.sequences for page in sequence.tables[0].pages
        }
        assert self.scheduler.holdings().tenant_pages == dict(Counter(owners.values()))
        assert not any(sequence.tables[0].pages for slot in self.scheduler.waiting for sequence in slot.sequences)


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_reads_only_its_own_prefixes_ends_and_leaks_no_page(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        rng.choice([16, 20, 60]), rng.randint(1, 6), rng.choice([2, 17, 64]), rng.choice([1, 2, 16])
    )
    stems = [[rng.randrange(2) for _ in range(70)] for _ in range(3)]

    def prompt():
        return rng.choice(stems)[: rng.randint(1, 70)] + [rng.randrange(2) for _ in range(rng.randrange(12))]

    for _ in range(150):
        if rng.random() < 0.15:
            prompts = [prompt() for _ in range(rng.choice([1, 1, 2]))]
            cache = {"tenant": rng.choice("ab"), "reads_cache": rng.random() < 0.8, "writes_cache": rng.random() < 0.9}
            simulation.add(*prompts, tokens=rng.randint(1, 40), token_cost=rng.choice([1, 1, 1, 3]), **cache)
        if simulation.left and rng.random() < 0.03:
            simulation.remove(rng.choice(list(simulation.left)))
        simulation.step()
    simulation.finish()
    assert simulation.scheduler.cache.pool.available_pages == simulation.scheduler.cache.pool.total_pages


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation(slots=8)
    slots = [simulation.add([*range(160), *[user] * 5]) for user in range(8)]
    simulation.finish()
    assert simulation.computed_tokens == 160 + 8 * 5
    assert sorted(slot.sequences[0].cached_tokens for slot in slots) == [0] + [160] * 7


def test_a_follower_carries_on_when_the_prompt_that_it_waits_for_is_cancelled():
    simulation = Simulation()
    leader, _ = simulation.add(range(200)), simulation.add(range(200))
    simulation.step()
    simulation.remove(leader)
    simulation.finish()
    assert simulation.computed_tokens == 200


@pytest.mark.parametrize("options", [{"tenant": "other"}, {"reads_cache": False}])
def test_nothing_is_shared_with_another_tenant_or_with_the_cache_off(options):
    simulation = Simulation()
    simulation.add(range(100))
    simulation.finish()
    simulation.add(range(100), **options)
    simulation.finish()
    assert simulation.computed_tokens == 200


def test_a_short_prompt_is_not_held_up_by_a_long_one():
    simulation = Simulation()
    simulation.add(range(1000))
    simulation.step()
    short = simulation.add([7] * 20)
    simulation.step()
    assert short not in simulation.left


def test_a_long_prompt_is_not_starved_by_short_ones():
    simulation = Simulation()
    long = simulation.add(range(320))
    for step in range(10):
        simulation.add([1000 + step] * 60)
        simulation.step()
    assert long not in simulation.left


def test_the_newest_slot_is_the_one_preempted():
    simulation = Simulation(pages=4)
    _, newer = simulation.add([1] * 30, tokens=20), simulation.add([2] * 20, tokens=20)
    while not simulation.scheduler.preemptions:
        simulation.step()
    assert simulation.scheduler.waiting == [newer]
    simulation.finish()
    assert newer.sequences[0].cached_tokens == 0


def test_the_tenant_with_the_most_pages_is_the_one_preempted():
    simulation = Simulation(pages=6)
    large, _ = simulation.add([1] * 60, tokens=20, tenant="a"), simulation.add([2] * 20, tokens=20, tenant="b")
    while not simulation.scheduler.preemptions:
        simulation.step()
    assert simulation.scheduler.waiting == [large]


def test_a_tenant_that_waits_behind_its_own_pages_holds_back_no_other():
    simulation = Simulation(pages=10)
    simulation.add([1] * 90, tokens=50, tenant="a")
    simulation.step()
    simulation.add([2] * 90, tenant="a")
    for step in range(12):
        small = simulation.add([10 + step] * 5, tenant="b")
        simulation.step()
        assert small not in simulation.left


@pytest.mark.parametrize(("prompt_tokens", "victims"), [(16, 0), (32, 1), (48, 2), (144, 2), (145, 0)])
def test_no_more_slots_are_chosen_to_make_room_than_it_takes_and_none_in_vain(prompt_tokens, victims):
    """The two twins share six pages and have one each, and a bystander holds two of the pool's eleven."""
    simulation = Simulation(pages=11, batch_tokens=512)
    simulation.add([9] * 20, tokens=9, tenant="c")
    twins = [simulation.add([1] * 97, tokens=9)]
    simulation.step()
    twins.append(simulation.add([1] * 97, tokens=9))
    simulation.step()
    claimant = simulation.add([2] * prompt_tokens, tenant="b")
    assert simulation.scheduler.cache.victims_for(claimant, twins) == twins[:victims]


def test_small_requests_pass_one_that_waits_for_pages_but_not_for_ever():
    simulation = Simulation(pages=10)
    simulation.add([1] * 20, tokens=6)
    simulation.step()
    large, small = simulation.add([2] * 150), simulation.add([3] * 5)
    simulation.step()
    assert small not in simulation.left
    for step in range(40):
        simulation.add([10 + step] * 5, tokens=3)
        simulation.step()
    assert large not in simulation.left


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(pages=9)
    for prompt in ([1] * 49, [2] * 49, [1] * 49, [3] * 49):
        simulation.add(prompt)
        simulation.finish()
    again = [simulation.add([token] * 49) for token in (1, 2)]
    simulation.finish()
    assert [slot.sequences[0].cached_tokens for slot in again] == [48, 32]
