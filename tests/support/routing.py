"""A router on a clock of its own, with no workers behind it."""

from collections import defaultdict

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.routing.router import Router
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

POOL_TOKENS = 4096
LONG = tuple(range(512))


class RouterHarness:
    """A router, and everything that its sinks were told."""

    def __init__(self, workers=1, slots=1, max_queue=8, queue_seconds=600, **more):
        self.now = 0
        self.ledger = Ledger(lambda: self.now)
        self.router = Router(max_queue, 60, queue_seconds, clock=lambda: self.now, ledger=self.ledger, **more)
        self.events = defaultdict(list)
        for worker_id in range(workers):
            self.router.add_worker(worker_id, slots, POOL_TOKENS)

    def submit(self, id, prompt=(1,), max_tokens=10, **more):
        return self.router.submit(EngineRequest(id, prompt, max_tokens, **more), self.events[id].append)

    def finish(self, routed):
        self.router.deliver(routed.lease.worker_id, [GenerationEvent(routed.request.id, finish=Finish("length"))])

    def wait(self, seconds, **more):
        self.now += seconds
        self.router.tick(**more)

    def stream(self, *requests, events=3):
        for _ in range(events):
            for routed in requests:
                self.router.deliver(routed.lease.worker_id, [GenerationEvent(routed.request.id, (7,))])

    def sent(self):
        return {
            worker: [request.id for request in frame.submit] for worker, frame in self.router.take_commands().items()
        }

    def endings(self, id):
        return [event.finish.reason for event in self.events[id] if event.finish]
