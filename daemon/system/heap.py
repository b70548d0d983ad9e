"""Returns the heap's free pages to the system.

Under load, glibc's heap grows by about 50 bytes of holes for each request, though what is in use stays the same.
"""

import asyncio
import ctypes
from typing import NoReturn

from treadle.daemon.system.threads import run_in_thread

TRIM_INTERVAL_SECONDS = 30


async def trim_heap() -> None:
    """Calls malloc_trim, off the event loop."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        await run_in_thread("trim", lambda: trim(ctypes.c_size_t(0)))


async def trim_heap_periodically() -> NoReturn:
    while True:
        await asyncio.sleep(TRIM_INTERVAL_SECONDS)
        await trim_heap()
