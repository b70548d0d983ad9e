"""The router's and the scheduler's time for each token, at ten times the queue, the prompt or the slots.

python -m benchmarks.scheduling

The scheduler's includes filling the batch. A prompt's tokens count as tokens, since each is hashed once.
"""

import random
import time
from itertools import count

from treadle.daemon.routing.router import Router
from treadle.kernels.backend import Batch, pages_for
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.engine.sequences import Sequence, Slot
from treadle.workers.kv_cache.page_pool import PagePool, root_key
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

ANSWER_TOKENS = 200
CASES = {
    "The base": (100, 800, 16),
    "Ten times the queue": (1000, 800, 16),
    "Ten times the prompt": (100, 8000, 16),
    "Ten times the slots": (100, 800, 160),
}


def microseconds(queue: int, prompt_tokens: int, slots: int) -> tuple[float, float, float]:
    """For each token: the router's, the scheduler's, and the scheduler's in steps with no prompt."""
    rng, ids, pages = random.Random(0), count(), pages_for(prompt_tokens + ANSWER_TOKENS)
    filler = tuple(rng.choices(range(30_000), k=prompt_tokens - 1))
    router, scheduler = Router(10**6, 60), Scheduler(PagePool(2 * slots * pages), slots, 2048, 2048)
    batch, left = Batch(2048 + slots, slots, pages, slots), {}
    router.join(0, slots, 2 * slots * pages * 16)

    def submit() -> None:
        id = next(ids)
        router.submit(EngineRequest(id, (id, *filler), ANSWER_TOKENS, tenant=f"t{id % 4}"), lambda event: None)

    for _ in range(queue + slots):
        submit()
    routing = scheduling = streaming = 0.0
    tokens = streamed = ended = 0
    while ended < max(160, 3 * slots):
        for request in (each for commands in router.take_commands().values() for each in commands.submit):
            left[request.id] = ANSWER_TOKENS
            scheduler.add(Slot(request.id, (Sequence(list(request.prompt), root_key("")),)))
        start = time.perf_counter()
        chunks = scheduler.schedule()
        batch.clear()
        for chunk in chunks:
            sequence, first = chunk.sequence, chunk.sequence.computed
            batch.add(sequence.tokens[first : first + chunk.count], first, sequence.pages, chunk.is_last)
        scheduler.commit(chunks)
        seconds, rows = time.perf_counter() - start, batch.rows.count
        scheduling, tokens = scheduling + seconds, tokens + rows
        if rows == len(chunks):
            streaming, streamed = streaming + seconds, streamed + rows
        events = []
        for chunk in (each for each in chunks if each.is_last):
            chunk.sequence.tokens.append(5)
            left[id := chunk.slot.request_id] -= 1
            events.append(GenerationEvent(id, (5,), finish=None if left[id] else Finish("length")))
            if not left[id]:
                scheduler.remove(chunk.slot)
        start, endings = time.perf_counter(), sum(bool(each.finish) for each in events)
        router.deliver(0, events)
        for _ in range(endings):
            submit()
        routing, ended = routing + time.perf_counter() - start, ended + endings
    return 1e6 * routing / tokens, 1e6 * scheduling / tokens, 1e6 * streaming / streamed


def main() -> None:
    print(
        "| | Queue | Prompt | Slots | Router, µs | Scheduler, µs | The same, while only streams run |\n"
        + "|---" * 7
        + "|"
    )
    for name, case in CASES.items():
        print(f"| {name} |", *(f"{each:,} |" for each in case), *(f"{each:.2f} |" for each in microseconds(*case)))


if __name__ == "__main__":
    main()
