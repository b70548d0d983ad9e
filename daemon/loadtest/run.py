"""One run: sends requests at one load, and watches whether the harness itself keeps up."""

import asyncio
import time
from array import array
from collections.abc import Callable, Iterator
from itertools import count, islice, takewhile
from math import inf
from random import Random

from treadle.daemon.loadtest.driver import BenchResult
from treadle.daemon.loadtest.settings import Load
from treadle.daemon.loadtest.target import TargetServer
from treadle.daemon.loadtest.workloads import RequestGenerator
from treadle.daemon.system.open_files import raise_file_limit
from treadle.workers.protocol.errors import TreadleError

TICK_SECONDS = 0.02
RETRY_SECONDS = 0.1  # a user's pause after an error, without which a dead server would be asked in a tight loop
SPARE_FILES = 64


def max_connections() -> int:
    """Raises the limit on open files, and returns how many connections it leaves room for."""
    return raise_file_limit() - SPARE_FILES


def check_file_limit(load: Load) -> None:
    """Raises if the limit on open files does not allow a connection for each user."""
    connections = max_connections()
    if connections < load.users:
        raise TreadleError(f"the limit on open files leaves room for {connections:,} users: raise it with ulimit -n")


def arrival_times(load: Load, seed: int) -> Iterator[float]:
    """When each request of an open loop is due, in seconds from the start."""
    times = _times_at_rate(load.rate, load.burst, seed) if load.rate else load.times
    return takewhile(lambda due: load.seconds is None or due < load.seconds, islice(times, load.most_requests))


def _times_at_rate(rate: float, burst: int | None, seed: int) -> Iterator[float]:
    """Endless arrivals from 0: in evenly spaced bursts, or else as a Poisson process."""
    random = Random(f"{seed} arrivals")
    due = 0.0
    for index in count(1):
        yield due
        if burst:
            first_of_burst = index // burst * burst
            due = first_of_burst / rate
        else:
            due += random.expovariate(rate)


class LoadRun:
    """Sends one load to one server, and collects the results. A cancelled `execute` keeps the results so far."""

    def __init__(self, target: TargetServer, load: Load, requests: RequestGenerator, seed: int) -> None:
        self.load = load
        self._target = target
        self._requests = requests
        self._seed = seed
        self._clock = asyncio.get_running_loop().time
        self.results: list[BenchResult] = []  # in the order of sending, with those still in flight
        self.loop_lag_seconds = array("f")  # how late the event loop woke, at each tick
        self.started_at = self._clock()
        self.seconds = 0.0
        self.cpu_seconds = 0.0  # the harness's own
        self.in_flight = 0
        self.peak_in_flight = 0
        self.errors = 0
        self.output_tokens = 0
        self._timed_in_flight = 0
        self._is_sending = True
        self._think_random = Random(f"{seed} thinking")

    async def execute(self, on_tick: Callable[["LoadRun"], None]) -> None:
        """Sends the load and waits for every answer. `on_tick` is called every TICK_SECONDS meanwhile."""
        check_file_limit(self.load)
        self.started_at = self._clock()
        cpu_seconds_before = time.thread_time()
        ticker = asyncio.create_task(self._tick(on_tick))
        try:
            async with asyncio.TaskGroup() as tasks:
                if self.load.is_open:
                    await self._send_at_arrival_times(tasks)
                else:
                    await self._start_users(tasks)
        finally:
            ticker.cancel()
            self.seconds = self._duration_seconds()
            self.cpu_seconds = time.thread_time() - cpu_seconds_before

    async def _send_at_arrival_times(self, tasks: asyncio.TaskGroup) -> None:
        for offset in arrival_times(self.load, self._seed):
            due_at = self.started_at + offset
            await asyncio.sleep(due_at - self._clock())
            tasks.create_task(self._send_request(due_at))
        self._is_sending = False

    async def _start_users(self, tasks: asyncio.TaskGroup) -> None:
        for _ in range(self.load.users):
            tasks.create_task(self._act_as_user())
            await asyncio.sleep(0)  # so that the first is not timed while the last is being made

    def _duration_seconds(self) -> float:
        """From the start to the end of the last answer. An open loop that only a duration ends lasts at least that."""
        load = self.load
        ended_at = max((result.ended_at for result in self.results), default=self.started_at)
        seconds = ended_at - self.started_at
        if not load.is_open or self._is_sending:
            return seconds
        planned_seconds = load.seconds if load.most_requests is None else None
        return max(seconds, planned_seconds or 0)

    async def _act_as_user(self) -> None:
        """One user of a closed loop: sends a request whenever its last one has ended, and it has thought."""
        if self.results:
            await self._think(0, 1)  # so that users who think do not all begin at once
        max_requests = self.load.most_requests
        max_seconds = self.load.seconds
        while len(self.results) != max_requests:
            if max_seconds is not None and self._clock() - self.started_at >= max_seconds:
                break
            result = await self._send_request(due_at=None)
            if result.error_cause:
                await asyncio.sleep(RETRY_SECONDS)
        self._is_sending = False

    async def _send_request(self, due_at: float | None) -> BenchResult:
        """Sends the next request and waits for its end. With no `due_at`, it is due as soon as it has been made."""
        request = self._requests.next_request()
        result = BenchResult(
            request.group,
            due_at=self._clock() if due_at is None else due_at,
            is_timed=not request.is_slow and request.disconnect_after_chunks is None,
            expected_prompt_tokens=request.prompt_tokens,
            expected_output_tokens=request.output_tokens if request.has_exact_length else None,
            replay_line=request.replay_line,
            expects_cache_miss=request.expects_cache_miss,
        )
        self.results.append(result)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        if result.is_timed:
            self._timed_in_flight += 1

        answer = await self._target.send(request, result, self.load.timeout_seconds, self._may_read_slowly)

        self.in_flight -= 1
        if result.is_timed:
            self._timed_in_flight -= 1
        if result.outcome == "error":
            self.errors += 1
        elif result.outcome == "completed":
            self.output_tokens += result.output_tokens or 0
            await self._think(0.5, 1.5)  # first, or another user would take this conversation's next turn at once
            self._requests.record_answer(request, answer)
        return result

    async def _think(self, least_share: float, most_share: float) -> None:
        """Pauses for a random share of the think time, unless the run has no more to send."""
        load = self.load
        if load.think_seconds and len(self.results) != load.most_requests:
            seconds_left = inf if load.seconds is None else self.started_at + load.seconds - self._clock()
            share = self._think_random.uniform(least_share, most_share)
            await asyncio.sleep(min(share * load.think_seconds, seconds_left))

    def _may_read_slowly(self) -> bool:
        """Whether slow readers can still hinder a timed request. If not, reading slowly only stretches the run."""
        return self._is_sending or self._timed_in_flight > 0

    async def _tick(self, on_tick: Callable[["LoadRun"], None]) -> None:
        """Measures how late the event loop wakes, and reports progress, until it is cancelled."""
        while True:
            due_at = self._clock() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.loop_lag_seconds.append(max(0, self._clock() - due_at))
            self.seconds = self._clock() - self.started_at
            on_tick(self)
