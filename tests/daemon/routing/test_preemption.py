"""Fair shares of slots and pages, and what tenants are charged: a real router and engine on the test's own clock."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count
from queue import SimpleQueue

import pytest

from tests.support.engines import run, start_engine
from tests.support.routing import RouterHarness
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.runtime.command_handler import CommandHandler

STEP_SECONDS = 0.125
RANDOM = SamplingParams(seed=4, temperature=1, ignore_eos=True)
BANS = replace(RANDOM, banned_strings=("e", "A ", "th", "o", "s"), mirostat=2, repeat_penalty=1.3)


def prompt_of(token_count, seed=0):
    return tuple(random.Random(seed).choices(range(3, 384), k=token_count))


class OneWorker(RouterHarness):
    """The pool holds 512 tokens, and a step computes at most 32 of prompts."""

    def __init__(self, model, slots=8, **more):
        super().__init__(workers=0, max_queue=64, **more)
        self.engine = start_engine(model, threads=1, slots=slots, pool_tokens=512, batch_tokens=32)
        self.handler = CommandHandler(self.engine, SimpleQueue())
        self.router.add_worker(0, slots, 512)
        self.ids = count()

    def ask(self, tenant, prompt_tokens, max_tokens, sampling=RANDOM, **more):
        id = next(self.ids)
        return self.submit(id, prompt_of(prompt_tokens, id), max_tokens, tenant=tenant, sampling=sampling, **more)

    def step(self):
        events = []
        for commands in self.router.take_commands().values():
            events += self.handler.handle(commands)
        if self.engine.requests:
            events += self.engine.step()
        status = WorkerStatus(holdings=self.engine.scheduler.holdings())
        report = ReportFrame.unpack(ReportFrame(status, tuple(events)).pack())
        self.router.record_holdings(0, report.status.holdings)
        self.router.deliver(0, report.events)
        self.wait(STEP_SECONDS)

    def steps_until(self, condition):
        for steps in range(3000):
            if condition():
                return steps
            self.step()
        raise AssertionError("it never came about")

    def has_ended(self, *requests):
        return all(self.endings(routed.request.id) for routed in requests)

    def assert_undisturbed(self, *requests):
        """Run them to their ends, and compare each with the same request alone."""
        self.steps_until(lambda: self.has_ended(*requests))
        for routed in requests:
            served = GenerationEvent.joined(self.events[routed.request.id])
            (alone,) = run(self.engine, replace(routed.request, cache_prompt=False))
            assert (served.tokens, served.text, served.logprobs) == (alone.tokens, alone.text, alone.logprobs)
            assert (served.finish.reason, served.finish.embedding) == (alone.finish.reason, alone.finish.embedding)
            assert (served.progress and served.progress.logprobs) == (alone.progress and alone.progress.logprobs)
            assert (served.finish.cached_tokens, len(self.endings(routed.request.id))) == (0, 1)


@pytest.mark.parametrize("sampling", [RANDOM, BANS], ids=["plain", "held tokens"])
def test_a_tenant_with_every_slot_gives_up_as_many_as_another_is_owed_and_no_byte_changes(tiny_file, sampling):
    worker = OneWorker(tiny_file, queue_seconds=1)
    choices = [worker.ask("a", 17, 30, sampling, logprobs=2, stops=("e no",)) for _ in range(8)]
    worker.steps_until(lambda: all(routed.tokens for routed in choices))
    others = [worker.ask("b", 5, 12) for _ in range(3)]
    assert worker.steps_until(lambda: all(routed.tokens for routed in others)) <= 6
    assert [routed.preemptions for routed in choices] == [0] * 5 + [1] * 3
    worker.assert_undisturbed(*choices, *others)
    assert worker.router.preemptions == 3


@pytest.mark.parametrize("steps_before", [3, 20], ids=["in prefill", "decoding"])
def test_a_tenant_with_most_pages_gives_way_to_one_within_its_share_and_no_byte_changes(tiny_file, steps_before):
    worker = OneWorker(tiny_file, queue_seconds=2)
    large = worker.ask("a", 375, 60)
    worker.steps_until(lambda: worker.now >= steps_before * STEP_SECONDS)
    assert worker.ledger.account_of("a").pages[0] >= 24
    small = worker.ask("b", 190, 30)
    assert worker.steps_until(lambda: small.tokens) <= 5 + 6  # the wait, and then its own prefill
    worker.assert_undisturbed(large, small)
    assert (large.preemptions, small.preemptions) == (1, 0)
    assert worker.ledger.account_of("a").prompt_tokens == 375


def test_a_lone_tenant_has_every_slot_and_page_and_is_never_preempted(tiny_file):
    worker = OneWorker(tiny_file, slots=2)
    requests = [worker.ask("a", 490, 20) for _ in range(3)]
    worker.step()
    assert (worker.ledger.account_of("a").slots, worker.ledger.account_of("a").pages) == (2, {0: 31})
    worker.steps_until(lambda: worker.has_ended(*requests))
    assert (worker.router.preemptions, worker.engine.computed_tokens) == (0, 3 * (490 + 19))


def test_two_tenants_that_cannot_both_fit_take_turns_and_do_not_thrash(tiny_file):
    worker = OneWorker(tiny_file)
    first, second = (worker.ask(tenant, 300, 150, cache_prompt=False) for tenant in "ab")
    worker.steps_until(lambda: second.tokens)
    assert 40 <= len(first.tokens) <= 50  # a turn of five seconds
    worker.steps_until(lambda: worker.has_ended(first, second))
    assert worker.router.preemptions <= 6
    assert worker.engine.steps <= 1.5 * 2 * (10 + 150)
    worker.assert_undisturbed(first, second)


def test_an_embedding_that_loses_its_work_to_an_endless_line_of_small_requests_still_ends(tiny_file):
    worker = OneWorker(tiny_file)
    embedding = worker.ask("a", 480, 0, pooling="mean")
    for _ in range(12):
        small = worker.ask("b", 60, 1)
        worker.steps_until(lambda small=small: worker.has_ended(small))
    assert worker.has_ended(embedding)
    assert embedding.preemptions
    worker.assert_undisturbed(embedding)


def test_the_queue_timeout_covers_waiting_for_pages(tiny_file):
    worker = OneWorker(tiny_file, queue_seconds=2)
    running, waiting = worker.ask("a", 300, 40), worker.ask("a", 300, 1)
    assert worker.steps_until(lambda: worker.has_ended(waiting)) == 2 / STEP_SECONDS
    assert waiting.is_unserved
    assert worker.events[1][0].finish.detail == "no room came free in the KV cache in 2 seconds"
    worker.assert_undisturbed(running, worker.ask("a", 5, 1))
    assert worker.ledger.account_of("a").prompt_tokens == 300 + 5


def test_a_cancelled_prompt_is_charged_as_far_as_it_was_computed(tiny_file):
    worker = OneWorker(tiny_file)
    routed = worker.ask("a", 500, 10)
    for _ in range(3):
        worker.step()
    worker.router.cancel(routed.request.id)
    worker.step()
    account = worker.ledger.account_of("a")
    assert account.prompt_tokens == account.served_tokens == worker.engine.computed_tokens == 3 * 32


@pytest.mark.parametrize("steps", [2, 8], ids=["in prefill", "in decode"])
@pytest.mark.parametrize("cached_tokens", [0, 48])
def test_a_moved_request_does_not_count_its_own_pages_as_cached(tiny_file, cached_tokens, steps):
    worker = OneWorker(tiny_file)
    prompt = prompt_of(200)
    run(worker.engine, EngineRequest(99, prompt[: cached_tokens + 1], 1, tenant="a"))
    routed = worker.submit(0, prompt, 20, tenant="a", sampling=RANDOM)
    served_before = routed.account.served_tokens - 220  # The prompt and the answer are charged ahead.
    for _ in range(steps):
        worker.step()
    assert bool(routed.tokens) == (steps == 8)
    worker.router.evacuate(0, "it was silent")
    worker.router.set_accepting(0, True)  # It comes back to its own pages, as it would with a shared folder.
    worker.steps_until(lambda: worker.has_ended(routed))
    assert (routed.failover.moves, worker.events[0][-1].finish.cached_tokens) == (1, cached_tokens)
    assert routed.account.served_tokens - served_before == 220 - cached_tokens


def test_tokens_that_banned_phrases_take_back_are_charged(tiny_file):
    worker = OneWorker(tiny_file)
    routed = worker.ask("a", 10, 60, BANS)
    worker.steps_until(lambda: worker.has_ended(routed))
    account = worker.ledger.account_of("a")
    assert account.generated_tokens == worker.engine.generated_tokens > len(routed.tokens)
    assert account.served_tokens == 10 + worker.engine.generated_tokens


@pytest.mark.parametrize("seed", range(8))
def test_under_any_traffic_every_request_gets_its_own_bytes_and_the_ledger_balances(tiny_file, seed):
    rng = random.Random(seed)
    worker = OneWorker(tiny_file, slots=rng.choice([2, 4, 8]))
    kinds = [
        {},
        {"sampling": BANS},
        {"cache_prompt": False},
        {"scores_prompt": True, "logprobs": 1},
        {"sampling": replace(RANDOM, cfg_scale=2), "negative_prompt": (5, 6)},
    ]
    requests = []
    for _ in range(14):
        tenant, prompt_tokens = rng.choice("aaabc"), rng.choice([5, 60, 150, 350])
        requests.append(worker.ask(tenant, prompt_tokens, rng.randint(1, 60), **rng.choice(kinds)))
        for _ in range(rng.randrange(8)):
            worker.step()
    worker.steps_until(lambda: worker.has_ended(*requests))
    accounts = [worker.ledger.account_of(tenant) for tenant in "abc"]
    prompt_tokens = sum(len(prompt) for routed in requests for prompt in routed.request.prompts)
    assert sum(account.prompt_tokens for account in accounts) == prompt_tokens
    assert [(account.requests, account.slots, account.pages) for account in accounts] == [(0, 0, {})] * 3
    assert worker.router.preemptions <= len(requests)
    worker.assert_undisturbed(*requests)


@pytest.mark.parametrize("seed", range(20))
def test_tenants_that_never_finish_settle_at_their_shares_of_the_slots_with_no_needless_preemption(seed):
    rng = random.Random(seed)
    workers, slots = rng.randint(1, 3), rng.randint(1, 8)
    harness, ids = RouterHarness(workers, slots, max_queue=999), count()
    wanted = Counter()

    def settle():
        for _ in range(5):
            harness.wait(1)
            for worker_id, commands in harness.router.take_commands().items():
                finish = Finish("cancelled", is_preempted=True)
                harness.router.deliver(worker_id, [GenerationEvent(id, finish=finish) for id in commands.preempt])
        return {tenant: harness.ledger.account_of(tenant).slots for tenant in wanted}

    for tenant in "abcde":
        wanted[tenant] = rng.randint(1, 20)
        for _ in range(wanted[tenant]):
            harness.submit(next(ids), tenant=tenant)
        preemptions_before = harness.router.preemptions
        held = settle()
        share = workers * slots // len(wanted)
        assert sum(held.values()) == min(workers * slots, wanted.total())
        assert all(held[name] >= min(share, wanted[name]) for name in wanted)
        assert all(held.values()) or max(held.values()) == 1
        assert settle() == held
        assert harness.router.preemptions - preemptions_before <= held[tenant]
