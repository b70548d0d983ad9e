"""The indexed choice of a worker, against the cost that docs/routing.md gives, worked out for every worker."""

import random

import pytest

from treadle.daemon.accounting.bill import Bill
from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.routing.prefix_tracker import ALL_WORKERS, PrefillCost
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.routing.worker_choice import choose_worker
from treadle.daemon.routing.worker_index import WorkerIndex
from treadle.daemon.routing.worker_load import WorkerLoad
from treadle.workers.protocol.requests import EngineRequest


def new_request():
    request = EngineRequest(1, (5,) * 400, 8)
    return RoutedRequest(request, print, 0.0, [], Bill(Ledger().account_of(""), request))


def random_index(rng, workers, is_uniform=False):
    index = WorkerIndex()
    for id in range(workers):
        worker = WorkerLoad(id, "", slots=16, total_pages=100, now=0.0)
        worker.is_accepting = True
        worker.running = dict.fromkeys(range(rng.randrange(4)))
        worker.backlog_tokens = rng.choice([0, 0, 10, 5000])
        worker.tokens_per_second = 1000 if is_uniform else rng.choice([0, 100, 600, 900, 1000])
        index.add(worker)
    index.compare_speeds(0.0)
    return index


def documented_cost(worker, prefill_costs, top_speed):
    prefill = min(cost.tokens for cost in prefill_costs if cost.workers >> worker.id & 1)
    tokens = prefill + min(prefill, worker.backlog_tokens) + 12 * len(worker.running) + 64
    speed = worker.tokens_per_second
    return tokens * top_speed / speed if speed and top_speed / speed > 1.5 else tokens


def test_the_cheapest_of_up_to_eight_workers_is_always_chosen():
    rng = random.Random(0)
    for _ in range(500):
        workers = rng.randint(1, 8)
        index = random_index(rng, workers)
        some, others = rng.getrandbits(workers), rng.getrandbits(workers)
        costs = [PrefillCost(some & others, 20), PrefillCost(some, 40), PrefillCost(ALL_WORKERS, 400)]
        choice = choose_worker(new_request(), costs, index.available, index, 0.0)
        least = min(documented_cost(worker, costs, index.top_speed) for worker in index.by_id.values())
        assert documented_cost(choice.worker, costs, index.top_speed) == pytest.approx(least)


def test_among_a_thousand_workers_the_cheapest_is_found_by_weighing_a_few(monkeypatch):
    index = random_index(random.Random(1), 1000, is_uniform=True)
    costs = [PrefillCost(1 << 777, 20), PrefillCost(ALL_WORKERS, 100)]
    weighed = []
    monkeypatch.setattr(index, "slowdown", lambda worker: weighed.append(worker) or 1.0)
    for prefill_costs in (costs, costs[1:]):
        choice = choose_worker(new_request(), prefill_costs, index.available, index, 0.0)
        least = min(documented_cost(worker, prefill_costs, 1000) for worker in index.by_id.values())
        assert documented_cost(choice.worker, prefill_costs, 1000) == least
    assert len(weighed) <= 16


def test_a_removed_worker_is_in_no_set():
    index = random_index(random.Random(2), 3)
    index.record_adapters(index.by_id[1], ("a",))
    index.remove(index.by_id[1])
    assert index.available == 0b101 and index.holders_of(["a"]) == 0
    assert {worker.id for worker in index.least_busy_first(ALL_WORKERS)} == {0, 2}
