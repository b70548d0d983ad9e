"""How many rows a decode step on the CPU can carry at almost no cost. See `Backend.free_rows`."""

from math import sqrt

BASE_FREE_ROWS = 5  # measured at two threads
MAX_FREE_ROWS = 32
SATURATING_THREADS = 8  # about as many as use up a desktop's memory bandwidth


def cpu_free_rows(threads: int) -> int:
    """Estimate the free rows. They are the ratio of arithmetic to memory bandwidth, so the model's size cancels out.

    Each of the first few threads adds both arithmetic and bandwidth, so the ratio stays the same. Further threads add
    arithmetic in proportion. They add bandwidth only because larger machines have more memory channels, and that is
    taken to grow as the square root of the thread count.
    """
    growth = sqrt(max(1.0, threads / SATURATING_THREADS))
    return min(int(BASE_FREE_ROWS * growth), MAX_FREE_ROWS)
