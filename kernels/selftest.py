"""A quick check of a backend against NumPy, for the faults that only a user's own device and compiler can show."""

from collections.abc import Callable, Sequence
from functools import partial

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend, Batch, Buffer, Experts, Floats, Rows, pages_for
from treadle.kernels.reference import ReferenceBackend
from treadle.kernels.rope import Rope

TOLERANCE = 0.2  # of the results' root mean square: int8 activations cost up to 0.13, and a fault about 1
_ROW_COUNTS = (3, 20, 130)  # one for each shape of the GPU's matmul
_PROMPT_TOKENS = 130  # past the first split of attention
_COLUMNS = 256
# Of a block's float16s, where not just 0.
_SCALE_OFFSETS = dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)) | {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}

Trial = Callable[[Backend, np.random.Generator], list[Floats]]


class SelfTestError(Exception):
    """The message names the operation that is wrong."""


def check_kernels(
    backend: Backend,
    formats: Sequence[str],
    group: int,
    head_dim: int,
    key_type: str = "f16",
    value_type: str = "f16",
    expert_formats: Sequence[str] = (),
) -> None:
    """`group` heads share a KV head. What it allocates stays until the backend is closed."""
    trials: dict[str, Trial] = {f"the {format} matmul": partial(_multiply, format) for format in formats}
    trials[f"attention over {key_type} and {value_type}"] = partial(_attend, group, head_dim, key_type, value_type)
    trials |= {f"the {format} experts": partial(_mix, format) for format in expert_formats}
    trials["sampling"] = _sample
    for name, trial in trials.items():
        results = (trial(each, np.random.default_rng(0)) for each in (backend, ReferenceBackend()))
        for got, expected in zip(*results, strict=True):
            error = np.abs(got - expected).max() / np.sqrt(np.mean(expected**2))
            if not error <= TOLERANCE:  # nor is NaN
                raise SelfTestError(f"{name} differs from NumPy by {error:.0%}")


def _multiply(format: str, backend: Backend, rng: np.random.Generator) -> list[Floats]:
    matrix = backend.matrix(format, (24, _COLUMNS), _random_blocks(rng, format, 24))
    norm = backend.norm(rng.uniform(0.5, 1.5, _COLUMNS).astype(np.float32), 1e-5)
    batch = Batch(max(_ROW_COUNTS), 1, pages_for(max(_ROW_COUNTS)), 2)
    x, out = _random_buffer(backend, rng, batch.rows, _COLUMNS), backend.buffer(batch.rows, matrix.rows)
    step, results = backend.record(lambda: backend.project(out, x, [matrix], norm)), []
    for batch.rows.count in _ROW_COUNTS:
        step()
        results.append(backend.read(out))

    batch.clear()
    batch.add([23, 0, 7], 0, [0], outputs=2)
    last, gated = backend.buffer(batch.outputs, _COLUMNS), backend.buffer(batch.outputs, matrix.rows)
    backend.gather(last, x, batch)
    backend.project_gated(gated, last, matrix, matrix)
    backend.project(gated, last, [matrix], add=True)
    capped, bias = backend.buffer(batch.outputs, matrix.rows), backend.bias(rng.standard_normal(24, np.float32))
    backend.project_gated(capped, last, matrix, matrix, activation="gelu")
    backend.project(capped, last, [matrix], add=True, bias=bias, cap=2.0)
    backend.add_normed(last, _random_buffer(backend, rng, batch.outputs, _COLUMNS), norm)
    backend.embed(x, matrix, batch, scale=3.0)
    return [*results, *map(backend.read, (gated, capped, last, x))]


def _mix(format: str, backend: Backend, rng: np.random.Generator) -> list[Floats]:
    """Each row leans so far to its two experts that no rounding changes the choice."""
    router = np.eye(3, _COLUMNS, dtype=np.float32) / 4
    stacks = (
        backend.matrix(format, (3 * _COLUMNS, _COLUMNS), _random_blocks(rng, format, 3 * _COLUMNS)) for _ in "gud"
    )
    gate, up, down = stacks
    experts = Experts(backend.matrix("F32", (3, _COLUMNS), router.view(np.uint8).ravel()), gate, up, down, used=2)
    x, values = backend.buffer(Rows(20), _COLUMNS), rng.standard_normal((20, _COLUMNS), np.float32)
    values[:, :3] = [rng.permutation(3) for _ in values]
    values *= 1e-6  # so that what is added outweighs it
    backend.write(x, values)
    backend.add_experts(x, experts, backend.norm(np.ones(_COLUMNS, np.float32), 1e-20))
    return [backend.read(x) - values]


