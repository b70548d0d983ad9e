"""The numbers behind /metrics, as plain sums: the library's own types take a lock for each of a stream's events."""

import asyncio
from bisect import bisect_left
from collections import Counter
from typing import NoReturn, get_args

from treadle.daemon.deployments.supervisor import WorkerSupervisor
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.workers.protocol.events import Finish, FinishReason

WAIT_BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
TOKEN_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
WORKER_COUNTERS = (
    *("computed_tokens", "drafted_tokens", "accepted_tokens", "steps", "slot_steps"),
    *("preemptions", "busy_seconds", "sampling_seconds"),
)
SAMPLE_SECONDS = 0.1


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts, self.seconds = [0] * (len(bounds) + 1), 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """`count` things that took this long together."""
        self.counts[bisect_left(self.bounds, seconds / count)] += count
        self.seconds += seconds


class RequestMetrics:
    def __init__(self) -> None:
        self.queue, self.first_token = Histogram(WAIT_BOUNDS), Histogram(WAIT_BOUNDS)
        self.inter_token = Histogram(TOKEN_BOUNDS)
        self.outcomes = dict.fromkeys((*get_args(FinishReason), "unserved"), 0)
        self.responses: Counter[tuple[str, int]] = Counter()  # by route and status
        self.generated_tokens = 0
        # These are of the requests that have ended. An answer's first token comes with its prompt, and the rest later.
        self.answered_tokens = self.later_tokens = self.longest_tokens = 0
        self.prompt_seconds = self.generation_seconds = 0.0
        self.scraped: dict[str, tuple[float, float]] = {}  # tokens and seconds, for the speeds since the last scrape
        self.workers = dict.fromkeys((*WORKER_COUNTERS, "restarts"), 0.0)  # of all that there have ever been
        self._counted: dict[WorkerSupervisor, dict[str, float]] = {}

    def ended(self, ticket: RoutedRequest, ending: Finish, now: float) -> None:
        self.outcomes["unserved" if ticket.unserved else ending.reason] += 1
        self.queue.add(now - ticket.submitted_at if ticket.queued_seconds is None else ticket.queued_seconds)
        self.answered_tokens += len(ticket.tokens)
        self.later_tokens += (later := max(0, len(ticket.tokens) - 1))
        self.prompt_seconds += ending.prompt_seconds
        self.generation_seconds += ending.generation_seconds
        if ticket.lease:
            self.longest_tokens = max(self.longest_tokens, len(ticket.request.prompt) + later)

    def sample(self, fleet: WorkerPool) -> None:
        """A worker counts from its own start, so only what each has added since the last sample is taken."""
        before, self._counted = self._counted, {}
        for seat in fleet.workers:
            counted = self._counted[seat] = before.get(seat) or dict.fromkeys(self.workers, 0.0)
            if seat.restarts != counted["restarts"]:
                counted.update(dict.fromkeys(WORKER_COUNTERS, 0.0))
            for name in counted:
                if (gain := getattr(seat if name == "restarts" else seat.status, name) - counted[name]) > 0:
                    counted[name] += gain
                    self.workers[name] += gain

    async def keep_sampling(self, fleet: WorkerPool) -> NoReturn:
        """A worker's counts go with it, which may be long before the next scrape."""
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            self.sample(fleet)
