import random
from collections import Counter

import pytest

from tests.support.routing import LONG, POOL_TOKENS, Bench
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.events import Finish, GenerationEvent, PromptProgress


def test_waiting_requests_get_slots_in_the_order_that_they_came():
    bench = Bench(slots=2)
    tickets = [bench.submit(id) for id in range(4)]
    assert bench.sent() == {0: [0, 1]}
    bench.finish(tickets[1])
    assert bench.sent() == {0: [2]}


@pytest.mark.parametrize("max_queue", [0, 3])
def test_a_request_beyond_the_slots_and_the_queue_is_refused(max_queue):
    bench = Bench(slots=2, max_queue=max_queue)
    for id in range(2 + max_queue):
        bench.submit(id)
    with pytest.raises(QueueFullError):
        bench.submit(99)


def test_a_request_cancelled_in_the_queue_never_reaches_a_worker():
    bench = Bench()
    first, _ = bench.submit(0), bench.submit(1)
    bench.router.cancel(1)
    bench.finish(first)
    assert bench.sent() == {0: [0]}
    assert bench.endings(1) == ["cancelled"]


def test_unrelated_requests_spread_over_the_workers():
    bench = Bench(workers=3, slots=4)
    assert [bench.submit(id).lease[0] for id in range(6)] == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "worker"),
    [({}, 1), ({"tenant": "other"}, 0), ({"cache_salt": "other"}, 0), ({"cache_prompt": False}, 0)],
)
def test_a_conversation_returns_to_the_worker_whose_cache_it_may_use(changes, worker):
    bench = Bench(workers=2, slots=4)
    for ticket in [bench.submit(0), bench.submit(1, LONG)]:
        bench.finish(ticket)
    assert bench.submit(2, (*LONG, 7, 7), **changes).lease[0] == worker


def test_a_popular_prefix_spreads_before_its_worker_is_full():
    bench = Bench(workers=2, slots=16)
    workers = [bench.submit(id, (*LONG, id)).lease[0] for id in range(12)]
    assert workers[:3] == [0, 0, 0]
    assert 5 <= workers.count(1) <= 6


def test_a_prefix_is_forgotten_once_a_pool_of_other_prompts_has_followed_it():
    bench = Bench(workers=2, slots=1)
    blocker = bench.submit(0)
    bench.finish(bench.submit(1, LONG))
    bench.finish(bench.submit(2, (9,) * POOL_TOKENS))
    bench.finish(blocker)
    assert bench.submit(3, LONG).lease[0] == 0


def test_a_dead_workers_request_resumes_ahead_of_the_queue_with_its_tokens():
    bench = Bench()
    bench.submit(0)
    bench.submit(1)
    bench.router.deliver(0, [GenerationEvent(0, (5, 6), "ab")])
    bench.router.lose(0, "it died")
    bench.router.join(0, 1, POOL_TOKENS)
    (request,) = bench.router.take_commands()[0].submit
    assert (request.id, request.resume_tokens) == (0, (5, 6))


def test_a_dead_workers_prompt_resumes_its_reports_where_they_were():
    bench = Bench()
    bench.submit(0, LONG, scores_prompt=True)
    for tokens in (64, 128):
        bench.router.deliver(0, [GenerationEvent(0, progress=PromptProgress(tokens, 0, 0.1))])
    bench.router.lose(0, "it died")
    bench.router.join(0, 1, POOL_TOKENS)
    (request,) = bench.router.take_commands()[0].submit
    assert (request.resume_tokens, request.resume_prompt_tokens) == ((), 128)


def test_a_conversation_waits_a_little_for_its_full_worker_and_lets_others_pass():
    bench = Bench(workers=2)
    bench.finish(bench.submit(0, LONG))
    blocker, turn = bench.submit(1), bench.submit(2, (*LONG, 7))
    assert (blocker.lease[0], turn.lease) == (0, None)
    bench.finish(other := bench.submit(3))
    bench.finish(blocker)
    assert (other.lease[0], turn.lease[0]) == (1, 0)
    impatient = bench.submit(4, (*LONG, 8))
    bench.wait(0.1)
    assert impatient.lease is None
    bench.wait(5)
    assert impatient.lease[0] == 1


