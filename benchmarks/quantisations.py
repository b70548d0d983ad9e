"""Every quantised format, on files from llama.cpp's quantiser: python -m benchmarks.quantisations BIN FOLDER

BIN holds llama-quantize and llama-batched-bench, and FOLDER keeps the files between runs. The first table is the CPU
kernels' error against `gguf.quants`, and the exit status says whether it is within bounds. The second is speed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

from tests.support.buffers import filled
from tests.support.models import write_tiny_model
from tests.support.weights import block_columns, exact_in_int8
from treadle.kernels.backend import Backend
from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.kernels.choose import open_backend
from treadle.kernels.codebooks import CODEBOOK_FORMATS
from treadle.kernels.cpu.backend import instruction_sets
from treadle.kernels.tensors import WEIGHT_FORMATS

QUANTISED = [format for format in WEIGHT_FORMATS if block_columns(format) > 1]
CHECKED_ROWS = 96  # of each matrix
EMBEDDING_BOUND, MATMUL_BOUND = 1e-6, 1e-5  # as shares of the largest value
USERS, PROMPT_TOKENS, ROUNDS = 16, 256, 3
CONTEXT_TOKENS, NEW_TOKENS = 8, 16


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def random_model(folder: Path) -> Path:
    """Two layers of Llama-3.2-1B's shape, and next to no vocabulary: 122 million weights, or 40 MB as Q2_K."""
    path = folder / "two-layers.gguf"
    if not path.exists():
        shape = {"layers": 2, "width": 2048, "heads": 32, "kv_heads": 8, "inner": 8192}
        write_tiny_model(path.with_suffix(".partial"), **shape).rename(path)
    return path


def flat_importance_matrix(model: Path, folder: Path) -> Path:
    """An importance matrix that weighs all columns alike. The quantiser refuses most codebook formats without one."""
    path = folder / f"{model.stem}-imatrix.gguf"
    if path.exists():
        return path
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), model.stem)
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["flat"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(model).tensors:
        if len(tensor.shape) > 1:
            columns, experts = int(tensor.shape[0]), int(np.prod(tensor.shape[2:]))
            writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((experts, columns), np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((experts, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".partial").rename(path)


def quantised(peer: Path, model: Path, folder: Path, format: str) -> Path:
    """Overrides reach every matrix, and also MXFP4, which the quantiser otherwise gives only to experts."""
    path, name = folder / f"{model.stem}-{format}.gguf", format.lower()
    if not path.exists():
        flags = ["--tensor-type", f".={name}", "--token-embedding-type", name, "--output-tensor-type", name]
        if format in CODEBOOK_FORMATS:
            flags += ["--imatrix", str(flat_importance_matrix(model, folder))]
        output_of(peer / "llama-quantize", *flags, model, path.with_suffix(".partial"), "Q8_0")
        path.with_suffix(".partial").rename(path)
    return path


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def errors_of(backend: Backend, tensor: gguf.ReaderTensor) -> tuple[float, float]:
    """Of the embedding, and of matmul with activations that lose nothing as int8."""
    blocks = np.array(tensor.data[:CHECKED_ROWS])
    weights = gguf.quants.dequantize(blocks, tensor.tensor_type).astype(np.float64)
    rows, columns = weights.shape
    matrix = backend.matrix(tensor.tensor_type.name, (rows, columns), blocks.ravel())
    batch = ForwardBatch(rows, 1, pages_for(rows), 1)
    batch.add(range(rows), 0, range(pages_for(rows)), outputs=0)
    embedded = backend.buffer(batch.rows, columns)
    backend.embed(embedded, matrix, batch)
    matmul_errors = []
    for count in (1, 7, 16):
        x = exact_in_int8(np.random.default_rng(count), count, columns)
        inputs = filled(backend, x)
        out = backend.buffer(inputs.rows, rows)
        backend.project(out, inputs, [matrix])
        matmul_errors.append(relative_error(backend.read(out), x @ weights.T))
    return relative_error(backend.read(embedded), weights), np.max(matmul_errors)


def check(files: dict[str, Path]) -> bool:
    backends, agree = [open_backend(name, 1) for name in instruction_sets()], True
    print("| Format | Matrices | Embedding's error | Matmul's error |\n|---|---|---|---|")
    for format, path in files.items():
        tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
        if others := [tensor.name for tensor in tensors if tensor.tensor_type.name != format]:
            sys.exit(f"{others[0]} of {path} is not {format}: are the model's rows multiples of 256?")
        embedding, matmul = np.max([errors_of(backend, tensor) for backend in backends for tensor in tensors], axis=0)
        agree &= bool(embedding <= EMBEDDING_BOUND and matmul <= MATMUL_BOUND)
        print(f"| {format} | {len(tensors)} | {embedding:.1e} | {matmul:.1e} |", flush=True)
    return agree


def peer_speeds(peer: Path, path: Path, threads: int) -> list[float]:
    def rounds(prompt: int, new: int, *users: int) -> list[dict[str, float]]:
        sizes = "-c", 1024, "-npp", prompt, "-ntg", new, "-npl", ",".join(map(str, users * ROUNDS))
        flags = "-m", path, "-t", threads, "-tb", threads, "--output-format", "jsonl"
        lines = output_of(peer / "llama-batched-bench", *flags, *sizes).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    new = rounds(CONTEXT_TOKENS, NEW_TOKENS, 1, USERS)
    speeds = [[result["speed_tg"] for result in new if result["pl"] == users] for users in (1, USERS)]
    speeds.append([result["speed_pp"] for result in rounds(PROMPT_TOKENS, 1, 1)])
    return [statistics.median(samples) for samples in speeds]


def our_speeds(path: Path, threads: int) -> list[float]:
    context = CONTEXT_TOKENS + NEW_TOKENS // 2
    cases = f"1x1@{context}", f"{USERS}x1@{context}", f"1x{PROMPT_TOKENS}@0"
    steps = Path(__file__).with_name("steps.py")
    text = output_of(sys.executable, steps, path, *cases, "--threads", threads, "--seconds", 0.7, "--forward-only")
    return [float(speed) for speed in re.findall(r"(\S+) tokens/s", text)]


def race(peer: Path, files: dict[str, Path], threads: int) -> None:
    cases = "One user", f"{USERS} users", f"A prompt of {PROMPT_TOKENS}"
    print("| Tokens/s |", *(f"{case}: llama.cpp | Treadle |" for case in cases))
    print("|---" * (1 + 2 * len(cases)) + "|")
    for format, path in files.items():
        pairs = zip(peer_speeds(peer, path, threads), our_speeds(path, threads), strict=True)
        print(f"| {format} |", *(f"{theirs:,.0f} | {ours:,.0f} |" for theirs, ours in pairs), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bin", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, help="an F16 GGUF whose rows are multiples of 256; else a random one")
    parser.add_argument("--formats", nargs="+", choices=QUANTISED, default=QUANTISED)
    parser.add_argument("--only", choices=["errors", "speed"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    model = args.model or random_model(args.folder)
    files = {format: quantised(args.bin, model, args.folder, format) for format in args.formats}
    if args.only != "speed" and not check(files):
        sys.exit("an error is out of bounds")
    if args.only != "errors":
        print()
        race(args.bin, files, args.threads)


if __name__ == "__main__":
    main()
