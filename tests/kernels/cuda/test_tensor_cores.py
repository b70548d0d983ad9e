"""The products of ptx.cuh, and the emulator's versions of them, against CuTe's layouts as tensor-layouts has them.

For each architecture, NVRTC turns a call of each function into PTX, whose few instructions are then carried out here.
So the operands that are checked are those of the inline assembly itself, sm_75's smaller steps included.
"""

import re

import numpy as np
import pytest

from tests.kernels.cuda.nvrtc import ARCHITECTURES, compile_for
from treadle.kernels.cuda.runtime.launcher import load_kernels
from treadle.kernels.cuda.runtime.memory import DeviceArena
from treadle.kernels.cuda.runtime.sources import KernelVariant

pytestmark = pytest.mark.tier2

WORDS = 10  # of each lane: a[4], b[2], c[4]
PRODUCTS = {  # the call, and the one instruction that it must equal
    "bytes_16": ("int", "mma_bytes_16(c, w[0], w[1], w[4])", "m16n8k16.row.col.s32.s8.s8.s32"),
    "bytes_32": ("int", "mma_bytes_32(c, {w[0], w[1], w[2], w[3]}, w[4], w[5])", "m16n8k32.row.col.s32.s8.s8.s32"),
    "halves": ("float", "mma_halves(c, {w[0], w[1], w[2], w[3]}, w[4], w[5])", "m16n8k16.row.col.f32.f16.f16.f32"),
}


def source_for(product):
    type, call, _ = PRODUCTS[product]
    return KernelVariant("runtime/common.cuh").source() + (
        f"""extern "C" __global__ void __launch_bounds__(32) multiply(int *words) {{
            const u32 *w = (const u32 *)words + {WORDS} * threadIdx.x;
            {type} *sums = ({type} *)words + {WORDS} * threadIdx.x + 6, c[4] = {{sums[0], sums[1], sums[2], sums[3]}};
            {call};
            UNROLL for (int i = 0; i < 4; i++) sums[i] = c[i];
        }}"""
    )


def reference_mma(instruction, a, b, c):
    """Each operand is int32 [lane, register], and so is the result."""
    from tensor_layouts import atoms_nv

    atom = next(
        atom for atom in vars(atoms_nv).values() if getattr(atom, "ptx", "") == f"mma.sync.aligned.{instruction}"
    )
    (m, n, k), (element, total) = atom.shape_mnk, (np.int8, np.int32) if "s8" in instruction else (np.half, np.single)

    def flat_indices(layout, size):
        return np.array([[layout(lane, value) for value in range(size // 32)] for lane in range(32)])

    def matrix(words, dtype, layout, rows, columns):
        flat = np.empty(rows * columns)
        flat[flat_indices(layout, flat.size)] = np.ascontiguousarray(words).view(dtype)[:, : flat.size // 32]
        return flat.reshape(columns, rows).T

    d = matrix(a, element, atom.a_layout, m, k) @ matrix(b, element, atom.b_layout, n, k).T
    d += matrix(c, total, atom.c_layout, m, n)
    return d.T.ravel()[flat_indices(atom.c_layout, m * n)].astype(total).view(np.int32)


def words_and_answer(product):
    rng = np.random.default_rng(0)
    words = rng.integers(-(2**31), 2**31, (32, WORDS), np.int32)
    words[:, 6:] >>= 8
    if product == "halves":  # Whole numbers, whose sums are exact in any order.
        words[:, :6] = rng.integers(-99, 99, (32, 12)).astype(np.half).view(np.int32)
        words[:, 6:] = rng.integers(-99, 99, (32, 4)).astype(np.single).view(np.int32)
    return words, reference_mma(PRODUCTS[product][2], words[:, :4], words[:, 4:6], words[:, 6:])


def interpret_ptx(ptx, words):
    """Every address is that of the lane's words plus a constant, so the instructions that work it out are ignored."""
    registers = {}
    for operation, operands in re.findall(r"^\s*((?:ld\.global|st\.global|mov|mma)\S*)\s+(.*);", ptx, re.MULTILINE):
        names, word = re.findall(r"%\w+", operands), int(re.search(r"\+(\d+)\]|$", operands)[1] or 0) // 4
        if operation.startswith("ld"):
            registers[names[0]] = words[:, word].copy()
        elif operation.startswith("st"):
            words[:, word] = registers[names[1]]
        elif operation.startswith("mov"):
            registers[names[0]] = registers.get(names[-1])
        else:
            d, *inputs = (re.findall(r"%\w+", group) for group in re.findall(r"\{.*?\}", operands))
            a, b, c = (np.stack([registers[name] for name in group], axis=1) for group in inputs)
            registers.update(zip(d, reference_mma(operation.removeprefix("mma.sync.aligned."), a, b, c).T, strict=True))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_the_inline_ptx_is_the_whole_product(product, architecture):
    words, answer = words_and_answer(product)
    interpret_ptx(compile_for(architecture, source_for(product)).ptx, words)
    np.testing.assert_array_equal(words[:, 6:], answer)


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_device_gives_the_whole_product_unless_two_fragments_are_swapped(gpu, product, is_swapped):
    (words, answer), memory = words_and_answer(product), DeviceArena(gpu, 0)
    if is_swapped:
        words[:, [0, 1]] = words[:, [1, 0]]
    array = memory.copy_of(words)
    load_kernels(gpu, source_for(product))["multiply"]((1,), array)
    memory.read(words, array)
    assert np.array_equal(words[:, 6:], answer) != is_swapped
