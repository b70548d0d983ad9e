"""The queue's accounts, when there is no end to the tenants."""

from treadle.daemon.routing import fair_queue
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.workers.protocol.requests import EngineRequest


def test_accounts_stay_bounded_and_a_running_request_can_still_be_charged(monkeypatch):
    monkeypatch.setattr(fair_queue, "MAX_IDLE_ACCOUNTS", 8)
    queue = fair_queue.FairQueue()
    waiting, *running = (
        RoutedRequest(EngineRequest(id, (1,), 1, tenant=f"ip:{id}"), print, 0, []) for id in range(100)
    )
    queue.add(waiting)
    for routed in running:
        queue.add(routed)
        queue.take(routed)
    assert len(queue._served_tokens) <= 9
    for routed in running:
        queue.charge(routed, cached_tokens=0)
    assert list(queue) == [waiting]
