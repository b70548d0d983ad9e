"""The router's queue, its choice of worker and its failover, on a clock of the test's own."""

import random
from collections import Counter

import pytest

from tests.support.routing import LONG, POOL_TOKENS, RouterHarness
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.events import Finish, GenerationEvent, PromptProgress


def test_waiting_requests_get_slots_in_the_order_that_they_came():
    harness = RouterHarness(slots=2)
    requests = [harness.submit(id) for id in range(4)]
    assert harness.sent() == {0: [0, 1]}
    harness.finish(requests[1])
    assert harness.sent() == {0: [2]}


@pytest.mark.parametrize("max_queue", [0, 3])
def test_a_request_beyond_the_slots_and_the_queue_is_refused(max_queue):
    harness = RouterHarness(slots=2, max_queue=max_queue)
    for id in range(2 + max_queue):
        harness.submit(id)
    with pytest.raises(QueueFullError):
        harness.submit(99)


def test_a_request_cancelled_in_the_queue_never_reaches_a_worker():
    harness = RouterHarness()
    first, _ = harness.submit(0), harness.submit(1)
    harness.router.cancel(1)
    harness.finish(first)
    assert harness.sent() == {0: [0]}
    assert harness.endings(1) == ["cancelled"]


def test_unrelated_requests_spread_over_the_workers():
    harness = RouterHarness(workers=3, slots=4)
    assert [harness.submit(id).lease.worker_id for id in range(6)] == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "worker"),
    [({}, 1), ({"tenant": "other"}, 0), ({"cache_salt": "other"}, 0), ({"cache_prompt": False}, 0)],
)
def test_a_conversation_returns_to_the_worker_whose_cache_it_may_use(changes, worker):
    harness = RouterHarness(workers=2, slots=4)
    for routed in [harness.submit(0), harness.submit(1, LONG)]:
        harness.finish(routed)
    assert harness.submit(2, (*LONG, 7, 7), **changes).lease.worker_id == worker


def test_a_popular_prefix_spreads_before_its_worker_is_full():
    harness = RouterHarness(workers=2, slots=16)
    workers = [harness.submit(id, (*LONG, id)).lease.worker_id for id in range(12)]
    assert workers[:3] == [0, 0, 0]
    assert 5 <= workers.count(1) <= 6


def test_a_prefix_is_forgotten_once_a_pool_of_other_prompts_has_followed_it():
    harness = RouterHarness(workers=2, slots=1)
    blocker = harness.submit(0)
    harness.finish(harness.submit(1, LONG))
    harness.finish(harness.submit(2, (9,) * POOL_TOKENS))
    harness.finish(blocker)
    assert harness.submit(3, LONG).lease.worker_id == 0


def test_a_dead_workers_request_resumes_ahead_of_the_queue_with_its_tokens():
    harness = RouterHarness()
    harness.submit(0)
    harness.submit(1)
    harness.router.deliver(0, [GenerationEvent(0, (5, 6), "ab")])
    harness.now += 2
    harness.router.remove_worker(0, "it died")
    harness.router.add_worker(0, 1, POOL_TOKENS)
    (request,) = harness.router.take_commands()[0].submit
    assert (request.id, request.resume_tokens, request.resume_seconds) == (0, (5, 6), 2)


def test_a_dead_workers_prompt_resumes_its_reports_where_they_were():
    harness = RouterHarness()
    harness.submit(0, LONG, scores_prompt=True)
    for tokens in (64, 128):
        harness.router.deliver(0, [GenerationEvent(0, progress=PromptProgress(tokens, 0, 0.1))])
    harness.router.remove_worker(0, "it died")
    harness.router.add_worker(0, 1, POOL_TOKENS)
    (request,) = harness.router.take_commands()[0].submit
    assert (request.resume_tokens, request.resume_prompt_tokens) == ((), 128)


def test_a_conversation_waits_a_little_for_its_full_worker_and_lets_others_pass():
    harness = RouterHarness(workers=2)
    harness.finish(harness.submit(0, LONG))
    blocker, turn = harness.submit(1), harness.submit(2, (*LONG, 7))
    assert (blocker.lease.worker_id, turn.lease) == (0, None)
    harness.finish(other := harness.submit(3))
    harness.finish(blocker)
    assert (other.lease.worker_id, turn.lease.worker_id) == (1, 0)
    next_turn = harness.submit(4, (*LONG, 8))
    harness.wait(0.1)
    assert next_turn.lease is None
    harness.wait(5)
    assert next_turn.lease.worker_id == 1


