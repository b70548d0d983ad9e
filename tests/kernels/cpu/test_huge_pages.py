"""Which of the kernels' arrays are offered huge pages, for each size that a Linux kernel may have."""

import re
from pathlib import Path

import pytest

from treadle.kernels.cpu import memory

MIB = 2**20

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this system has no huge pages"
)


@pytest.fixture
def set_page_size(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_HUGE_PAGE_SIZE_FILE", tmp_path / "size")
    return lambda size: (tmp_path / "size").write_text(f"{size}\n")


def advice_for(array):
    """What Linux was told of the array's mapping: hg for huge pages, nh for none."""
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    [flags] = [flags for start, end, flags in mappings if int(start, 16) <= array.ctypes.data < int(end, 16)]
    return set(flags.split()) & {"hg", "nh"}


def test_a_kernel_that_does_not_say_is_taken_to_have_the_usual_size(set_page_size):
    assert memory.huge_page_bytes() == 2 * MIB
    set_page_size(512 * MIB)
    assert memory.huge_page_bytes() == 512 * MIB


def test_huge_pages_of_the_usual_size_hold_caches_and_weights(set_page_size):
    set_page_size(2 * MIB)
    for array in (memory.allocate_lazily(3 * MIB), memory.WeightArena().allocate(100)):
        assert (advice_for(array), array.ctypes.data % (2 * MIB)) == ({"hg"}, 0)


@pytest.mark.parametrize("page_mib", [32, 512])
def test_larger_ones_hold_neither_a_cache_nor_a_small_model(set_page_size, page_mib):
    set_page_size(page_mib * MIB)
    assert (
        advice_for(memory.allocate_lazily(600 * MIB)) == advice_for(memory.WeightArena().allocate(100 * MIB)) == {"nh"}
    )


def test_larger_ones_hold_the_weights_after_sixteen_pages_of_them(set_page_size):
    set_page_size(32 * MIB)
    arena = memory.WeightArena()
    arrays = [arena.allocate(256 * MIB) for _ in range(3)]
    assert [advice_for(array) for array in arrays] == [{"nh"}, {"nh"}, {"hg"}]
    assert arrays[2].ctypes.data % (32 * MIB) == 0
