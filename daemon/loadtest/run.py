"""One run: requests sent at one load, and a watch on the harness itself."""

import asyncio
import time
from array import array
from collections.abc import Callable, Iterator
from itertools import count, islice, takewhile
from random import Random

from treadle.daemon.loadtest.driver import Sample
from treadle.daemon.loadtest.settings import Load
from treadle.daemon.loadtest.target import Target
from treadle.daemon.loadtest.workloads import Jobs
from treadle.daemon.system.open_files import raise_file_limit
from treadle.workers.protocol.errors import TreadleError

TICK_SECONDS = 0.02
RETRY_SECONDS = 0.1  # a user's pause after an error, without which a dead server would be asked in a tight loop
SPARE_FILES = 64


def most_connections() -> int:
    return raise_file_limit() - SPARE_FILES


def check_room(load: Load) -> None:
    if (most := most_connections()) < load.users:
        raise TreadleError(f"the limit on open files leaves room for {most:,} users: raise it with ulimit -n")


def arrivals(load: Load, seed: int) -> Iterator[float]:
    """When each request of an open loop is due, in seconds from the start."""

    def endless(rate: float) -> Iterator[float]:
        random, due = Random(f"{seed} arrivals"), 0.0
        for index in count(1):
            yield due
            due = index // load.burst * load.burst / rate if load.burst else due + random.expovariate(rate)

    times = islice(endless(load.rate) if load.rate else load.times, load.most_requests)
    return takewhile(lambda due: load.seconds is None or due < load.seconds, times)


class Run:
    """If `go` is cancelled, what was measured until then is still here."""

    def __init__(self, target: Target, load: Load, jobs: Jobs, seed: int) -> None:
        self.load, self._target, self._jobs, self._seed = load, target, jobs, seed
        self._clock = asyncio.get_running_loop().time
        self.samples: list[Sample] = []
        self.lags = array("f")  # how late the loop woke, at each tick
        self.started = self._clock()
        self.seconds = self.cpu_seconds = 0.0
        self.in_flight = self.most_in_flight = self.errors = self.output_tokens = 0
        self._timed_in_flight, self._is_sending = 0, True

    async def go(self, on_tick: Callable[["Run"], None]) -> None:
        check_room(self.load)
        self.started, cpu_started = self._clock(), time.thread_time()
        watch = asyncio.create_task(self._watch(on_tick))
        try:
            async with asyncio.TaskGroup() as tasks:
                if self.load.is_open:
                    for offset in arrivals(self.load, self._seed):
                        await asyncio.sleep(self.started + offset - self._clock())
                        tasks.create_task(self._request(self.started + offset))
                    self._is_sending = False
                else:
                    for _ in range(self.load.users):
                        tasks.create_task(self._user())
                        await asyncio.sleep(0)  # so that the first is not timed while the last is being made
        finally:
            watch.cancel()
            self.seconds = max((sample.ended for sample in self.samples), default=self.started) - self.started
            if self.load.is_open and not self._is_sending:  # a quiet end is part of the load that was offered
                self.seconds = max(self.seconds, (self.load.most_requests is None and self.load.seconds) or 0)
            self.cpu_seconds = time.thread_time() - cpu_started

    async def _user(self) -> None:
        most, seconds = self.load.most_requests, self.load.seconds
        while len(self.samples) != most and (seconds is None or self._clock() - self.started < seconds):
            if (await self._request(None)).cause:
                await asyncio.sleep(RETRY_SECONDS)
        self._is_sending = False

    async def _request(self, due: float | None) -> Sample:
        job = self._jobs.take()
        is_timed = not job.is_slow and job.leaves_after is None
        wanted_output = job.output_tokens if job.is_exact else None
        due = self._clock() if due is None else due
        sample = Sample(job.group, due, is_timed, job.prompt_tokens, wanted_output, job.line, job.is_fresh)
        self.samples.append(sample)
        self.in_flight += 1
        self._timed_in_flight += is_timed
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        answer = await self._target.send(job, sample, self.load.timeout_seconds, self._may_dawdle)
        self.in_flight -= 1
        self._timed_in_flight -= is_timed
        self.errors += sample.outcome == "error"
        if sample.outcome == "completed":
            self.output_tokens += sample.output_tokens or 0
            self._jobs.answered(job, answer)
        return sample

    def _may_dawdle(self) -> bool:
        """Slow readers with nobody left to hinder would only stretch the run."""
        return self._is_sending or self._timed_in_flight > 0

    async def _watch(self, on_tick: Callable[["Run"], None]) -> None:
        while True:
            due = self._clock() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.lags.append(max(0, self._clock() - due))
            self.seconds = self._clock() - self.started
            on_tick(self)
