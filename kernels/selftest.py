"""A quick check of a backend against NumPy, for the faults that only a user's own device and compiler can show."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.kernels.backend import Backend
from treadle.kernels.batch import NO_SLOT, ForwardBatch, pages_for
from treadle.kernels.reference import ReferenceBackend
from treadle.kernels.rope import Rope
from treadle.kernels.tensors import (
    DeltaNetWeights,
    DeviceBuffer,
    ExpertWeights,
    Floats,
    LayerNorm,
    RoutingRule,
    RowCount,
    WeightMatrix,
)

# The largest error allowed, relative to the results' root mean square. Rounding activations to int8 gives errors of up
# to 0.13, and a faulty kernel gives about 1.
_TOLERANCE = 0.2
_ROW_COUNTS = (1, 20, 130)  # one for each shape of the GPU's matmul
_LONG_COLUMNS = 9 * 256  # more panels than a block of the GPU's matmul takes at once
_PROMPT_TOKENS = 130  # past the first split of attention
_MATRIX_ROWS = 24
_COLUMNS = 256
# The byte offsets of the float16 scales in a block, for the formats that do not have just one at 0.
_SCALE_OFFSETS = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


class _TrialResults(NamedTuple):
    values: list[Floats]  # to compare with NumPy's
    same_rows: Sequence[Floats] = ()  # one row's result from batches of different sizes, which must have the same bits
    tokens: Sequence[NDArray[np.int32]] = ()  # which must be NumPy's exactly


# Runs some operations on random inputs. The same random numbers go to both backends.
KernelTrial = Callable[[Backend, np.random.Generator], _TrialResults]


class SelfTestError(Exception):
    """A backend's results differ from NumPy's, or depend on the batch. The message names the operation."""


def check_kernels(
    backend: Backend,
    formats: Sequence[str],
    group: int,
    head_dim: int,
    key_type: str = "f16",
    value_type: str | None = "f16",
    expert_formats: Sequence[str] = (),
    is_recurrent: bool = False,
) -> None:
    """Raise `SelfTestError` unless the backend agrees with NumPy on a model's formats and shape of attention.

    `group` is the number of heads that share a KV head. What this allocates stays until the backend is closed.
    """
    trials = _matrix_trials(formats)
    attention = partial(_run_attention, group, head_dim, key_type, value_type)
    trials[f"attention over {key_type} and {value_type or key_type}"] = attention
    trials |= {f"the {format} experts": partial(_run_experts, format) for format in expert_formats}
    if is_recurrent:
        trials["a recurrent layer"] = _run_recurrence
    trials["sampling"] = _run_sampling
    _check_trials(backend, trials)


def check_encoder_kernels(backend: Backend, formats: Sequence[str]) -> None:
    """As `check_kernels`, for an encoder with weights in these formats."""
    _check_trials(backend, _matrix_trials(formats) | {"an encoder's layer": _run_encoder_operations})


def _matrix_trials(formats: Sequence[str]) -> dict[str, KernelTrial]:
    trials: dict[str, KernelTrial] = {}
    for format in formats:
        trials[f"the {format} matmul"] = partial(_run_matmuls, format)
        trials[f"an operation on {format} weights"] = partial(_run_other_uses, format)
    return trials


def _check_trials(backend: Backend, trials: dict[str, KernelTrial]) -> None:
    for name, trial in trials.items():
        results = trial(backend, np.random.default_rng(0))
        expected_results = trial(ReferenceBackend(), np.random.default_rng(0))
        for result, expected in zip(results.values, expected_results.values, strict=True):
            error = np.abs(result - expected).max() / np.sqrt(np.mean(expected**2))
            if np.isnan(error) or error > _TOLERANCE:
                raise SelfTestError(f"{name} differs from NumPy by {error:.0%}")
        if not all(map(np.array_equal, results.tokens, expected_results.tokens)):
            raise SelfTestError(f"{name} chooses other tokens than NumPy")
        is_invariant = all(np.array_equal(row, results.same_rows[0]) for row in results.same_rows)
        if not is_invariant and backend.kernels != "reference":
            raise SelfTestError(f"{name} gives a row other bits alone than in a batch")


def _run_matmuls(format: str, backend: Backend, rng: np.random.Generator) -> _TrialResults:
    """Recorded matmuls on each number of rows: one that feeds another, and one of many panels."""
    rows = RowCount(max(_ROW_COUNTS))
    short = _random_matrix(backend, rng, format, _COLUMNS)
    following = _random_matrix(backend, rng, format, _MATRIX_ROWS)
    long = _random_matrix(backend, rng, format, _MATRIX_ROWS, _LONG_COLUMNS)
    norm = backend.norm(rng.uniform(0.5, 1.5, _LONG_COLUMNS).astype(np.float32), 1e-5)
    long_x, short_x = (_random_buffer(backend, rng, rows, width) for width in (_LONG_COLUMNS, _COLUMNS))
    middle = backend.buffer(rows, _COLUMNS)
    outs = [backend.buffer(rows, _MATRIX_ROWS) for _ in range(2)]

    def operations() -> None:
        backend.project(middle, short_x, [short])
        backend.project(outs[0], middle, [following])
        backend.project(outs[1], long_x, [long], norm)

    step = backend.record(operations)
    results = []
    for count in _ROW_COUNTS:
        rows.count = count
        step()
        results.append([backend.read(out) for out in outs])
    first_rows = [np.hstack(products)[0] for products in results]
    return _TrialResults([product for products in results for product in products], first_rows)


def _run_other_uses(format: str, backend: Backend, rng: np.random.Generator) -> _TrialResults:
    """Every other operation that reads such a matrix."""
    matrix = _random_matrix(backend, rng, format, _MATRIX_ROWS)
    norm = backend.norm(rng.uniform(0.5, 1.5, _COLUMNS).astype(np.float32), 1e-5)
    batch = ForwardBatch(3, 1, 1, 2)
    x = _random_buffer(backend, rng, batch.rows, _COLUMNS)
    batch.add([23, 0, 7], 0, [0], outputs=2)
    gathered = backend.buffer(batch.outputs, _COLUMNS)
    gated = backend.buffer(batch.outputs, matrix.rows)
    backend.gather(gathered, x, batch)
    backend.project_gated(gated, gathered, matrix, matrix)
    backend.project(gated, gathered, [matrix], add=True)

    capped = backend.buffer(batch.outputs, matrix.rows)
    bias = backend.vector(rng.standard_normal(matrix.rows, np.float32))
    backend.project_gated(capped, gathered, matrix, matrix, activation="gelu")
    backend.project(capped, gathered, [matrix], add=True, bias=bias, cap=2.0)

    backend.normalize(gathered.columns(), _random_buffer(backend, rng, batch.outputs, _COLUMNS).columns(), norm, True)
    backend.embed(x, matrix, batch, scale=3.0)
    return _TrialResults([*map(backend.read, (gated, capped, gathered, x))])


def _run_experts(format: str, backend: Backend, rng: np.random.Generator) -> _TrialResults:
    """Two experts out of three."""
    num_experts = 3
    rows = RowCount(20)
    gate, up, down = (_random_matrix(backend, rng, format, num_experts * _COLUMNS) for _ in range(3))
    routing = backend.buffer(rows, 4)
    out = backend.buffer(rows, _COLUMNS)
    backend.route(routing, _random_buffer(backend, rng, rows, num_experts), RoutingRule(experts_per_token=2))
    backend.mix_experts(out, _random_buffer(backend, rng, rows, _COLUMNS), routing, ExpertWeights(gate, up, down))
    return _TrialResults([backend.read(routing), backend.read(out)])


def _run_attention(
    group: int, head_dim: int, key_type: str, value_type: str | None, backend: Backend, rng: np.random.Generator
) -> _TrialResults:
    """A prompt, its last token again by itself, and then its next token beside another sequence's first."""
    num_pages = pages_for(_PROMPT_TOKENS + 1)
    batch = ForwardBatch(_PROMPT_TOKENS, 2, num_pages, 1)
    page_table = rng.permutation(num_pages).tolist()
    cache = backend.cache(num_pages + 1, 1, head_dim, key_type, value_type)
    rope = Rope(10000.0 ** -np.linspace(0, 1, head_dim // 2), _PROMPT_TOKENS + 1)
    qkv = _random_buffer(backend, rng, batch.rows, (group + cache.stored_heads) * head_dim)
    out = backend.buffer(batch.rows, group * head_dim)
    windowed = backend.buffer(batch.rows, group * head_dim)

    def operations() -> None:
        backend.rope_store(qkv, cache, rope, batch)
        backend.attend(out, qkv, cache, head_dim**-0.5, batch)
        backend.attend(windowed, qkv, cache, head_dim**-0.5, batch, window=9, cap=2.0)

    step = backend.record(operations)
    batch.add([0] * _PROMPT_TOKENS, 0, page_table, outputs=0)
    step()
    prefill = backend.read(out)
    rotated = backend.read(qkv)
    batch.clear()
    batch.add([0], _PROMPT_TOKENS - 1, page_table, outputs=0)
    backend.write(qkv, rotated[-1:])
    backend.attend(out, qkv, cache, head_dim**-0.5, batch)
    same_rows = prefill[-1], backend.read(out)[0]
    backend.write(qkv, rng.standard_normal((2, qkv.width), np.float32))  # Backends differ in what they leave of K.
    batch.clear()
    batch.add([0], _PROMPT_TOKENS, page_table, outputs=0)
    batch.add([0], 0, [num_pages], outputs=0)
    step()
    decode_rows = backend.read(out)
    return _TrialResults([prefill, *decode_rows, backend.read(windowed)], same_rows)


def _run_encoder_operations(backend: Backend, rng: np.random.Generator) -> _TrialResults:
    """Attention without pages, a layer norm and GELU, on an input beside another and then by itself."""
    head_dim, lengths = 64, [40, 3]
    batch = ForwardBatch(sum(lengths), len(lengths), pages_for(max(lengths)), 1)
    qkv = _random_buffer(backend, rng, batch.rows, 3 * head_dim)
    out = backend.buffer(batch.rows, head_dim)
    norm = LayerNorm(1e-5, *(backend.vector(rng.uniform(0.5, 1.5, head_dim).astype(np.float32)) for _ in range(2)))

    def operations() -> None:
        backend.attend_unpaged(out, qkv, head_dim, head_dim**-0.5, batch)
        backend.normalize(out.columns(), out.columns(), norm)
        backend.combine(out.columns(), out.columns(), "write", "exact_gelu")

    step = backend.record(operations)
    results = []
    for count in (2, 1):
        batch.fill([0] * sum(lengths[:count]), lengths[:count], [0] * count, [0] * count, tables=[])
        step()
        results.append(backend.read(out))
    return _TrialResults(results, [result[0] for result in results])


def _run_recurrence(backend: Backend, rng: np.random.Generator) -> _TrialResults:
    """A convolution and a delta net over some rows, and then over the last again, from the state before it."""
    num_rows, head_dim, taps = 6, 128, 4
    width = 3 * head_dim
    batch = ForwardBatch(num_rows, 1, 1, 1)
    x = _random_buffer(backend, rng, batch.rows, width + 2)
    qkv, out = backend.buffer(batch.rows, width), backend.buffer(batch.rows, head_dim)
    tap_weights = backend.vector(rng.standard_normal(taps * width, np.float32))
    decay_rate, decay_bias = (backend.vector(np.full(1, value, np.float32)) for value in (-0.3, 0.5))
    weights = DeltaNetWeights(1, 1, head_dim, False, decay_rate, decay_bias)
    latest_inputs, matrices = backend.state(1, (taps - 1) * width), backend.state(1, head_dim**2)

    def operations() -> None:
        backend.convolve(qkv, x.columns(0, width), tap_weights, latest_inputs, batch, "silu")
        backend.delta_net(out, qkv, x.columns(width), weights, matrices, batch)

    step = backend.record(operations)
    batch.add([0] * num_rows, 0, [0], outputs=0, target_slots=[0, NO_SLOT])
    step()
    whole = backend.read(out)
    backend.write(x, backend.read(x)[-1:])
    batch.clear()
    batch.add([0], num_rows - 1, [0], outputs=0, source_slot=0)
    step()
    return _TrialResults([whole], [whole[-1], backend.read(out)[0]])


def _run_sampling(backend: Backend, rng: np.random.Generator) -> _TrialResults:
    """An edit, a top-k, a cut and a draw, on two rows."""

    def ints(*values: int) -> NDArray[np.int32]:
        return np.array(values, np.int32)

    def for_both(value: float) -> Floats:
        return np.full(2, value, np.float32)

    logits = _random_buffer(backend, rng, RowCount(2), 1500)
    rows = ints(0, 1)
    backend.edit(logits, rows, tokens=ints(700, 701), divisors=for_both(0.5), biases=for_both(4.5))
    top_tokens, top_logits = backend.top_k(logits, rows, 40)
    log_totals = backend.log_sum_exp(logits, rows)
    backend.cut(logits, rows, top_k=ints(5, 6), top_p=for_both(1), depths=for_both(np.inf), min_keep=ints(0, 1))
    drawn = backend.draw(logits, rows, uniforms=for_both(0.9))
    return _TrialResults([top_logits, np.exp(log_totals)], tokens=[top_tokens, drawn])


def _random_matrix(
    backend: Backend, rng: np.random.Generator, format: str, rows: int, columns: int = _COLUMNS
) -> WeightMatrix:
    return backend.matrix(format, (rows, columns), _random_blocks(rng, format, rows * columns // _COLUMNS))


def _random_buffer(backend: Backend, rng: np.random.Generator, rows: RowCount, width: int) -> DeviceBuffer:
    buffer = backend.buffer(rows, width)
    backend.write(buffer, rng.standard_normal((rows.capacity, width), np.float32))
    return buffer


def _random_blocks(rng: np.random.Generator, format: str, rows: int) -> NDArray[np.uint8]:
    """Random rows of `_COLUMNS`, as in a GGUF file. Any bytes are a quantised block, if its scales are sane."""
    kind = gguf.GGMLQuantizationType[format]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if block_weights == 1:
        weights = rng.standard_normal((rows, _COLUMNS), np.float32) / 16
        return np.asarray(gguf.quants.quantize(weights, kind)).view(np.uint8).ravel()
    blocks = rng.integers(0, 256, (rows * _COLUMNS // block_weights, block_bytes), np.uint8)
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
    """Scales [blocks, 1] of about one size, so that no few results outweigh the rest."""
    return rng.uniform(1e-4, 2e-4, (blocks, 1)).astype("<f2")