def test_a_fast_worker_takes_the_load_until_a_slow_one_is_the_better_bet():
    harness = RouterHarness(workers=2, slots=64)
    harness.router.deliver(0, [], speed=100)
    harness.router.deliver(1, [], speed=400)
    harness.wait(0)
    workers = [harness.submit(id).lease.worker_id for id in range(60)]
    assert set(workers[:12]) == {1}
    assert 5 <= workers.count(0) <= 15


def test_tenants_are_served_equal_tokens_whatever_they_queue():
    harness, rng = RouterHarness(slots=4, max_queue=2000), random.Random(0)
    sizes = {"flood": (20, 20, 1200), "long": (900, 300, 100), "short": (20, 20, 700)}
    ids = iter(range(10**6))
    for tenant, (prompt, answer, count) in sizes.items():
        for _ in range(count):
            harness.submit(next(ids), (1,) * prompt, answer, tenant=tenant)
    served = Counter()
    while served.total() < 60_000:
        routed = rng.choice(harness.router.slots(0))
        request = routed.request
        harness.router.deliver(0, [GenerationEvent(request.id, (1,) * request.max_tokens, finish=Finish("length"))])
        served[request.tenant] += len(request.prompt) + request.max_tokens
    assert max(served.values()) - min(served[tenant] for tenant in sizes) <= 2 * 1200


def test_a_tenant_that_was_idle_is_next_but_has_saved_nothing_up():
    harness = RouterHarness(max_queue=999)
    for id in range(100):
        harness.submit(id, max_tokens=0, tenant="busy")
    for _ in range(50):
        harness.finish(harness.router.slots(0)[0])
    for id in range(100, 150):
        harness.submit(id, max_tokens=0, tenant="back")
    order = []
    for _ in range(20):
        harness.finish(harness.router.slots(0)[0])
        order.append(harness.router.slots(0)[0].request.tenant)
    assert "back" in order[:2]
    assert 9 <= order.count("back") <= 11


def test_a_tenant_that_fills_the_queue_gives_way_to_another():
    harness = RouterHarness(max_queue=4)
    hogs = [harness.submit(id, tenant="hog") for id in range(5)]
    harness.submit(5, tenant="other"), harness.submit(6, tenant="other")
    assert [hog.is_unserved for hog in hogs] == [False, False, False, True, True]
    for tenant in ("hog", "other"):
        with pytest.raises(QueueFullError):
            harness.submit(7, tenant=tenant)
    assert harness.router.queued_requests == 4


def test_a_request_waits_only_so_long_for_a_slot():
    harness = RouterHarness()
    harness.submit(0)
    early = harness.submit(1)
    harness.wait(599)
    harness.submit(2)
    harness.wait(1)
    assert (early.is_unserved, harness.events[1][0].finish.detail) == (True, "no slot came free in 600 seconds")
    assert harness.endings(0) == harness.endings(2) == []


def test_a_moved_request_waits_as_long_again_and_no_longer():
    harness = RouterHarness(workers=2)
    _, moved = harness.submit(0), harness.submit(1)
    harness.wait(500)
    harness.router.remove_worker(moved.lease.worker_id, "killed")
    harness.wait(599)
    assert harness.endings(1) == []
    harness.wait(1)
    assert (harness.endings(0), harness.events[1][0].finish.detail) == ([], "no slot came free in 600 seconds")


@pytest.mark.parametrize("blame", ["unproven", "all"])
def test_a_request_that_kills_two_workers_fails_by_itself(blame):
    """Whichever worker has the poison dies before it reports anything."""
    harness = RouterHarness(workers=3, slots=8)
    others = [harness.submit(id) for id in range(9)]
    harness.stream(*others[:6])
    poison, deaths = harness.submit(99), 0
    while not harness.endings(99):
        if poison.lease:
            harness.router.remove_worker(poison.lease.worker_id, "it crashed", blame)
            deaths += 1
        harness.stream(*(other for other in others if other.lease))
    assert (deaths, harness.events[99][-1].finish.detail) == (
        2,
        "2 workers died while serving this request: it crashed",
    )
    for _ in others:
        harness.stream(*(other for other in others if other.lease))
    assert not any(map(harness.endings, range(9)))
    assert harness.router.busy_slots(next(other.lease.worker_id for other in others if other.lease)) == 8


def test_a_suspect_is_not_blamed_for_a_death_that_a_newcomer_may_have_caused():
    harness = RouterHarness(slots=2)
    harness.submit(0)
    for id, ended in [(1, []), (2, []), (3, ["error"])]:
        harness.submit(id)
        harness.router.remove_worker(0, "it crashed")
        harness.router.cancel(id)
        assert harness.endings(0) == ended
        harness.router.add_worker(0, 2, POOL_TOKENS)


