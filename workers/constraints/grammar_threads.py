"""The threads that compile grammars and make their masks, so that the engine's thread does neither.

Work waits in a lane: a queue for one tenant and one kind of work, which has threads of its own while it is in use.
So no work ever queues behind another tenant's, and no quick mask behind a mask that is known to be slow.
"""

import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Condition, Lock, Thread, get_native_id
from typing import Literal, TypeVar

GrammarWork = Literal["compile", "quick mask", "slow mask"]
Result = TypeVar("Result")

LANE_THREADS: dict[GrammarWork, int] = {"compile": 2, "quick mask": 2, "slow mask": 1}  # the most, for each tenant
SLOW_MASK_NICENESS = 10  # With no core to spare, a slow mask gets about a tenth of one, and the forward pass the rest.
IDLE_THREAD_SECONDS = 2.0  # A thread ends after this long without work, and a lane with its last thread.


@dataclass(slots=True)
class _Lane:
    has_work: Condition
    waiting: deque[Callable[[], None]] = field(default_factory=deque)
    threads: int = 0
    idle_threads: int = 0


class GrammarThreads:
    """Runs grammar work in the background, in order of arrival within each lane."""

    def __init__(self) -> None:
        self._lock = Lock()  # guards all the lanes
        self._lanes: dict[tuple[str, GrammarWork], _Lane] = {}  # by tenant and kind of work

    def submit(self, tenant: str, kind: GrammarWork, work: Callable[[], Result]) -> Future[Result]:
        """Queue `work`. If its future is cancelled before its turn, it never runs."""
        future: Future[Result] = Future()
        with self._lock:
            lane = self._lanes.get((tenant, kind))
            if lane is None:
                lane = self._lanes[tenant, kind] = _Lane(Condition(self._lock))
            lane.waiting.append(partial(_run, work, future))
            lane.has_work.notify()
            if len(lane.waiting) > lane.idle_threads and lane.threads < LANE_THREADS[kind]:
                Thread(target=self._serve, args=(tenant, kind), name="treadle-grammar", daemon=True).start()
                lane.threads += 1
        return future

    def _serve(self, tenant: str, kind: GrammarWork) -> None:
        """Run one lane's jobs on this thread, until none has come for `IDLE_THREAD_SECONDS`."""
        if kind == "slow mask":
            _lower_thread_priority()
        while job := self._next_job(tenant, kind):
            job()
            del job  # While the thread idles, it would keep an unloaded model in memory.

    def _next_job(self, tenant: str, kind: GrammarWork) -> Callable[[], None] | None:
        """Wait for a lane's next job. If none comes, remove this thread from the lane and return None."""
        with self._lock:
            lane = self._lanes[tenant, kind]
            lane.idle_threads += 1
            lane.has_work.wait_for(lambda: lane.waiting, IDLE_THREAD_SECONDS)
            lane.idle_threads -= 1
            if lane.waiting:
                return lane.waiting.popleft()
            lane.threads -= 1
            if not lane.threads:
                del self._lanes[tenant, kind]
            return None


def _run(work: Callable[[], Result], future: Future[Result]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except BaseException as failure:  # A panic in a Rust library is no Exception.
        future.set_exception(failure)


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # Elsewhere a priority applies to the whole process.
        with suppress(OSError):
            thread_id = get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, thread_id) + SLOW_MASK_NICENESS)
