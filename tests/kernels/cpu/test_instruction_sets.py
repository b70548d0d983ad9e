"""The SIMD kernels against the portable ones, bit for bit, through compare.c."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.support.c_build import build
from treadle.kernels.cpu.backend import instruction_sets

DRIVER = Path(__file__).with_name("compare.c")

pytestmark = [pytest.mark.tier2, pytest.mark.timeout(900)]


def sets_that_agree(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_this_processors_kernels_give_the_portable_kernels_bits(tmp_path):
    driver = build(tmp_path / "compare", "-DTREADLE_ALWAYS_FUSE", extra_sources=[DRIVER])
    assert sets_that_agree(driver) == instruction_sets()[:-1]
    if platform.machine() == "x86_64":  # One from before AVX2 must never meet an instruction of it.
        assert sets_that_agree("qemu-x86_64", "-cpu", "Nehalem", driver) == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the test above runs them natively")
def test_the_neon_kernels_give_the_portable_kernels_bits(tmp_path):
    driver = build(tmp_path / "compare", "-static", compiler="aarch64-linux-gnu-gcc", extra_sources=[DRIVER])
    assert sets_that_agree("qemu-aarch64", "-cpu", "neoverse-n1", driver) == ["neon-dotprod", "neon"]
    assert sets_that_agree("qemu-aarch64", "-cpu", "cortex-a72", driver) == ["neon"]
