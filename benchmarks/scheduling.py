"""The router's and the scheduler's time for each token, at ten times the queue, the prompt or the slots.

python -m benchmarks.scheduling

The scheduler's includes filling the batch. A prompt's tokens count as tokens, since each is hashed once.
"""

import random
import time
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from treadle.daemon.routing.router import Router
from treadle.kernels.batch import PAGE_TOKENS, ForwardBatch, pages_for
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.page_pool import root_key
from treadle.workers.kv_cache.sequences import Chunk, Sequence, Slot
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

ANSWER_TOKENS = 200
BATCH_TOKENS = 2048
GENERATED_TOKEN = 5


class SchedulingCase(NamedTuple):
    queue: int  # requests that wait in the router
    prompt_tokens: int
    slots: int


CASES = {
    "The base": SchedulingCase(100, 800, 16),
    "Ten times the queue": SchedulingCase(1000, 800, 16),
    "Ten times the prompt": SchedulingCase(100, 8000, 16),
    "Ten times the slots": SchedulingCase(100, 800, 160),
}


@dataclass
class TokenTime:
    """The time that was spent on some tokens."""

    seconds: float = 0.0
    tokens: int = 0

    def add(self, seconds: float, tokens: int) -> None:
        self.seconds += seconds
        self.tokens += tokens

    @property
    def microseconds_per_token(self) -> float:
        return 1e6 * self.seconds / self.tokens


class SchedulingRun:
    """The real router in front of one real scheduler, with no model. Each request that ends is replaced."""

    def __init__(self, case: SchedulingCase) -> None:
        self.routing = TokenTime()
        self.scheduling = TokenTime()
        self.decode_scheduling = TokenTime()  # in the steps with no prompt
        self._case = case
        self._request_ids = count()
        self._filler = tuple(random.Random(0).choices(range(30_000), k=case.prompt_tokens - 1))
        self._tokens_left: dict[int, int] = {}  # by request id

        request_pages = pages_for(case.prompt_tokens + ANSWER_TOKENS)
        pool_pages = 2 * case.slots * request_pages
        self._scheduler = Scheduler(KvCacheManager(pool_pages), case.slots, BATCH_TOKENS, BATCH_TOKENS)
        self._batch = ForwardBatch(BATCH_TOKENS + case.slots, case.slots, request_pages, case.slots)
        self._router = Router(10**6, 60)
        self._router.add_worker(0, case.slots, pool_pages * PAGE_TOKENS)

    def run(self) -> None:
        for _ in range(self._case.queue + self._case.slots):
            self._submit()
        finished = 0
        while finished < max(160, 3 * self._case.slots):
            self._take_commands()
            chunks = self._timed_schedule()
            events = [self._generate(chunk) for chunk in chunks if chunk.is_last]
            finished += self._timed_route(events)

    def _submit(self) -> None:
        request_id = next(self._request_ids)
        request = EngineRequest(request_id, (request_id, *self._filler), ANSWER_TOKENS, tenant=f"t{request_id % 4}")
        self._router.submit(request, lambda event: None)

    def _take_commands(self) -> None:
        for commands in self._router.take_commands().values():
            for request in commands.submit:
                self._tokens_left[request.id] = ANSWER_TOKENS
                self._scheduler.add(Slot(request.id, (Sequence(list(request.prompt), root_key("")),)))

    def _timed_schedule(self) -> list[Chunk]:
        """Schedule a step, fill its batch and commit it."""
        batch = self._batch
        start = time.perf_counter()
        chunks = self._scheduler.schedule()
        batch.clear()
        for chunk in chunks:
            sequence = chunk.sequence
            first = sequence.computed_tokens
            batch.add(
                sequence.tokens[first : first + chunk.token_count],
                first,
                sequence.tables[0].pages,
                1 if chunk.is_last else 0,
            )
        self._scheduler.cache.commit(chunks)
        seconds = time.perf_counter() - start
        self.scheduling.add(seconds, batch.rows.count)
        if batch.rows.count == len(chunks):
            self.decode_scheduling.add(seconds, batch.rows.count)
        return chunks

    def _generate(self, chunk: Chunk) -> GenerationEvent:
        request_id = chunk.slot.request_id
        chunk.sequence.tokens.append(GENERATED_TOKEN)
        self._tokens_left[request_id] -= 1
        if self._tokens_left[request_id]:
            return GenerationEvent(request_id, (GENERATED_TOKEN,))
        self._scheduler.remove(chunk.slot)
        return GenerationEvent(request_id, (GENERATED_TOKEN,), finish=Finish("length"))

    def _timed_route(self, events: list[GenerationEvent]) -> int:
        """Deliver a step's events, replace the requests that have finished, and return how many those are."""
        start = time.perf_counter()
        finished = sum(1 for event in events if event.finish)
        self._router.deliver(0, events)
        for _ in range(finished):
            self._submit()
        self.routing.add(time.perf_counter() - start, self._batch.rows.count)
        return finished


def main() -> None:
    print("| | Queue | Prompt | Slots | Router, µs | Scheduler, µs | The same, while only streams run |")
    print("|---" * 7 + "|")
    for name, case in CASES.items():
        run = SchedulingRun(case)
        run.run()
        times = (run.routing, run.scheduling, run.decode_scheduling)
        cells = [name, *(f"{size:,}" for size in case), *(f"{spent.microseconds_per_token:.2f}" for spent in times)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