def test_a_fast_worker_takes_the_load_until_a_slow_one_is_the_better_bet():
    bench = Bench(workers=2, slots=64)
    bench.router.deliver(0, [], speed=100)
    bench.router.deliver(1, [], speed=400)
    bench.wait(0)
    workers = [bench.submit(id).lease[0] for id in range(60)]
    assert set(workers[:12]) == {1}
    assert 5 <= workers.count(0) <= 15


def test_tenants_are_served_equal_tokens_whatever_they_queue():
    bench, rng = Bench(slots=4, max_queue=2000), random.Random(0)
    sizes = {"flood": (20, 20, 1200), "long": (900, 300, 100), "short": (20, 20, 700)}
    ids = iter(range(10**6))
    for tenant, (prompt, answer, count) in sizes.items():
        for _ in range(count):
            bench.submit(next(ids), (1,) * prompt, answer, tenant=tenant)
    served = Counter()
    while served.total() < 60_000:
        ticket = rng.choice(bench.router.slots(0))
        request = ticket.request
        bench.router.deliver(0, [GenerationEvent(request.id, (1,) * request.max_tokens, finish=Finish("length"))])
        served[request.tenant] += len(request.prompt) + request.max_tokens
    assert max(served.values()) - min(served[tenant] for tenant in sizes) <= 2 * 1200


def test_a_tenant_that_was_idle_is_next_but_has_saved_nothing_up():
    bench = Bench(max_queue=999)
    for id in range(100):
        bench.submit(id, max_tokens=0, tenant="busy")
    for _ in range(50):
        bench.finish(bench.router.slots(0)[0])
    for id in range(100, 150):
        bench.submit(id, max_tokens=0, tenant="back")
    order = []
    for _ in range(20):
        bench.finish(bench.router.slots(0)[0])
        order.append(bench.router.slots(0)[0].request.tenant)
    assert "back" in order[:2]
    assert 9 <= order.count("back") <= 11


def test_a_tenant_that_fills_the_queue_gives_way_to_another():
    bench = Bench(max_queue=4)
    hogs = [bench.submit(id, tenant="hog") for id in range(5)]
    bench.submit(5, tenant="other"), bench.submit(6, tenant="other")
    assert [each.unserved for each in hogs] == [False, False, False, True, True]
    for tenant in ("hog", "other"):
        with pytest.raises(QueueFullError):
            bench.submit(7, tenant=tenant)
    assert bench.router.queued == 4


def test_a_request_waits_only_so_long_for_a_slot():
    bench = Bench()
    bench.submit(0)
    early = bench.submit(1)
    bench.wait(599)
    bench.submit(2)
    bench.wait(1)
    assert (early.unserved, bench.events[1][0].finish.detail) == (True, "no slot came free in 600 seconds")
    assert bench.endings(0) == bench.endings(2) == []


def test_a_moved_request_waits_as_long_again_and_no_longer():
    bench = Bench(workers=2)
    _, moved = bench.submit(0), bench.submit(1)
    bench.wait(500)
    bench.router.lose(moved.lease[0], "killed")
    bench.wait(599)
    assert bench.endings(1) == []
    bench.wait(1)
    assert (bench.endings(0), bench.events[1][0].finish.detail) == ([], "no slot came free in 600 seconds")


@pytest.mark.parametrize("blame", ["new", "any"])
def test_a_request_that_kills_two_workers_fails_by_itself(blame):
    """Whichever worker has the poison dies before it reports anything."""
    bench = Bench(workers=3, slots=8)
    others = [bench.submit(id) for id in range(9)]
    bench.stream(*others[:6])
    poison, deaths = bench.submit(99), 0
    while not bench.endings(99):
        if poison.lease:
            bench.router.lose(poison.lease[0], "it crashed", blame)
            deaths += 1
        bench.stream(*(each for each in others if each.lease))
    assert (deaths, bench.events[99][-1].finish.detail) == (2, "2 workers died while serving this request: it crashed")
    for _ in others:
        bench.stream(*(each for each in others if each.lease))
    assert not any(map(bench.endings, range(9)))
    assert bench.router.busy_slots(next(each.lease[0] for each in others if each.lease)) == 8


def test_a_suspect_is_not_blamed_for_a_death_that_a_newcomer_may_have_caused():
    bench = Bench(slots=2)
    bench.submit(0)
    for id, ended in [(1, []), (2, []), (3, ["error"])]:
        bench.submit(id)
        bench.router.lose(0, "it crashed")
        bench.router.cancel(id)
        assert bench.endings(0) == ended
        bench.router.join(0, 2, POOL_TOKENS)


