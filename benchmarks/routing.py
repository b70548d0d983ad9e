"""The real router over simulated workers: its cache hits, and what it costs.

python -m benchmarks.routing

A simulated worker has the real scheduler and page pool, and a step takes a fixed time and a time for each row.
"""

import argparse
import heapq
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, cycle

from treadle.daemon.routing.router import Router
from treadle.kernels.batch import pages_for
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.page_pool import root_key
from treadle.workers.kv_cache.sequences import Sequence, Slot
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

STEP_SECONDS, ROW_SECONDS, SLOTS = 0.007, 0.0015, 16  # about a 135M model on two cores


def conversation(rng: random.Random, system_prompts: list[list[int]]) -> Iterator[tuple[list[int], int]]:
    """What the user adds at each turn, and the answer's length."""
    opening = rng.choice(system_prompts)
    for _ in range(rng.randint(4, 12)):
        yield opening + rng.choices(range(3, 384), k=rng.randint(10, 80)), rng.randint(20, 120)
        opening = []


def system_prompts(rng: random.Random) -> list[list[int]]:
    return [rng.choices(range(3, 384), k=length) for length in (30, 120, 300)]


@dataclass
class SimulatedWorker:
    """A real scheduler and page pool, with made-up tokens in place of a model."""

    scheduler: Scheduler
    tokens_left: dict[int, int] = field(default_factory=dict)  # by request id
    is_stepping: bool = False

    def submit(self, request: EngineRequest) -> None:
        self.tokens_left[request.id] = request.max_tokens
        self.scheduler.add(Slot(request.id, (Sequence(list(request.prompt), root_key("")),)))

    def step(self) -> tuple[float, list[GenerationEvent]]:
        """Run one step. Returns how long it takes, and its events."""
        events = []
        chunks = self.scheduler.schedule()
        self.scheduler.cache.commit(chunks)
        for chunk in chunks:
            if not chunk.is_last:
                continue
            id = chunk.slot.request_id
            finish = None
            token = 3 + len(chunk.sequence.tokens) % 300
            chunk.sequence.tokens.append(token)
            self.tokens_left[id] -= 1
            if not self.tokens_left[id]:
                finish = Finish("length", cached_tokens=chunk.sequence.cached_tokens)
                self.scheduler.remove(chunk.slot)
                del self.tokens_left[id]
            events.append(GenerationEvent(id, (token,), finish=finish))
        return STEP_SECONDS + ROW_SECONDS * sum(chunk.token_count for chunk in chunks), events


class Simulation:
    """Users who each hold one conversation after another, and think between turns."""

    def __init__(
        self, workers: int, users: int, pool_tokens: int, round_robin: bool, slots: int = SLOTS, chats: int = 3
    ) -> None:
        self.now = 0.0
        self.router_seconds = 0.0  # real time, unlike the others
        self.tokens = self.requests = 0
        self.prompt_tokens = self.cached_tokens = 0
        self.first_token_seconds: list[float] = []
        self._timeline: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()
        self._prompts = system_prompts(random.Random(0))
        self._workers = [
            SimulatedWorker(Scheduler(KvCacheManager(pages_for(pool_tokens)), slots, 256, 64)) for _ in range(workers)
        ]
        self._round_robin = cycle(range(workers)) if round_robin else None
        self._sinks: dict[int, Callable[[GenerationEvent], None]] = {}
        self._router = Router(10**6, 60, clock=lambda: self.now)
        for id in range(workers):
            self._router.add_worker(id, slots, pool_tokens)
        self._active_users = users
        for user in range(users):
            rng = random.Random(user)
            self._schedule(rng.uniform(0, 5), lambda rng=rng: self._next_turn(rng, chats, iter(()), []))
        self._tick()

    def run(self) -> "Simulation":
        while self._active_users:
            self.now, _, action = heapq.heappop(self._timeline)
            action()
        return self

    def _schedule(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timeline, (self.now + seconds, next(self._numbers), action))

    def _call_router(self, call: Callable[[], object]) -> None:
        start = time.perf_counter()
        call()
        frames = self._router.take_commands()
        self.router_seconds += time.perf_counter() - start
        for id, commands in frames.items():
            for request in commands.submit:
                self._send_to_worker(id, request)

    def _tick(self) -> None:
        self._call_router(self._router.tick)
        self._schedule(0.1, self._tick)

    def _next_turn(
        self, rng: random.Random, chats: int, turns: Iterator[tuple[list[int], int]], text: list[int]
    ) -> None:
        """Send a user's next message. `text` is the conversation so far, and `chats` how many more are to come."""
        turn = next(turns, None)
        if turn is None:
            if chats:
                self._next_turn(rng, chats - 1, conversation(rng, self._prompts), [])
            else:
                self._active_users -= 1
            return
        message, answer_tokens = turn
        text += message
        request = EngineRequest(next(self._numbers), tuple(text), answer_tokens)
        sent_at = self.now
        think_seconds = rng.uniform(0, 4)

        def sink(event: GenerationEvent) -> None:
            if len(text) == len(request.prompt):
                self.first_token_seconds.append(self.now - sent_at)
            text.extend(event.tokens)
            self.tokens += 1
            if event.finish:
                self.requests += 1
                self.prompt_tokens += len(request.prompt)
                self.cached_tokens += event.finish.cached_tokens
                self._schedule(think_seconds, lambda: self._next_turn(rng, chats, turns, text))

        if self._round_robin:
            self._sinks[request.id] = sink
            self._send_to_worker(next(self._round_robin), request)
        else:
            self._call_router(lambda: self._router.submit(request, sink))

    def _send_to_worker(self, id: int, request: EngineRequest) -> None:
        worker = self._workers[id]
        worker.submit(request)
        if not worker.is_stepping:
            worker.is_stepping = True
            self._schedule(0, lambda: self._step(id))

    def _step(self, id: int) -> None:
        worker = self._workers[id]
        worker.is_stepping = bool(worker.tokens_left)
        if worker.is_stepping:
            seconds, events = worker.step()
            self._schedule(seconds, lambda: self._report(id, events))

    def _report(self, id: int, events: list[GenerationEvent]) -> None:
        if self._round_robin:
            for event in events:
                self._sinks[event.request_id](event)
        else:
            self._call_router(lambda: self._router.deliver(id, events, 1 / ROW_SECONDS))
        self._step(id)