def _attend(
    group: int, head_dim: int, key_type: str, value_type: str, backend: Backend, rng: np.random.Generator
) -> list[Floats]:
    """A prompt, and then its next token beside another's first."""
    pages = pages_for(_PROMPT_TOKENS + 1)
    batch, table = Batch(_PROMPT_TOKENS, 2, pages, 1), rng.permutation(pages).tolist()
    cache = backend.cache(pages + 1, 1, head_dim, key_type, value_type)
    rope = Rope(10000.0 ** -np.linspace(0, 1, head_dim // 2), _PROMPT_TOKENS + 1)
    qkv = _random_buffer(backend, rng, batch.rows, (group + 2) * head_dim)
    out, windowed = (backend.buffer(batch.rows, group * head_dim) for _ in range(2))

    def operations() -> None:
        backend.rope_store(qkv, cache, rope, batch)
        backend.attend(out, qkv, cache, head_dim**-0.5, batch)
        backend.attend(windowed, qkv, cache, head_dim**-0.5, batch, window=9, cap=2.0)

    step = backend.record(operations)
    batch.add([0] * _PROMPT_TOKENS, 0, table, outputs=0)
    step()
    prompt = backend.read(out)
    batch.clear()
    batch.add([0], _PROMPT_TOKENS, table, outputs=0)
    batch.add([0], 0, [pages], outputs=0)
    step()
    return [prompt, *backend.read(out), backend.read(windowed)]


def _sample(backend: Backend, rng: np.random.Generator) -> list[Floats]:
    logits, rows = _random_buffer(backend, rng, Rows(2), 1500), np.arange(2, dtype=np.int32)
    halves = np.full(2, 0.5, np.float32)
    backend.edit(logits, rows, rows + 700, halves, halves + 4)
    tokens, best = backend.top_k(logits, rows, 40)
    totals = backend.log_sum_exp(logits, rows)
    backend.cut(logits, rows, rows + 5, 2 * halves, np.full(2, np.inf, np.float32), rows)
    drawn = backend.draw(logits, rows, halves + np.float32(0.4))
    return [tokens.astype(np.float32), best, np.exp(totals), drawn.astype(np.float32)]


def _random_buffer(backend: Backend, rng: np.random.Generator, rows: Rows, width: int) -> Buffer:
    buffer = backend.buffer(rows, width)
    backend.write(buffer, rng.standard_normal((rows.capacity, width), np.float32))
    return buffer


def _random_blocks(rng: np.random.Generator, format: str, rows: int) -> NDArray[np.uint8]:
    """Any bytes are a quantised block, so long as its scales are sane."""
    kind = gguf.GGMLQuantizationType[format]
    columns, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    if columns == 1:
        weights = rng.standard_normal((rows, _COLUMNS), np.float32) / 16
        return np.asarray(gguf.quants.quantize(weights, kind)).view(np.uint8).ravel()
    blocks = rng.integers(0, 256, (rows * _COLUMNS // columns, size_bytes), np.uint8)
    if format == "MXFP4":  # whose scale is a power of two
        blocks[:, 0] = rng.integers(117, 120, len(blocks))
        return blocks.ravel()
    if format == "IQ1_M":  # whose float16 is the top 4 bits of each of the last four 16-bit words
        nibbles = _random_scales(rng, len(blocks)).view("<u2") >> np.array([0, 4, 8, 12]) & 0x0F
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | nibbles << 4
        return blocks.ravel()
    for offset in _SCALE_OFFSETS.get(format, (0,)):
        blocks[:, offset : offset + 2] = _random_scales(rng, len(blocks)).view(np.uint8)
    return blocks.ravel()


def _random_scales(rng: np.random.Generator, blocks: int) -> NDArray[np.float16]:
    """[blocks, 1] of about one size, so that no few results outweigh the rest."""
    return rng.uniform(1e-4, 2e-4, (blocks, 1)).astype("<f2")
