"""Settings for every test, each of which saves time."""

import gc
import os
import sys
from collections import Counter

import pytest

from treadle.daemon.cli import SINGLE_THREAD_ENV

# The tests' arrays are small, so the thread pools of NumPy and torch would only spin. Neither is imported yet.
os.environ.update(SINGLE_THREAD_ENV)

os.environ["TREADLE_KEEP_USAGE"] = "false"  # No test's daemon may write to the user's own file.

# Container images often turn bytecode off. Every process that a test starts would then compile Treadle again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Importing and collecting make millions of objects that last, which Python's default would walk again and again.
gc.set_threshold(50_000)

# These take a minute or more in few tests. Left until last, one would keep the other cores idle.
LONGEST_FILES = (
    "tests/kernels/cuda/test_compile.py",
    "tests/kernels/cpu/test_instruction_sets.py",
    "tests/kernels/cpu/test_sanitizers.py",
    "tests/kernels/cuda/test_gpu_check.py",
    "tests/surface/test_surface.py",
    "tests/daemon/server/test_chaos.py",
    "tests/daemon/cluster/test_cluster.py",
    "tests/daemon/cluster/test_embedded.py",
    "tests/test_packaging.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With --no-loadscope-reorder, xdist starts the files in this order: the longest, then those with most tests."""
    if config.getoption("loadscopereorder", True):
        return
    files = {item: item.nodeid.partition("::")[0] for item in items}
    test_counts = Counter(files.values())
    items.sort(key=lambda item: (files[item] not in LONGEST_FILES, -test_counts[files[item]], files[item]))


def pytest_collection_finish():
    gc.freeze()
