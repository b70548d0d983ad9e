"""The ledger by itself, on a clock of the test's own."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from treadle.daemon.accounting import ledger as ledger_module
from treadle.daemon.accounting.account import RateLimitError
from treadle.daemon.accounting.bill import Bill
from treadle.daemon.accounting.ledger import Ledger
from treadle.workers.protocol.events import Finish
from treadle.workers.protocol.requests import EngineRequest

MIB = 1 << 20
TENANTS = "abc"


def test_an_allowance_refills_evenly_saves_up_one_minute_and_is_repaid_for_a_prompt_that_never_ran():
    now = 0.0
    account = Ledger(lambda: now).account_of("t")
    account.set_limits(None, tokens_per_minute=600)
    now = 1000.0
    assert account.reserve_requests(3) == 3
    ran, never = (Bill(account, EngineRequest(id, (1,) * 400, 1)) for id in range(2))
    ran.take_slot()
    ran.add_generated(299)
    with pytest.raises(RateLimitError) as caught:
        account.reserve_requests(1)
    assert caught.value.retry_seconds == 50  # 499 owed and one to start with, at ten a second
    ran.close()
    never.close()
    now += 4
    assert account.wait_seconds() == 6
    now += 6
    assert account.wait_seconds() == 0


def test_idle_accounts_are_forgotten_and_one_with_a_request_is_not(monkeypatch):
    monkeypatch.setattr(ledger_module, "MAX_IDLE_ACCOUNTS", 8)
    ledger = Ledger()
    bill = Bill(ledger.account_of("busy"), EngineRequest(0, (1,), 1))
    for number in range(100):
        ledger.account_of(f"ip:{number}").generated_tokens = 1
    assert len(ledger._accounts) <= 9
    assert ledger.account_of("busy") is bill.account
    assert [ledger.account_of(name).generated_tokens for name in ("ip:99", "ip:0")] == [1, 0]


def test_preparation_time_halves_in_ten_seconds():
    now = 0
    account = Ledger(lambda: now).account_of("t")
    account.charge_preparation(8)
    now = 10
    account.charge_preparation(2)
    now = 20
    assert account.recent_preparation_seconds == 3


@dataclass
class Work:
    """What really happened to a request."""

    bill: Bill
    prompt_tokens: int
    reached_tokens: int = 0
    generated_tokens: int = 0
    has_slot: bool = False


@pytest.mark.parametrize("seed", range(20))
def test_under_any_runs_and_preemptions_a_tenant_pays_for_what_was_computed_once(seed):
    rng, ledger = random.Random(seed), Ledger()
    live, expected = [], Counter()

    def leave_worker(work):
        rewound_tokens = rng.randrange(50) if work.reached_tokens == work.prompt_tokens else 0
        work.generated_tokens += rewound_tokens
        work.bill.add_worker_usage(
            Finish("cancelled", prefilled_tokens=work.reached_tokens, rewound_tokens=rewound_tokens)
        )
        work.bill.release_slot()
        work.has_slot = False

    def end(work):
        if work.has_slot:
            leave_worker(work)
        cached_tokens = rng.randint(0, work.reached_tokens)
        work.bill.close(cached_tokens)
        live.remove(work)
        name = work.bill.account.name
        expected[name, "prompt"] += work.reached_tokens
        expected[name, "generated"] += work.generated_tokens
        expected[name, "served"] += work.reached_tokens - cached_tokens + work.generated_tokens

    for _ in range(300):
        work = rng.choice(live) if live and rng.random() < 0.9 else None
        if work is None:
            request = EngineRequest(0, (1,) * rng.randint(1, 500), rng.choice([0, 10, 1000]))
            live.append(Work(Bill(ledger.account_of(rng.choice(TENANTS)), request), len(request.prompt)))
        elif rng.random() < 0.1:
            end(work)
        elif not work.has_slot:
            work.bill.take_slot()
            work.has_slot = True
        elif rng.random() < 0.2:
            leave_worker(work)
        elif work.reached_tokens < work.prompt_tokens:
            work.reached_tokens = min(work.prompt_tokens, work.reached_tokens + 200)
        else:
            work.bill.add_generated(token_count := rng.randint(1, 200))
            work.generated_tokens += token_count
        for account in map(ledger.account_of, TENANTS):
            own = [work for work in live if work.bill.account is account]
            assert (account.requests, account.slots) == (len(own), sum(work.has_slot for work in own))
            assert account.pending_prompt_tokens == sum(work.prompt_tokens for work in own)

    while live:
        end(live[0])
    for account in map(ledger.account_of, TENANTS):
        charged = [account.prompt_tokens, account.generated_tokens, account.served_tokens]
        assert charged == [expected[account.name, kind] for kind in ("prompt", "generated", "served")]


@pytest.mark.parametrize("seed", range(10))
def test_connections_and_pages_are_what_was_last_said_of_them(seed):
    rng, ledger = random.Random(seed), Ledger()
    connections, reports = [], {}
    for _ in range(200):
        if connections and rng.random() < 0.5:
            ledger.close_connection(connections.pop(rng.randrange(len(connections))))
        else:
            connections.append(rng.choice(TENANTS))
            ledger.open_connection(connections[-1])
        worker_id = rng.randrange(3)
        reports[worker_id] = {name: rng.randint(1, 99) for name in rng.sample(TENANTS, rng.randrange(4))}
        ledger.record_pages(worker_id, reports[worker_id])

        assert ledger.total_connections == len(connections)
        assert len(ledger._connections) == len(set(connections))
        for name in TENANTS:
            assert ledger.connections_of(name) == connections.count(name)
            assert ledger.account_of(name).pages == {id: held[name] for id, held in reports.items() if name in held}


@pytest.mark.parametrize(("seed", "tenants"), list(enumerate([1, 2, 8, 30, 1000])))
def test_waiting_bytes_stay_bounded_and_a_crowd_leaves_room_for_a_newcomer(seed, tenants):
    rng, ledger = random.Random(seed), Ledger()
    held = []
    for _ in range(2000):
        account, size_bytes = ledger.account_of(str(rng.randrange(tenants))), rng.randint(1, 8 * MIB)
        if ledger.has_room_for_bytes(account, size_bytes):
            ledger.add_waiting_bytes(account, size_bytes)
            held.append((account, size_bytes))
        if held and rng.random() < 0.2:
            leaving, size_bytes = held.pop(rng.randrange(len(held)))
            ledger.add_waiting_bytes(leaving, -size_bytes)
        assert account.waiting_bytes <= 64 * MIB
        assert ledger.total_waiting_bytes <= 1024 * MIB
        assert tenants > 80 or ledger.has_room_for_bytes(ledger.account_of("newcomer"), 8 * MIB)
    assert ledger.total_waiting_bytes == sum(size_bytes for _, size_bytes in held) > 32 * MIB
