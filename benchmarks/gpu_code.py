"""What the hot CUDA kernels compile to, with no GPU: python -m benchmarks.gpu_code [--against REVISION]

For sm_80 and sm_90 it prints each kernel's registers, the blocks that fit on a multiprocessor, and the instructions
for each `mma` in its main loop. It needs NVRTC (requirements/cuda.txt) and nvdisasm (pip's nvidia-cuda-nvdisasm).

A quantised matmul also gets its bound: the largest share of the tensor cores' int8 rate that its loop allows, given
that a warp scheduler issues one instruction in a clock. Its `mma` are the m16n8k32 products that the arithmetic needs,
so that spending more of them improves no figure. A bound is a ceiling, and not a speed.
Attention has several such loops, so its count covers only a part of its work, and not the same part in each revision.
"""

import argparse
import io
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tests.kernels.cuda.nvrtc import compile_for, resources_of
from treadle.kernels.cuda.runtime.launcher import parse_signatures
from treadle.kernels.cuda.runtime.sources import SOURCE_ROOT, KernelVariant
from treadle.kernels.cuda.runtime.variants import attention_variant, matmul_variant

ROOT = Path(__file__).resolve().parents[1]
FORMATS = "Q4_K", "Q6_K", "Q8_0"
# The m16n8k32 products that one panel needs in each kernel: 8 for each tile of 8 rows.
PANEL_PRODUCTS = {"matmul_few": 8, "matmul_some": 32, "matmul_many": 64}
HOT_KERNELS = *PANEL_PRODUCTS, "attend"


class Multiprocessor(NamedTuple):
    """An architecture's limits, from NVIDIA's data sheets. Both have 65,536 registers and 2,048 threads."""

    shared_bytes: int
    product_clocks: int  # that one of its four tensor cores takes for an int8 m16n8k32


MULTIPROCESSORS = {80: Multiprocessor(164 << 10, 8), 90: Multiprocessor(228 << 10, 4)}


class KernelFigures(NamedTuple):
    registers: int
    blocks: int  # on a multiprocessor at once
    instructions_per_mma: float
    bound: float | None


def disassemble(cubin: bytes) -> dict[str, str]:
    """Return each kernel's machine code, by name."""
    in_wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    nvdisasm = shutil.which("nvdisasm") or shutil.which("nvdisasm", path=in_wheel)
    if not nvdisasm:
        sys.exit("nvdisasm is missing: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([nvdisasm, "--print-code", file.name], text=True)
    _, *parts = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def main_loop(code: str) -> list[str]:
    """Return the opcodes of the loop that has the most `mma`, among those with no inner loop that has any."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    for line in code.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?([\w.]+)", line):
            opcodes.append(instruction[1])
            target = re.search(r"BRA.*`\((\.L_x_\d+)\)", line)
            if target and target[1] in labels:
                loop = range(labels[target[1]], len(opcodes))
                if _products(opcodes[loop.start :]) and not any(inner.start in loop for inner in loops):
                    loops.append(loop)
    return max((opcodes[loop.start : loop.stop] for loop in loops), key=lambda loop: len(_products(loop)))


def _products(opcodes: list[str]) -> list[str]:
    return [opcode for opcode in opcodes if opcode.startswith(("IMMA", "HMMA"))]


def measure(source: str, architecture: int) -> Iterator[tuple[str, KernelFigures]]:
    """Compile a CUDA text, and yield the figures of its hot kernels."""
    compiled = compile_for(architecture, source)
    code = disassemble(compiled.cubin)
    limits = MULTIPROCESSORS[architecture]
    for name, signature in parse_signatures(source).items():
        if name not in HOT_KERNELS:
            continue
        resources = resources_of(name, compiled.log)
        blocks = min(
            65_536 // (resources.allocated_registers * signature.max_threads),
            limits.shared_bytes // (resources.shared_bytes + 1024),  # The driver takes 1 KiB for each block.
            2048 // signature.max_threads,
        )
        loop = main_loop(code[name])
        products = _products(loop)
        bound = None
        needed = PANEL_PRODUCTS.get(name, len(products))
        if name in PANEL_PRODUCTS:
            tensor_clocks = sum(0.5 if "IMMA.16816" in opcode else 1 for opcode in products) * limits.product_clocks
            bound = needed * limits.product_clocks / max(len(loop), tensor_clocks)
        yield name, KernelFigures(resources.registers, blocks, len(loop) / needed, bound)


def source_in(folder: Path, variant: KernelVariant) -> str:
    """Return a variant's text from another revision's kernels/cuda/, where its file may be in another folder."""
    [path] = folder.rglob(Path(variant.file).name)
    return KernelVariant(str(path.relative_to(folder)), variant.constants).source(folder)


def extract_kernels(revision: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", revision, "kernels/cuda"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder / "kernels" / "cuda"


def describe(figures: KernelFigures) -> str:
    bound = "" if figures.bound is None else f"{figures.bound:.0%}"
    return f"{figures.registers:>10}{figures.blocks:>7}{figures.instructions_per_mma:>8.1f}{bound:>6}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", metavar="REVISION", help="also compile this git revision's kernels, and compare")
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="quantised formats of weights")
    args = parser.parse_args()
    variants = {format: matmul_variant(format) for format in args.formats}
    variants["f16 KV"] = attention_variant(128, "f16", "f16")

    columns = f"{'registers':>10}{'blocks':>7}{'per mma':>8}{'bound':>6}"
    print(f"{'':<27}{columns}" + (f"   {args.against}:{columns}  gain" if args.against else ""))
    with tempfile.TemporaryDirectory() as temporary:
        old_folder = extract_kernels(args.against, Path(temporary)) if args.against else None
        for architecture in MULTIPROCESSORS:
            for label, variant in variants.items():
                old = dict(measure(source_in(old_folder, variant), architecture)) if old_folder else {}
                for name, figures in measure(source_in(SOURCE_ROOT, variant), architecture):
                    line = f"sm_{architecture} {label:<8} {name:<12}{describe(figures)}"
                    if before := old.get(name):
                        line += " " * (4 + len(args.against)) + describe(before)
                        line += f"{figures.bound / before.bound:>5.2f}x" if figures.bound and before.bound else ""
                    print(line, flush=True)


if __name__ == "__main__":
    main()
