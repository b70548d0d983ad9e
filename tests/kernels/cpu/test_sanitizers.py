"""The CPU kernels under AddressSanitizer and UBSan, in memory from the allocator that the product uses."""

import os
import subprocess
import sys

import pytest

from tests.support.c_build import ROOT, build_program, compile_kernels
from treadle.kernels.cpu.backend import instruction_sets


@pytest.mark.tier2
@pytest.mark.timeout(900)
def test_the_contract_suite_passes_under_asan_and_ubsan(tmp_path):
    # Without unrolling or forced inlining, the same code is checked in a fraction of the time to compile.
    flags = "-O1", "-g1", "-DUNROLL=", "-DNO_UNROLL=", "-Dalways_inline=unused"
    flags += "-shared", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    unsupported = [name for name in ("avx-vnni", "avx512-vnni") if name not in instruction_sets()]
    left_out = [f"-DTREADLE_NO_{name.upper().replace('-', '_')}" for name in unsupported]
    library = build_program(tmp_path / "sanitized.so", compile_kernels(tmp_path, *flags, *left_out), *flags)
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {"TREADLE_CPU_LIBRARY": str(library), "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    suite = sorted((ROOT / "tests" / "kernels").glob("test_contract_*.py"))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", "-p", "tests.kernels.cpu.redzones", *suite],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
