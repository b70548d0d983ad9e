"""The real router over simulated workers: its cache hits, and what it costs.

python -m benchmarks.routing

A simulated worker has the real scheduler and page pool, and a step takes a fixed time and a time for each row.
"""

import argparse
import heapq
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, cycle

from treadle.daemon.routing.router import Router
from treadle.kernels.backend import pages_for
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.engine.sequences import Sequence, Slot
from treadle.workers.kv_cache.page_pool import PagePool, root_key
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
    scheduler: Scheduler
    left: dict[int, int] = field(default_factory=dict)  # tokens, by request id
    is_stepping: bool = False

    def submit(self, request: EngineRequest) -> None:
        self.left[request.id] = request.max_tokens
        self.scheduler.add(Slot(request.id, (Sequence(list(request.prompt), root_key("")),)))

    def step(self) -> tuple[float, list[GenerationEvent]]:
        chunks, events = self.scheduler.schedule(), []
        self.scheduler.commit(chunks)
        for chunk in (each for each in chunks if each.is_last):
            id, ending = chunk.slot.request_id, None
            chunk.sequence.tokens.append(token := 3 + len(chunk.sequence.tokens) % 300)
            self.left[id] -= 1
            if not self.left[id]:
                ending = Finish("length", cached_tokens=chunk.sequence.cached_tokens)
                self.scheduler.remove(chunk.slot)
                del self.left[id]
            events.append(GenerationEvent(id, (token,), finish=ending))
        return STEP_SECONDS + ROW_SECONDS * sum(chunk.count for chunk in chunks), events


class Simulation:
    """Users who each hold one conversation after another, and think between turns."""

    def __init__(
        self, workers: int, users: int, pool_tokens: int, in_turn: bool, slots: int = SLOTS, chats: int = 3
    ) -> None:
        self.now, self.router_seconds, self.tokens, self.requests = 0.0, 0.0, 0, 0
        self.prompt_tokens = self.cached_tokens = 0
        self.first_token_seconds: list[float] = []
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers, self._prompts = count(), system_prompts(random.Random(0))
        self._workers = [
            SimulatedWorker(Scheduler(PagePool(pages_for(pool_tokens)), slots, 256, 64)) for _ in range(workers)
        ]
        self._turns = cycle(range(workers)) if in_turn else None
        self._sinks: dict[int, Callable[[GenerationEvent], None]] = {}
        self._router = Router(10**6, 60, clock=lambda: self.now)
        for id in range(workers):
            self._router.join(id, slots, pool_tokens)
        self._users = users
        for user in range(users):
            rng = random.Random(user)
            self._at(rng.uniform(0, 5), lambda rng=rng: self._speak(rng, chats, iter(()), []))
        self._tick()

    def run(self) -> "Simulation":
        while self._users:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        return self

    def _at(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._numbers), action))

    def _route(self, call: Callable[[], object]) -> None:
        start = time.perf_counter()
        call()
        frames = self._router.take_commands()
        self.router_seconds += time.perf_counter() - start
        for id, commands in frames.items():
            for request in commands.submit:
                self._hand(id, request)

    def _tick(self) -> None:
        self._route(self._router.tick)
        self._at(0.1, self._tick)

    def _speak(self, rng: random.Random, chats: int, turns: Iterator[tuple[list[int], int]], text: list[int]) -> None:
        if not (turn := next(turns, None)):
            self._users -= not chats
            if chats:
                self._speak(rng, chats - 1, conversation(rng, self._prompts), [])
            return
        text += turn[0]
        request, sent, think_seconds = (
            EngineRequest(next(self._numbers), tuple(text), turn[1]),
            self.now,
            rng.uniform(0, 4),
        )

        def sink(event: GenerationEvent) -> None:
            if len(text) == len(request.prompt):
                self.first_token_seconds.append(self.now - sent)
            text.extend(event.tokens)
            self.tokens += 1
            if event.finish:
                self.requests += 1
                self.prompt_tokens += len(request.prompt)
                self.cached_tokens += event.finish.cached_tokens
                self._at(think_seconds, lambda: self._speak(rng, chats, turns, text))

        if self._turns:
            self._sinks[request.id] = sink
            self._hand(next(self._turns), request)
        else:
            self._route(lambda: self._router.submit(request, sink))

    def _hand(self, id: int, request: EngineRequest) -> None:
        worker = self._workers[id]
        worker.submit(request)
        if not worker.is_stepping:
            worker.is_stepping = True
            self._at(0, lambda: self._step(id))

    def _step(self, id: int) -> None:
        worker = self._workers[id]
        worker.is_stepping = bool(worker.left)
        if worker.is_stepping:
            seconds, events = worker.step()
            self._at(seconds, lambda: self._report(id, events))

    def _report(self, id: int, events: list[GenerationEvent]) -> None:
        if self._turns:
            for event in events:
                self._sinks[event.request_id](event)
        else:
            self._route(lambda: self._router.deliver(id, events, 1 / ROW_SECONDS))
        self._step(id)


def share_of_ideal(users: int, pool_tokens: int, in_turn: bool, workers: int = 4) -> tuple[float, Simulation]:
    """The prompt tokens served from cache, as a share of what one worker with no bound on its pool serves."""
    ideal = Simulation(1, users, 1 << 22, in_turn=True, slots=workers * SLOTS).run()
    run = Simulation(workers, users, pool_tokens, in_turn).run()
    return run.cached_tokens / ideal.cached_tokens, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["hits", "cost"])
    only = parser.parse_args().only
    if only != "cost":
        print(
            "| Users on 64 slots | Routed: hits | Mean first token | Round-robin: hits | Mean first token |\n"
            + "|---" * 5
            + "|"
        )
        for users in (8, 48, 128):
            runs = (share_of_ideal(users, 32768, in_turn) for in_turn in (False, True))
            cells = (f"{share:.1%} | {sum(run.first_token_seconds) / run.requests:.2f} s" for share, run in runs)
            print(f"| {users} |", " | ".join(cells), "|")
    if only != "hits":
        print("\n| Workers | Users | The router's time for each token, all included |\n|---|---|---|")
        for workers, users in ((4, 48), (4, 480), (256, 3072)):
            run = Simulation(workers, users, 32768, in_turn=False, chats=1).run()
            print(f"| {workers} | {users:,} | {1e6 * run.router_seconds / run.tokens:.1f} µs |")


if __name__ == "__main__":
    main()
