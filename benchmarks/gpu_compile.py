"""Compiles a share of the kernels' variants, into CuPy's cache on disk. gpu_check.py runs one of these on each core.

Its arguments are the device, as tests/kernels/devices.py names it, which share to take, and how many there are.
"""

import sys
from contextlib import closing
from itertools import islice

from tests.kernels.devices import open_device
from tests.support.cuda import every_variant
from treadle.kernels.cuda.runtime.launcher import load_kernels

if __name__ == "__main__":
    device, share, shares = sys.argv[1:]
    with closing(open_device(device)) as gpu:
        for variant in islice(every_variant(), int(share), None, int(shares)):
            load_kernels(gpu, variant.source())
