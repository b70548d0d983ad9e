"""The emulator catches each kind of bug that it claims to, and passes the same kernels without them."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.cuda import open_cuda_backend
from tests.support.emulator import ORDERS, DeviceFault, EmulatedDevice
from treadle.kernels.cuda.runtime.launcher import load_kernels
from treadle.kernels.cuda.runtime.memory import DeviceArena
from treadle.kernels.cuda.runtime.sources import KernelVariant

PLANTED = Path(__file__).with_name("planted.cu").read_text()
SOURCE = f'{KernelVariant("runtime/common.cuh").source()}#line 1 "planted.cu"\n{PLANTED}'
BUGS = [  # the kernel, its bug, the fault, and the comment on the line that is blamed
    ("reverse_twice", 1, "read of unwritten shared memory", "unwritten"),
    ("reverse_twice", 2, "race in shared memory", None),
    ("reverse_twice", 3, "race in shared memory", None),
    ("count_threads", 1, "race in shared memory|unwritten shared memory", None),
    ("count_threads", 2, "race in shared memory", None),
    ("swap_in_warp", 1, "race in shared memory", None),
    ("increment", 1, "race in global memory", None),
    ("increment", 2, "out-of-bounds read", "read beyond"),
    ("increment", 3, "out-of-bounds write", "write before"),
    ("load", 1, "out-of-bounds index", "overrun"),
    ("load", 2, "misaligned", "word"),
    ("load", 3, "misaligned", "vector"),
    ("load", 4, "integer overflow", "overflow"),
    ("load", 5, "out-of-bounds prefetch", "prefetch"),
    ("diverge", 1, "divergent", None),
    ("diverge", 2, "divergent", None),
    ("diverge", 3, "divergent matrix product", "one lane"),
    ("diverge", 4, "divergent barrier", "returned"),
    ("copy_twice", 1, "before the wait for its asynchronous copy", "arrived"),  # no wait
    ("copy_twice", 2, "race in shared memory|before the wait", "arrived"),  # a wait after the barrier
    ("copy_twice", 3, "race in shared memory|before the wait", None),  # a copy over what others still read
    ("copy_twice", 4, "misaligned", "copy"),
    ("sum_when_last", 1, "race in global memory", None),  # a write after the fence
    ("sum_when_last", 2, "race in global memory", None),  # the first block takes itself for the last
    ("sum_when_last", 3, "race in global memory", None),  # an ordinary load
]


def run(device, name, argument=0, values=None):
    values, memory = np.arange(64, dtype=np.int32) if values is None else values, DeviceArena(device, 0)
    array = memory.copy_of(values)
    load_kernels(device, SOURCE)[name]((2 if name in ("increment", "sum_when_last") else 1,), array, argument)
    memory.read(values, array)
    return values


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("name", "bug", "fault", "comment"), BUGS)
def test_a_planted_bug_is_caught_in_every_order_and_its_line_is_named(order, name, bug, fault, comment):
    device = EmulatedDevice(order=order)
    with pytest.raises(DeviceFault, match=fault) as caught:
        run(device, name, bug)
    line = int(re.search(r"planted\.cu:(\d+)", str(caught.value))[1])
    assert comment is None or PLANTED.splitlines()[line - 1].endswith(f"// {comment}")
    run(device, name)


@pytest.mark.parametrize("checked", [True, False])
def test_the_kernels_without_their_bugs_give_their_answers(checked):
    device = EmulatedDevice(order="shuffled", checked=checked)
    assert run(device, "reverse_twice").tolist() == list(range(64))
    assert run(device, "count_threads").tolist() == [64] * 64
    assert run(device, "increment").tolist() == list(range(1, 65))
    assert run(device, "copy_twice").tolist() == list(range(64))
    assert run(device, "sum_when_last")[32] == 32


def test_threads_run_in_the_order_asked_for():
    forward, backward, shuffled = (run(EmulatedDevice(order=order), "record_order").tolist() for order in ORDERS)
    assert forward == backward[::-1] == sorted(shuffled) == list(range(64))
    assert shuffled not in (forward, backward)


def test_tiny_floats_are_flushed_to_zero_in_kernels_and_nowhere_else():
    values = np.array([1e-40, 2e-38, 1] * 11, np.float32)
    assert run(EmulatedDevice(), "scale", 0.25, values.copy())[:3].tolist() == [0, 0, 0.25]
    assert (values / 4 > 0).all()


def test_devices_work_side_by_side_on_other_threads():
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: run(EmulatedDevice(), "reverse_twice").tolist(), range(30))
    assert list(results) == [list(range(64))] * 30


def test_another_devices_memory_is_out_of_reach():
    other = EmulatedDevice()
    with pytest.raises(DeviceFault, match="not within an allocation"):
        load_kernels(EmulatedDevice(), SOURCE)["scale"]((1,), DeviceArena(other, 0).zeros(32, np.float32), 1.0)


@pytest.mark.parametrize(("bug", "fault"), [(2, "out-of-bounds read"), (3, "out-of-bounds write")])
def test_an_overrun_into_a_neighbour_in_the_backends_arena_is_caught(bug, fault):
    device = EmulatedDevice()
    arena = open_cuda_backend(device).memory
    before, array, after = (arena.zeros(64, np.int32) for _ in range(3))
    assert (before.address + 256, array.address + 256) == (array.address, after.address)
    increment = load_kernels(device, SOURCE)["increment"]
    increment((2,), array, 0)
    with pytest.raises(DeviceFault, match=fault):
        increment((2,), array, bug)


def test_memory_runs_out_and_comes_back_on_closing():
    device = EmulatedDevice(memory_bytes=1000)
    address = device.allocate(600)
    with pytest.raises(MemoryError):
        device.allocate(401)
    with pytest.raises(DeviceFault, match="not within an allocation"):
        device.upload(address + 1, np.zeros(600, np.uint8))
    assert (device.free_bytes(), device.allocated_bytes) == (400, 600)
    device.close()
    assert (device.free_bytes(), device.peak_bytes) == (1000, 600)


def test_a_pinned_array_may_be_rewritten_only_after_a_wait():
    device = EmulatedDevice()
    address, pinned = device.allocate(8), device.pinned(8)
    device.upload(address, pinned)
    device.synchronize()
    pinned += 1
    device.upload(address, pinned[:4])
    pinned[3] += 1
    with pytest.raises(DeviceFault, match="pinned memory was rewritten"):
        device.synchronize()


def test_a_graph_runs_only_when_replayed_and_keeps_its_arguments():
    device, values, factors = EmulatedDevice(), np.ones(32, np.float32), [2.0]
    memory, scale = DeviceArena(device, 0), load_kernels(device, SOURCE)["scale"]
    array = memory.copy_of(values)
    graph = device.capture(lambda: scale((1,), array, factors[0]))
    factors[0] = 3.0
    graph()
    graph()
    memory.read(values, array)
    assert (values == 4).all()


@pytest.mark.parametrize("call", ["allocate", "pinned", "upload", "download", "synchronize", "compile"])
def test_nothing_but_launches_can_be_captured(call):
    device, host = EmulatedDevice(), np.zeros(8, np.uint8)
    address = device.allocate(8)
    arguments = {"upload": (address, host), "download": (host, address), "synchronize": (), "compile": (SOURCE,)}
    with pytest.raises(DeviceFault, match="cannot be part of a graph"):
        device.capture(lambda: getattr(device, call)(*arguments.get(call, (8,))))
    device.synchronize()
