"""The invariants of the router and the ledger, audited under seeded traffic, preemptions and deaths."""

import random
from collections import defaultdict

import pytest

from tests.support.routing import LONG, POOL_TOKENS, RouterHarness
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.events import Finish, GenerationEvent


class RouterChaos:
    """Pretend workers, whose nth token for any request is n, under random traffic and deaths."""

    SLOTS, WORKERS, MAX_QUEUE = 3, 3, 5

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.harness = RouterHarness(workers=0, max_queue=self.MAX_QUEUE)
        self.router = self.harness.router
        self.requests = {}
        self.running = {}  # worker → request → tokens made
        self.cancelled = defaultdict(set)
        self.preempted = defaultdict(set)

    def submit(self):
        id = len(self.harness.events)
        try:
            prompt, tenant = LONG[: self.rng.randrange(1, 300)], self.rng.choice("aaaabc")
            self.requests[id] = self.harness.submit(id, prompt, self.rng.randrange(1, 9), tenant=tenant)
        except (QueueFullError, UnavailableError):
            assert not self.harness.events[id]

    def cancel(self):
        self.router.cancel(self.rng.randrange(max(0, len(self.harness.events) - 12), len(self.harness.events) + 1))

    def flush(self):
        for worker, commands in self.router.take_commands().items():
            for request in commands.submit:
                assert request.id not in self.running[worker]
                self.cancelled[worker].discard(request.id)
                self.preempted[worker].discard(request.id)
                self.running[worker][request.id] = len(request.resume_tokens)
            self.cancelled[worker].update(commands.cancel)
            self.preempted[worker].update(commands.preempt)
            assert len(self.running[worker]) <= self.SLOTS

    def step(self):
        worker = self.rng.randrange(self.WORKERS)
        events = []
        for id, made in list(self.running.get(worker, {}).items()):
            self.running[worker][id] += 1
            full = made + 1 == self.requests[id].request.max_tokens
            ending = Finish("cancelled") if id in self.cancelled[worker] else Finish("length") if full else None
            if not ending and id in self.preempted[worker]:
                ending = Finish("cancelled", is_preempted=True)
            if ending:
                del self.running[worker][id]
            events.append(GenerationEvent(id, (made,), finish=ending))
        self.router.deliver(worker, events)

    def kill(self):
        worker = self.rng.randrange(self.WORKERS)
        self.router.remove_worker(worker, "killed")
        frame_in_flight = [GenerationEvent(id, (-1,)) for id in self.running.pop(worker, {})]
        self.router.deliver(worker, frame_in_flight)

    def pause(self):
        self.router.evacuate(self.rng.randrange(self.WORKERS), "silent", self.rng.choice(["none", "silence"]))

    def revive(self):
        worker = self.rng.randrange(self.WORKERS)
        self.router.set_accepting(worker, True)
        if worker not in self.running:
            self.running[worker] = {}
            self.router.add_worker(worker, self.SLOTS, POOL_TOKENS)

    def wait(self):
        self.harness.wait(self.rng.choice([1, 40, 80]))

    def audit(self):
        """Returns how many requests have not ended."""
        slots = {
            (worker, slot): holder
            for worker in range(self.WORKERS)
            for slot, holder in enumerate(self.router.slots(worker))
        }
        leased = {lease: routed for lease, routed in slots.items() if routed}
        alive = [routed for id, routed in self.requests.items() if not self.harness.endings(id)]
        assert leased == {routed.lease: routed for routed in alive if routed.lease}
        assert len(leased) + self.router.queued_requests == len(alive)
        assert len(leased) == self.router.running_requests
        new = [routed for routed in alive if not routed.lease and not routed.is_resumed]
        assert len(new) <= self.MAX_QUEUE
        if any(routed.waits_until is None or routed.waits_until <= self.harness.now for routed in new):
            assert not self.router._index.available
        for tenant in "abc":
            account = self.harness.ledger.account_of(tenant)
            own = [routed for routed in self.requests.values() if routed.request.tenant == tenant]
            assert account.requests == sum(routed.request.tenant == tenant for routed in alive)
            assert account.slots == sum(routed.request.tenant == tenant for routed in leased.values())
            assert account.generated_tokens == sum(len(routed.tokens) for routed in own)
        return len(alive)


@pytest.mark.parametrize("seed", range(25))
def test_under_any_traffic_and_deaths_each_request_ends_once_with_no_token_lost_or_repeated(seed):
    chaos = RouterChaos(seed)
    moves = [chaos.submit, chaos.cancel, chaos.flush, chaos.step, chaos.kill, chaos.revive, chaos.wait, chaos.pause]
    for move in chaos.rng.choices(moves, [8, 2, 8, 12, 1 + seed % 3, 3, 1, seed % 2], k=600):
        move()
        chaos.audit()
    for _ in range(1000):
        if not chaos.audit():
            break
        chaos.revive(), chaos.flush(), chaos.step(), chaos.harness.wait(0.1)
    assert not chaos.router._prefixes._ref_counts

    for id, routed in chaos.requests.items():
        events = chaos.harness.events[id]
        tokens = [token for event in events for token in event.tokens]
        assert [bool(event.finish) for event in events] == [False] * (len(events) - 1) + [True]
        assert tokens == list(range(len(tokens)))
        assert events[-1].finish.reason != "cancelled" or routed.is_cancelled
        assert events[-1].finish.reason != "length" or len(tokens) == routed.request.max_tokens