def test_workers_that_die_together_are_one_death_to_a_request():
    bench = Bench(workers=3, suspect_seconds=0.2)
    ticket = bench.submit(0)
    bench.router.lose(0, "it was killed")
    bench.wait(0.02)
    bench.router.lose(1, "it was killed")
    bench.wait(0.2)
    assert (bench.endings(0), ticket.lease, ticket.strikes) == ([], (2, 0), 1)


def test_a_stream_that_gets_on_between_deaths_outlives_any_number():
    bench = Bench()
    ticket = bench.submit(0, max_tokens=999)
    for _ in range(20):
        bench.stream(ticket)
        bench.router.lose(0, "it died")
        bench.router.join(0, 1, POOL_TOKENS)
    assert (bench.endings(0), len(ticket.tokens), bench.router.failovers) == ([], 60, 20)


def test_a_begun_answer_waits_for_a_worker_of_its_kind_while_there_is_one():
    bench = Bench(workers=0)
    for worker, kind in enumerate(["avx2", "avx2", "cuda"]):
        bench.router.join(worker, 1, POOL_TOKENS, kind)
    moved, blocker = bench.submit(0), bench.submit(1)
    bench.stream(moved, blocker)
    bench.router.lose(0, "it died")
    assert moved.lease is None
    bench.finish(blocker)
    assert moved.lease[0] == 1
    bench.router.lose(1, "it was cut off", "none")
    assert moved.lease[0] == 2


def test_a_worker_whose_requests_were_moved_gets_none_until_it_has_dropped_them():
    bench = Bench()
    ticket = bench.submit(0)
    bench.router.evacuate(0, "it is silent")
    bench.router.accept(0, True)
    assert (bench.router.take_commands()[0].cancel, ticket.lease) == ((0,), None)
    bench.router.deliver(0, [GenerationEvent(0, (5,), finish=Finish("cancelled"))])
    assert (bench.sent(), bench.events[0]) == ({0: [0]}, [])


def test_a_request_that_returns_at_once_is_not_hit_by_the_cancellation_of_its_last_stay():
    bench = Bench()
    bench.submit(0)
    bench.sent()
    bench.router.evacuate(0, "it is silent")
    bench.router.accept(0, True)
    bench.router.deliver(0, [GenerationEvent(0, (5,), finish=Finish("length"))])
    commands = bench.router.take_commands()[0]
    assert ([each.id for each in commands.submit], commands.cancel) == ([0], ())


def test_a_moved_answer_is_timed_over_all_its_workers():
    bench = Bench(workers=2)
    bench.wait(1)
    ticket = bench.submit(0)
    bench.wait(2)
    bench.stream(ticket)
    bench.wait(10)
    bench.router.lose(0, "it died")
    bench.wait(1)
    bench.router.deliver(
        1, [GenerationEvent(0, (7,), finish=Finish("length", prompt_seconds=0.9, generation_seconds=0.1))]
    )
    assert bench.events[0][-1] == GenerationEvent(
        0, (7,), finish=Finish("length", prompt_seconds=2, generation_seconds=11)
    )


@pytest.mark.parametrize(("kind", "workers"), [("cuda", [0, 1, 0, 0]), ("avx2", [0, 0, 0, 0])])
def test_a_worker_that_was_once_slower_than_its_twin_is_tried_again(kind, workers):
    bench = Bench(workers=0)
    for worker, (its_kind, speed) in enumerate([("cuda", 5000), (kind, 50)]):
        bench.router.join(worker, 8, POOL_TOKENS, its_kind)
        bench.router.deliver(worker, [], speed)
    bench.wait(61)
    assert [bench.submit(id).lease[0] for id in range(4)] == workers


def test_a_long_outage_ends_the_waiting_requests_and_refuses_more_until_a_worker_returns():
    bench = Bench()
    ticket = bench.submit(0)
    bench.router.lose(0, "it died")
    bench.wait(100)
    bench.wait(59)
    bench.wait(9, is_worker_coming=True)
    assert bench.endings(0) == []
    bench.wait(0)
    assert bench.endings(0) == ["error"]
    assert ticket.unserved
    with pytest.raises(UnavailableError):
        bench.submit(1)
    bench.router.join(0, 1, POOL_TOKENS)
    assert bench.submit(2).lease == (0, 0)
