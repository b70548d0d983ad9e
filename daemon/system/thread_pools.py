"""The threads that parse, tokenise and format, so that the event loop never does."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LARGE_JOB_BYTES = 64 << 10


class ThreadPools:
    """A pool for each kind of job, so that a slow one waits only behind its own kind."""

    def __init__(self) -> None:
        self.small = ThreadPoolExecutor(2, "small-jobs")
        self.large = ThreadPoolExecutor(1, "large-jobs")  # They take at most one core from the model.
        self.grammars = ThreadPoolExecutor(2, "grammars")  # Even a small grammar can take seconds to compile.

    async def run(self, size_bytes: int, job: Callable[[], T]) -> T:
        """Run a job that reads or writes about this many bytes."""
        return await self.run_in(self.large if size_bytes > LARGE_JOB_BYTES else self.small, job)

    async def run_in(self, pool: ThreadPoolExecutor, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(pool, job)
