"""The router's invariants, audited under seeded traffic and deaths."""

import random
from collections import defaultdict

import pytest

from tests.support.routing import LONG, POOL_TOKENS, Bench
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.events import Finish, GenerationEvent


class Chaos:
    """Pretend workers, whose nth token for any request is n, under random traffic and deaths."""

    SLOTS, WORKERS, MAX_QUEUE = 3, 3, 5

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.bench = Bench(workers=0, max_queue=self.MAX_QUEUE)
        self.router = self.bench.router
        self.tickets = {}
        self.running = {}  # worker → request → tokens made
        self.cancelled = defaultdict(set)

    def submit(self):
        id = len(self.bench.events)
        try:
            prompt, tenant = LONG[: self.rng.randrange(1, 300)], self.rng.choice("ab")
            self.tickets[id] = self.bench.submit(id, prompt, self.rng.randrange(1, 9), tenant=tenant)
        except (QueueFullError, UnavailableError):
            assert not self.bench.events[id]

    def cancel(self):
        self.router.cancel(self.rng.randrange(max(0, len(self.bench.events) - 12), len(self.bench.events) + 1))

    def flush(self):
        for worker, commands in self.router.take_commands().items():
            for request in commands.submit:
                assert request.id not in self.running[worker]
                self.cancelled[worker].discard(request.id)
                self.running[worker][request.id] = len(request.resume_tokens)
            self.cancelled[worker].update(commands.cancel)
            assert len(self.running[worker]) <= self.SLOTS

    def step(self):
        worker = self.rng.randrange(self.WORKERS)
        events = []
        for id, made in list(self.running.get(worker, {}).items()):
            self.running[worker][id] += 1
            full = made + 1 == self.tickets[id].request.max_tokens
            ending = Finish("cancelled") if id in self.cancelled[worker] else Finish("length") if full else None
            if ending:
                del self.running[worker][id]
            events.append(GenerationEvent(id, (made,), finish=ending))
        self.router.deliver(worker, events)

    def kill(self):
        worker = self.rng.randrange(self.WORKERS)
        self.router.lose(worker, "killed")
        self.router.deliver(
            worker, [GenerationEvent(id, (-1,)) for id in self.running.pop(worker, {})]
        )  # a frame in flight

    def pause(self):
        self.router.evacuate(self.rng.randrange(self.WORKERS), "silent")

    def revive(self):
        self.router.accept(worker := self.rng.randrange(self.WORKERS), True)
        if worker not in self.running:
            self.running[worker] = {}
            self.router.join(worker, self.SLOTS, POOL_TOKENS)

    def wait(self):
        self.bench.wait(40)

    def audit(self):
        """Returns how many requests have not ended."""
        slots = {
            (worker, slot): t for worker in range(self.WORKERS) for slot, t in enumerate(self.router.slots(worker))
        }
        leased = {place: ticket for place, ticket in slots.items() if ticket}
        alive = [ticket for id, ticket in self.tickets.items() if not self.bench.endings(id)]
        assert leased == {ticket.lease: ticket for ticket in alive if ticket.lease}
        assert len(leased) + self.router.queued == len(alive)
        assert len(leased) == self.router.running
        new = [ticket for ticket in alive if not ticket.lease and not ticket.moves]
        assert len(new) <= self.MAX_QUEUE
        if any(ticket.waits_until is None or ticket.waits_until <= self.bench.now for ticket in new):
            assert not self.router._open
        return len(alive)


@pytest.mark.parametrize("seed", range(25))
def test_under_any_traffic_and_deaths_each_request_ends_once_with_no_token_lost_or_repeated(seed):
    chaos = Chaos(seed)
    moves = [chaos.submit, chaos.cancel, chaos.flush, chaos.step, chaos.kill, chaos.revive, chaos.wait, chaos.pause]
    for move in chaos.rng.choices(moves, [8, 2, 8, 12, 1 + seed % 3, 3, 1, seed % 2], k=600):
        move()
        chaos.audit()
    for _ in range(1000):
        if not chaos.audit():
            break
        chaos.revive(), chaos.flush(), chaos.step(), chaos.bench.wait(0.1)
    assert not chaos.router._prefixes._users

    for id, ticket in chaos.tickets.items():
        events = chaos.bench.events[id]
        tokens = [token for event in events for token in event.tokens]
        assert [bool(event.finish) for event in events] == [False] * (len(events) - 1) + [True]
        assert tokens == list(range(len(tokens)))
        assert events[-1].finish.reason != "cancelled" or ticket.cancelled
        assert events[-1].finish.reason != "length" or len(tokens) == ticket.request.max_tokens