def test_workers_that_die_together_are_one_death_to_a_request():
    harness = RouterHarness(workers=3, suspect_hold_seconds=0.2)
    routed = harness.submit(0)
    harness.router.remove_worker(0, "it was killed")
    harness.wait(0.02)
    harness.router.remove_worker(1, "it was killed")
    harness.wait(0.2)
    assert (harness.endings(0), routed.lease, routed.failover.strikes) == ([], (2, 0), 1)


def test_a_stream_that_gets_on_between_deaths_outlives_any_number():
    harness = RouterHarness()
    routed = harness.submit(0, max_tokens=999)
    for _ in range(20):
        harness.stream(routed)
        harness.router.remove_worker(0, "it died")
        harness.router.add_worker(0, 1, POOL_TOKENS)
    assert (harness.endings(0), len(routed.tokens), harness.router.failovers) == ([], 60, 20)


def test_a_begun_answer_waits_for_a_worker_of_its_kind_while_there_is_one():
    harness = RouterHarness(workers=0)
    for worker, kind in enumerate(["avx2", "avx2", "cuda"]):
        harness.router.add_worker(worker, 1, POOL_TOKENS, kind)
    moved, blocker = harness.submit(0), harness.submit(1)
    harness.stream(moved, blocker)
    harness.router.remove_worker(0, "it died")
    assert moved.lease is None
    harness.finish(blocker)
    assert moved.lease.worker_id == 1
    harness.router.remove_worker(1, "it was cut off", "none")
    assert moved.lease.worker_id == 2


def test_a_worker_whose_requests_were_moved_gets_none_until_it_has_dropped_them():
    harness = RouterHarness()
    routed = harness.submit(0)
    harness.router.evacuate(0, "it is silent")
    harness.router.set_accepting(0, True)
    assert (harness.router.take_commands()[0].cancel, routed.lease) == ((0,), None)
    harness.router.deliver(0, [GenerationEvent(0, (5,), finish=Finish("cancelled"))])
    assert (harness.sent(), harness.events[0]) == ({0: [0]}, [])


def test_a_request_that_returns_at_once_is_not_hit_by_the_cancellation_of_its_last_stay():
    harness = RouterHarness()
    harness.submit(0)
    harness.sent()
    harness.router.evacuate(0, "it is silent")
    harness.router.set_accepting(0, True)
    harness.router.deliver(0, [GenerationEvent(0, (5,), finish=Finish("length"))])
    commands = harness.router.take_commands()[0]
    assert ([request.id for request in commands.submit], commands.cancel) == ([0], ())


def test_a_moved_answer_is_timed_over_all_its_workers():
    harness = RouterHarness(workers=2)
    harness.wait(1)
    routed = harness.submit(0)
    harness.wait(2)
    harness.stream(routed)
    harness.wait(10)
    harness.router.remove_worker(0, "it died")
    harness.wait(1)
    harness.router.deliver(
        1, [GenerationEvent(0, (7,), finish=Finish("length", prompt_seconds=0.9, generation_seconds=0.1))]
    )
    assert harness.events[0][-1] == GenerationEvent(
        0, (7,), finish=Finish("length", prompt_seconds=2, generation_seconds=11)
    )


@pytest.mark.parametrize(("kind", "workers"), [("cuda", [0, 1, 0, 0]), ("avx2", [0, 0, 0, 0])])
def test_a_worker_that_was_once_slower_than_another_of_its_kind_is_tried_again(kind, workers):
    harness = RouterHarness(workers=0)
    for worker, (its_kind, speed) in enumerate([("cuda", 5000), (kind, 50)]):
        harness.router.add_worker(worker, 8, POOL_TOKENS, its_kind)
        harness.router.deliver(worker, [], speed)
    harness.wait(61)
    assert [harness.submit(id).lease.worker_id for id in range(4)] == workers


def test_a_long_outage_ends_the_waiting_requests_and_refuses_more_until_a_worker_returns():
    harness = RouterHarness()
    routed = harness.submit(0)
    harness.router.remove_worker(0, "it died")
    harness.wait(100)
    harness.wait(59)
    harness.wait(9, is_worker_loading=True)
    assert harness.endings(0) == []
    harness.wait(0)
    assert harness.endings(0) == ["error"]
    assert routed.is_unserved
    with pytest.raises(UnavailableError):
        harness.submit(1)
    harness.router.add_worker(0, 1, POOL_TOKENS)
    assert harness.submit(2).lease == (0, 0)
