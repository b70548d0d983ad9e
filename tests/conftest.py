"""Settings for every test, each of which saves time."""

import gc
import os
import sys

from treadle.daemon.cli import SINGLE_THREAD_ENV

# The tests' arrays are small, so the thread pools of NumPy and torch would only spin. Neither is imported yet.
os.environ.update(SINGLE_THREAD_ENV)

# Container images often turn bytecode off. Every process that a test starts would then compile Treadle again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Importing and collecting make millions of objects that last, which Python's default would walk again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()
