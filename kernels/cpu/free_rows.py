"""How many rows a decode step on the CPU can carry at almost no cost. See `Backend.free_rows`."""

from math import sqrt

BASE_FREE_ROWS = 5  # measured at two threads
MAX_FREE_ROWS = 32  # a GPU's
SATURATING_THREADS = 8  # about as many as use up a desktop's memory bandwidth


def cpu_free_rows(threads: int) -> int:
    """Estimate the free rows. They are the ratio of arithmetic to memory bandwidth, so the model's size cancels out.

    Each of the first few threads brings both. Further ones bring arithmetic in proportion, and bandwidth only because
    larger machines have more memory channels, which is taken to go as the square root of the threads.
    """
    growth = sqrt(max(1.0, threads / SATURATING_THREADS))
    return min(int(BASE_FREE_ROWS * growth), MAX_FREE_ROWS)
