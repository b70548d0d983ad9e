"""The order in which tenants' jobs get threads. A long job is one that waits until the test lets it go."""

import asyncio
import threading
from contextlib import suppress

import pytest

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.generation.limits import build_for_each_prompt
from treadle.daemon.system.thread_pools import LARGE_JOB_BYTES, FairThreadPool, ThreadPools, checkpoint
from treadle.workers.protocol.requests import EngineRequest

TIMEOUT_SECONDS = 60


def play(scene):
    """Run a scene, which gets two accounts and the event that ends its long jobs."""
    ledger, release = Ledger(), threading.Event()

    async def guarded():
        try:
            return await asyncio.wait_for(
                scene(ledger.account_of("a"), ledger.account_of("b"), release), TIMEOUT_SECONDS
            )
        finally:
            release.set()

    return asyncio.run(guarded())


@pytest.mark.parametrize("size_bytes", [10, LARGE_JOB_BYTES + 1])
def test_a_tenants_long_jobs_of_any_size_hold_up_no_other_and_take_no_more_threads(size_bytes):
    async def scene(hog, other, release):
        pools, started = ThreadPools(), []

        def long_job():
            started.append(True)
            release.wait()

        jobs = [asyncio.create_task(pools.run(hog, size_bytes, long_job)) for _ in range(16)]
        await asyncio.sleep(0)
        assert await pools.run(other, size_bytes, lambda: "done") == "done"
        assert len(started) <= (2 if size_bytes == 10 else 1)
        release.set()
        await asyncio.gather(*jobs)
        assert hog.recent_preparation_seconds > 0

    play(scene)


def test_the_tenant_that_has_had_the_least_time_goes_first_and_a_job_whose_caller_left_never_runs():
    async def scene(heavy, light, release):
        pool, order = FairThreadPool("test", width=1, max_threads=1), []
        heavy.charge_preparation(1000)
        first = asyncio.create_task(pool.run(heavy, release.wait))
        jobs = {
            name: asyncio.create_task(pool.run(account, lambda name=name: order.append(name)))
            for name, account in {"h1": heavy, "h2": heavy, "l1": light, "left": light, "l2": light}.items()
        }
        await asyncio.sleep(0)
        jobs.pop("left").cancel()
        release.set()
        await asyncio.gather(first, *jobs.values())
        return order

    assert play(scene) == ["l1", "l2", "h1", "h2"]


def test_a_call_of_many_prompts_is_tokenised_no_further_once_its_caller_leaves():
    async def scene(account, _, release):
        pool, built, has_begun = FairThreadPool("test", width=1, max_threads=1), [], threading.Event()

        def build(field, parts):
            has_begun.set()
            release.wait()
            built.append(field)
            return [EngineRequest(0, (1,), 1)]

        caller = asyncio.create_task(pool.run(account, lambda: build_for_each_prompt("prompt", [["a"]] * 2000, build)))
        await asyncio.to_thread(has_begun.wait)
        caller.cancel()
        with suppress(asyncio.CancelledError):
            await caller
        release.set()
        await pool.run(account, lambda: built.append("the next job"))
        return built

    assert play(scene) == ["prompt[0]", "the next job"]


def test_small_bodies_that_bring_much_work_make_way_for_their_own_tenants_small_jobs():
    async def scene(account, _, release):
        pools = ThreadPools()

        def long_job():
            while threading.current_thread().name.startswith("small") and not release.is_set():
                checkpoint()
            release.wait()
            return threading.current_thread().name

        jobs = [asyncio.create_task(pools.run(account, 10, long_job)) for _ in range(2)]
        await asyncio.sleep(0)
        await pools.run(account, 10, lambda: None)
        while pools.small._running:  # noqa: ASYNC110 (a pool tells nobody that it is idle)
            await asyncio.sleep(0.01)
        release.set()
        return await asyncio.gather(*jobs)

    assert all(name.startswith("large") for name in play(scene))


def test_waiting_jobs_go_on_while_the_event_loop_is_busy():
    async def scene():
        pool, account = FairThreadPool("test", width=2, max_threads=2), Ledger().account_of("a")
        started = threading.Semaphore(0)
        may_end = threading.Event()

        def work():
            started.release()
            may_end.wait(30)

        calls = [asyncio.create_task(pool.run(account, work)) for _ in range(20)]
        await asyncio.sleep(0)
        may_end.set()
        assert all(started.acquire(timeout=30) for _ in calls)  # This blocks the loop.
        await asyncio.gather(*calls)

    asyncio.run(scene())
