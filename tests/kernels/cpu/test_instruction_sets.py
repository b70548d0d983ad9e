"""Every build of the kernels against the portable one, bit for bit, and how each divides a step among many threads.

The builds take far longer than the checks, so those that share one are in this one file, which one process runs.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.c_build import KERNELS, build_program, compile_as_installed, compile_kernels, compile_object
from treadle.kernels.cpu.backend import instruction_sets

HERE = Path(__file__).parent
ON_X86 = platform.machine() == "x86_64"
# From Intel's manual: AVX512F, DQ, BW and VL in CPUID.7.0:EBX, AVX512_VNNI in ECX, AVX-VNNI in CPUID.7.1:EAX, and XCR0.
ONLY_AVX_VNNI = "0 0 10 7"
PROCESSORS = {
    "c0030000 800 10 e7": ["avx512-vnni", "avx-vnni"],
    ONLY_AVX_VNNI: ["avx-vnni"],
    "c0030000 800 0 e7": ["avx512-vnni"],
    "c0030000 0 0 e7": [],
    "40030000 800 0 e7": [],
    "80030000 800 0 e7": [],
    "c0010000 800 0 e7": [],
    "c0020000 800 0 e7": [],
    "c0030000 800 10 7": ["avx-vnni"],
    "c0030000 800 0 67": [],
    "c0030000 800 10 3": [],
}

pytestmark = [pytest.mark.tier2, pytest.mark.timeout(900)]
needs_avx2 = pytest.mark.skipif("avx2" not in instruction_sets(), reason="this processor has no AVX2")


def run(*command, **settings):
    result = subprocess.run(list(map(str, command)), env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def sets_that_agree(*command, **settings):
    return run(*command, **settings).stdout.split()


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return compile_as_installed(tmp_path_factory.mktemp("kernels"), "-DTREADLE_ALWAYS_FUSE")


@pytest.fixture(scope="module")
def compare(kernels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    # -O3 would copy the functions for each constant argument, which takes far longer than the runs do.
    portable_16 = compile_object(HERE / "portable_16.c", folder / "portable_16.o", "-DTREADLE_ALWAYS_FUSE", "-O2")
    sources = [HERE / "compare.c", portable_16]
    if ON_X86:
        sources.append(HERE / "pretend_vnni.c")
    flags = "-DTREADLE_ALWAYS_FUSE", "-Wl,--wrap=read_x86_features"
    return build_program(folder / "compare", [*sources, *kernels], *flags)


def test_every_set_gives_the_portable_kernels_bits_on_any_number_of_threads(compare):
    assert sets_that_agree(compare, 1, 2, 3, 7, 64, 128) == [*instruction_sets()[:-1], "portable-16"]


@needs_avx2
def test_the_sets_are_those_that_the_processor_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    native = [name for name in ("avx512-vnni", "avx-vnni") if name.replace("-", "_") in flags]
    assert instruction_sets() == [*native, "avx2", "portable"]


def test_a_vnni_set_needs_all_its_instructions_and_its_registers_saved(tmp_path):
    program = build_program(tmp_path / "features", [HERE / "features.c"])
    for features, names in PROCESSORS.items():
        assert run(program, *features.split()).stdout.split() == names, features


@pytest.mark.skipif(not ON_X86, reason="it is for x86-64")
def test_a_processor_from_before_avx2_never_meets_an_instruction_of_it(compare):
    assert sets_that_agree("qemu-x86_64", "-cpu", "Nehalem", compare, 2) == ["portable-16"]


@needs_avx2
def test_zen_2_multiplies_mins_in_its_own_way_with_the_same_bits(compare):
    # AVX-VNNI is listed only if it gives the bits of this processor's AVX2 kernels.
    sets = sets_that_agree("qemu-x86_64", "-cpu", "EPYC-Rome", compare, PRETEND_FEATURES=ONLY_AVX_VNNI)
    assert sets == ["avx-vnni", "avx2", "portable-16"]


@needs_avx2
def test_the_avx_vnni_kernels_give_those_bits_on_a_processor_that_lacks_the_instructions(compare):
    assert sets_that_agree(compare, 3, PRETEND_FEATURES=ONLY_AVX_VNNI) == ["avx-vnni", "avx2", "portable-16"]


@needs_avx2
def test_a_set_that_computes_wrongly_is_reported_and_left_out(compare):
    # Only an instruction that the processor lacks can be spoiled.
    emulator = ["qemu-x86_64", "-cpu", "Haswell"] if "avx-vnni" in instruction_sets() else []
    assert sets_that_agree(*emulator, compare, PRETEND_FEATURES=ONLY_AVX_VNNI) == ["avx-vnni", "avx2", "portable-16"]
    faulty = run(*emulator, compare, PRETEND_FEATURES=ONLY_AVX_VNNI, PRETEND_FAULT="1")
    assert faulty.stdout.split() == ["avx2", "portable-16"]
    assert faulty.stderr.count("failed their check against avx2") == 1


@pytest.mark.skipif(not ON_X86, reason="the tests above run them natively")
def test_the_neon_kernels_give_the_portable_kernels_bits(tmp_path):
    compiler = "aarch64-linux-gnu-gcc"
    sources = [HERE / "compare.c", *compile_kernels(tmp_path, compiler=compiler)]
    program = build_program(tmp_path / "compare", sources, "-static", compiler=compiler)
    assert sets_that_agree("qemu-aarch64", "-cpu", "neoverse-n1", program, 7) == ["neon-dotprod", "neon"]
    assert sets_that_agree("qemu-aarch64", "-cpu", "cortex-a72", program, 3) == ["neon"]


@pytest.mark.skipif(not ON_X86, reason="it needs a cross compiler")
@pytest.mark.parametrize(
    "compiler",
    # These stop once the functions that must be inlined have been, which is where two targets can clash.
    ["aarch64-linux-gnu-gcc -flto -Og", "clang --target=aarch64-linux-gnu -emit-llvm -Xclang -disable-llvm-passes"],
    ids=["gcc", "clang"],
)
def test_the_kernels_that_change_their_target_compile_for_arm_with_a_distributions_flags(tmp_path, compiler):
    program, *target = compiler.split()
    if program == "clang" and not shutil.which(program):
        pytest.skip("Clang is not installed")
    flags = "-march=armv8.2-a+crypto -D_FORTIFY_SOURCE=2 -fstack-protector-strong -mbranch-protection=standard"
    source = KERNELS / "isa/neon_dotprod.c"
    assert compile_object(source, tmp_path / "arm.o", *target, *flags.split(), compiler=program).stat().st_size > 10_000


@pytest.fixture(scope="module")
def count_tasks(kernels, tmp_path_factory):
    target = tmp_path_factory.mktemp("count_tasks") / "count_tasks"
    return build_program(target, [HERE / "count_tasks.c", *kernels], "-Wl,--wrap=pool_for")


@pytest.mark.parametrize(
    ("sequences", "rows_per_sequence", "context"),
    [(1, 1, 32_768), (16, 1, 32_768), (16, 1, 100), (1, 256, 0), (1, 64, 32_768), (1, 8, 32_768), (1, 16, 32_768)],
    ids=["one row", "16 rows", "16 short rows", "a prompt", "a prompt's end", "a draft", "the longest draft"],
)
def test_an_8b_model_on_64_threads_has_two_tasks_for_each_wherever_weights_or_the_cache_are_read(
    count_tasks, sequences, rows_per_sequence, context
):
    threads = 64
    lines = run(count_tasks, threads, sequences, rows_per_sequence, context).stdout.splitlines()
    assert len(lines) == 8 * len(instruction_sets())
    for line in lines:
        _, operation, *counts = line.split()
        loops = list(map(int, counts))
        if operation == "attend":  # Each round is a loop that reads the cache, and one that merges.
            assert min(loops[::2]) >= 2 * threads, line
        elif operation in ("rope", "top_k"):  # These pass over a few rows, and even one is shared out.
            assert loops[0] >= 8, line
        else:
            prepare, multiply = loops
            assert prepare >= 16, line
            assert multiply >= 2 * threads, line
