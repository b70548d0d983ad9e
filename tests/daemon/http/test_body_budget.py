"""How many bodies are read at once, with no server."""

import asyncio
from contextlib import ExitStack

import pytest

from treadle.daemon.accounting.account import RateLimitError
from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.http import body_budget
from treadle.daemon.http.body_budget import BodyBudget

MIB = 1 << 20
BODY = bytes(6 * MIB)


async def read(budget, account, held, body=BODY, max_bytes=None):
    async def upload():
        await asyncio.sleep(0)
        return body

    return await budget.read(account, max_bytes or len(body), upload, held)


def test_of_sixty_large_bodies_ten_are_held_at_once_and_others_are_not_kept_waiting():
    async def scene():
        ledger, release, held_bytes = Ledger(), asyncio.Event(), []
        budget, hog = BodyBudget(ledger), ledger.account_of("hog")

        async def call():
            with ExitStack() as held:
                await read(budget, hog, held)
                held_bytes.append(hog.waiting_bytes)
                await release.wait()

        calls = [asyncio.create_task(call()) for _ in range(60)]
        await asyncio.sleep(0)
        with ExitStack() as held:
            await read(budget, ledger.account_of("other"), held)
            await read(budget, hog, held, b"{}")
        assert len(held_bytes) == 10
        for leaving in (calls.pop(0), calls.pop()):  # One holds its body, and one waits.
            leaving.cancel()
        release.set()
        await asyncio.gather(*calls)
        assert (len(held_bytes), max(held_bytes), ledger.total_waiting_bytes) == (59, 60 * MIB, 0)

    asyncio.run(scene())


def test_a_body_of_unknown_size_counts_for_its_real_size_once_read_and_one_with_no_room_gets_429(monkeypatch):
    async def scene():
        ledger = Ledger()
        budget, account = BodyBudget(ledger), ledger.account_of("t")
        with ExitStack() as held:
            await asyncio.gather(*(read(budget, account, held, b"{}", max_bytes=8 * MIB) for _ in range(50)))
            assert account.waiting_bytes == 100
            monkeypatch.setattr(body_budget, "ROOM_SECONDS", 0)
            for _ in range(10):
                await read(budget, account, held)
            with pytest.raises(RateLimitError, match="no room"):
                await read(budget, account, held)

    asyncio.run(scene())


def test_small_bodies_take_no_room_from_other_tenants():
    ledger = Ledger()
    with ExitStack() as held:
        asyncio.run(read(BodyBudget(ledger), ledger.account_of("hog"), held, bytes(body_budget.BUFFERED_BYTES)))
        assert ledger.total_waiting_bytes == 0


def test_resized_images_count_against_their_own_tenant_until_their_call_ends():
    ledger = Ledger()
    budget, greedy = BodyBudget(ledger), ledger.account_of("greedy")
    with ExitStack() as held:
        budget.hold_pixels(greedy, 1024 * MIB, held)
        with pytest.raises(RateLimitError, match="images of calls under way"):
            budget.hold_pixels(greedy, 1, held)
        budget.hold_pixels(ledger.account_of("other"), MIB, held)
    assert greedy.pixel_bytes == 0