def share_of_ideal(users: int, pool_tokens: int, round_robin: bool, workers: int = 4) -> tuple[float, Simulation]:
    """The prompt tokens served from cache, as a share of what one worker with no bound on its pool serves."""
    ideal = Simulation(1, users, 1 << 22, round_robin=True, slots=workers * SLOTS).run()
    run = Simulation(workers, users, pool_tokens, round_robin).run()
    return run.cached_tokens / ideal.cached_tokens, run


def request_microseconds(workers: int, requests: int = 6000) -> float:
    """The router's time to place a request and see it finish, with three quarters of the slots busy.

    No worker is simulated, since that would push the router's own data out of the processor's caches.
    """
    rng = random.Random(0)
    prompts = system_prompts(rng)
    router = Router(10**6, 60)
    for id in range(workers):
        router.add_worker(id, SLOTS, 32768)
    running: deque[tuple[int, int]] = deque()  # a worker's id and a request's, the oldest first
    busy_slots = workers * SLOTS * 3 // 4
    seconds = 0.0
    for number in range(busy_slots + requests):
        request = EngineRequest(number, (*rng.choice(prompts), *rng.choices(range(300), k=64)), 1)
        start = time.perf_counter()
        router.submit(request, lambda _: None)
        if len(running) >= busy_slots:
            worker_id, request_id = running.popleft()
            router.deliver(worker_id, [GenerationEvent(request_id, (5,), finish=Finish("length"))])
        for worker_id, commands in router.take_commands().items():
            running.extend((worker_id, submitted.id) for submitted in commands.submit)
        if number >= busy_slots:
            seconds += time.perf_counter() - start
    return 1e6 * seconds / requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["hits", "cost"])
    only = parser.parse_args().only
    if only != "cost":
        print("| Users on 64 slots | Routed: hits | Mean first token | Round-robin: hits | Mean first token |")
        print("|---|---|---|---|---|")
        for users in (8, 48, 128):
            runs = (share_of_ideal(users, 32768, round_robin) for round_robin in (False, True))
            cells = (f"{share:.1%} | {sum(run.first_token_seconds) / run.requests:.2f} s" for share, run in runs)
            print(f"| {users} |", " | ".join(cells), "|")
    if only != "hits":
        counts = (4, 32, 256)
        rounds = [[request_microseconds(workers) for workers in counts] for _ in range(5)]
        print("\n| Workers | The router's time for a request |\n|---|---|")
        for workers, times in zip(counts, zip(*rounds, strict=True), strict=True):
            print(f"| {workers} | {statistics.median(times):.0f} µs |")
        print("\n| Workers | Users | The router's time for each token, all included |\n|---|---|---|")
        for workers, users in ((4, 48), (4, 480), (256, 3072)):
            run = Simulation(workers, users, 32768, round_robin=False, chats=1).run()
            print(f"| {workers} | {users:,} | {1e6 * run.router_seconds / run.tokens:.1f} µs |")


if __name__ == "__main__":
    main()
