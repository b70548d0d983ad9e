"""The threads that parse, tokenise and format, so that the event loop never does. Tenants share them fairly.

Small and large jobs have separate pools, and a request body's size is only a first guess at which a job is. A small job
that turns out to be long stops at its next `checkpoint`, and starts again in the pool for large jobs. While its pool
has a thread to spare, a job that cannot be interrupted holds up no other tenant for longer than `QUICK_SECONDS`.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, TypeVar

from treadle.daemon.accounting.account import Account

T = TypeVar("T")

LARGE_JOB_BYTES = 64 << 10
QUICK_SECONDS = 0.05  # A job that takes longer is a large one, whatever its size.
BRIEF_SECONDS = 0.01  # A tenant's shorter jobs take turns on one thread, since two would only contend for the GIL.


class _JobInterrupted(BaseException):
    """Unwinds a job from a checkpoint. It is no `Exception`, so that the job's own error handlers let it pass."""


@dataclass(slots=True, eq=False)
class _Job:
    """A job's place in a pool."""

    account: Account
    work: Callable[[], Any]
    cpu_seconds: float
    outcome: Future[Any]
    awaited: asyncio.Future[Any]  # `outcome` for the caller. Cancelling the caller cancels it at once
    context: Context = field(default_factory=copy_context)  # the caller's
    started_at: float = inf
    cpu_deadline: float = inf  # on the clock of `time.thread_time`


_current_job: ContextVar[_Job | None] = ContextVar("current_job", default=None)


def checkpoint() -> None:
    """Stop the running job if its caller was cancelled, or if the job has used up its `cpu_seconds`.

    Call it before each costly part of a job that is safe to repeat. Outside a pool it does nothing.
    """
    job = _current_job.get()
    if job and (job.awaited.cancelled() or time.thread_time() > job.cpu_deadline):
        raise _JobInterrupted


class FairThreadPool:
    """Runs up to `width` jobs at once, and shares its threads among tenants. Each tenant's jobs start in order.

    A tenant with no job running goes first, and then the tenant that has lately had the least time. Once every running
    job has taken `QUICK_SECONDS`, a tenant with no job running gets an extra thread, up to `max_threads` in all.

    A thread that ends a job starts the next itself. Waiting for a turn of a busy event loop would let only a few jobs
    a second through.
    """

    def __init__(self, name: str, width: int, max_threads: int) -> None:
        self._width = width
        self._max_threads = max_threads
        self._executor = ThreadPoolExecutor(max_threads, name)
        self._running: set[_Job] = set()
        self._waiting: dict[Account, deque[_Job]] = {}  # no queue in it is empty
        self._is_timer_set = False
        self._lock = threading.Lock()  # guards those three

    async def run(self, account: Account, work: Callable[[], T], cpu_seconds: float = inf) -> T:
        """Run `work` in its turn, and charge the account for its time.

        If the caller is cancelled, the work never starts, or stops at its next checkpoint. The work also stops at a
        checkpoint once it has had `cpu_seconds` of processor time, and `_JobInterrupted` is then raised.
        """
        loop = asyncio.get_running_loop()
        outcome: Future[T] = Future()
        job = _Job(account, work, cpu_seconds, outcome, asyncio.wrap_future(outcome))
        with self._lock:
            self._waiting.setdefault(account, deque()).append(job)
            self._start_jobs(loop)
        try:
            result: T = await job.awaited
        except asyncio.CancelledError:
            with self._lock:
                if job.started_at == inf:
                    self._stop_waiting(job)
            raise
        return result

    def _execute(self, first_job: _Job, loop: asyncio.AbstractEventLoop) -> None:
        """Run a job on the present thread, and then others for as long as one may start in its place."""
        if first_job.outcome.done() and not first_job.outcome.cancelled():  # It failed for want of a thread.
            return
        job: _Job | None = first_job
        while job:
            report = job.context.run(_attempt, job)
            with self._lock:
                self._running.remove(job)
                job.account.charge_preparation(time.monotonic() - job.started_at)
                job = self._take_next_job(loop)
                self._start_jobs(loop)
            report()

    def _on_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            self._is_timer_set = False
            self._start_jobs(loop)

    def _stop_waiting(self, job: _Job) -> None:
        line = self._waiting[job.account]
        line.remove(job)
        if not line:
            del self._waiting[job.account]

    def _start_jobs(self, loop: asyncio.AbstractEventLoop) -> None:
        """Give a thread to every job that may start now. The lock is held."""
        while job := self._take_next_job(loop):
            try:
                self._executor.submit(self._execute, job, loop)
            except RuntimeError as error:  # No thread could be started.
                if not job.outcome.running() and not job.outcome.done():
                    self._running.remove(job)
                    job.outcome.set_exception(error)

    def _take_next_job(self, loop: asyncio.AbstractEventLoop) -> _Job | None:
        """Count the next job as running, if one may start, or set the timer for an extra thread. The lock is held."""
        if not self._waiting or len(self._running) >= self._max_threads:
            return None
        now = time.monotonic()
        busy = {job.account for job in self._running}
        account = min(self._waiting, key=lambda account: (account in busy, account.recent_preparation_seconds))
        is_full = len(self._running) >= self._width
        if is_full and account in busy:
            return None
        if is_full or account in busy:
            latest_start = max(job.started_at for job in self._running)
            delay_seconds = latest_start + (QUICK_SECONDS if is_full else BRIEF_SECONDS) - now
            if delay_seconds > 0:
                if not self._is_timer_set:
                    self._is_timer_set = True
                    loop.call_soon_threadsafe(loop.call_later, delay_seconds, self._on_timer, loop)
                return None
        job = self._waiting[account][0]
        self._stop_waiting(job)
        job.started_at = now
        self._running.add(job)
        return job


def _attempt(job: _Job) -> Callable[[], None]:
    """Do a job's work, unless it has been cancelled. Returns the function that gives its caller the outcome."""
    if job.awaited.cancelled() or not job.outcome.set_running_or_notify_cancel():
        return lambda: None
    job.cpu_deadline = time.thread_time() + job.cpu_seconds
    _current_job.set(job)
    try:
        return partial(job.outcome.set_result, job.work())
    except BaseException as failure:
        return partial(job.outcome.set_exception, failure)
    finally:
        _current_job.set(None)  # The job holds its context, and a cycle would keep its result alive.


class ThreadPools:
    """A pool for each kind of job, so that a job waits only behind its own kind."""

    def __init__(self) -> None:
        self.small = FairThreadPool("small-jobs", width=2, max_threads=8)
        self.large = FairThreadPool("large-jobs", width=1, max_threads=3)  # One tenant takes one core at most.
        self.grammars = FairThreadPool("grammars", width=2, max_threads=6)  # A small grammar can take seconds.
        self.images = FairThreadPool("images", width=2, max_threads=6)  # for the calls that decode any
        self.background = ThreadPoolExecutor(1, "background")  # for the daemon's own jobs, which no call waits for

    async def run(self, account: Account, size_bytes: int, work: Callable[[], T]) -> T:
        """Run a tenant's job that reads or writes about this many bytes."""
        if size_bytes <= LARGE_JOB_BYTES:
            try:
                return await self.small.run(account, work, cpu_seconds=QUICK_SECONDS)
            except _JobInterrupted:
                pass
        return await self.large.run(account, work)
