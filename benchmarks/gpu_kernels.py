"""The timings of what gpu_model.py's model lacks: every format of weights, and experts."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np

from tests.kernels.devices import open_device
from tests.support.weights import random_blocks
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.backend import CudaBackend
from treadle.kernels.tensors import DeviceBuffer, ExpertWeights, RoutingRule, RowCount, WeightMatrix

Timer = Callable[[Callable[[], object]], float]


def random_matrix(backend: CudaBackend, format: str, rows: int, columns: int) -> WeightMatrix:
    blocks = random_blocks(np.random.default_rng(0), format, min(rows, 256), columns)
    return backend.matrix(format, (rows, columns), np.tile(blocks, layouts.divide_up(rows, 256)))


def random_rows(backend: CudaBackend, rows: int, width: int) -> DeviceBuffer:
    x = backend.buffer(RowCount(rows), width)
    backend.write(x, np.random.default_rng(0).standard_normal((rows, width), np.float32))
    return x


def seconds_of(backend: CudaBackend, operations: Callable[[], object], timer: Timer) -> float:
    step = backend.record(operations)
    return timer(lambda: (step(), backend.gpu.synchronize()))


def weight_bytes_per_second(device: str, format: str, shape: tuple[int, int], timer: Timer) -> float:
    """Measure how fast one row reads weights. Ten products make one step, so that its launch counts for little."""
    with closing(CudaBackend(open_device(device))) as backend:
        matrix = random_matrix(backend, format, *shape)
        x = random_rows(backend, 1, shape[1])
        out = backend.buffer(x.rows, matrix.rows)
        seconds = seconds_of(backend, lambda: [backend.project(out, x, [matrix]) for _ in range(10)], timer)
    return 10 * layouts.matrix_bytes(format, *shape) / seconds


def time_kernels(device: str, rehearse: bool, timer: Timer) -> Iterator[tuple[str, float]]:
    """Yield a figure for each format, and then for the experts of four layers of Qwen3-30B-A3B.

    Each test has more weights than a GPU's cache holds.
    """
    for format in ["Q4_K"] if rehearse else layouts.WEIGHT_LAYOUTS:
        shape = (16, 256) if rehearse else (65_536, 4096)
        yield f"{format}_weight_bytes_per_second", weight_bytes_per_second(device, format, shape, timer)

    layers, count, used, width, inner = (1, 2, 1, 256, 256) if rehearse else (4, 128, 8, 2048, 768)
    shapes = [(count * inner, width)] * 2 + [(count * width, inner)]
    with closing(CudaBackend(open_device(device))) as backend:
        router = random_matrix(backend, "F32", count, width)
        norm = backend.norm(np.ones(width, np.float32), 1e-6)
        stacks = [[random_matrix(backend, "Q4_K", *shape) for shape in shapes] for _ in range(layers)]
        for rows in (1,) if rehearse else (1, 64, 2048):
            x = random_rows(backend, rows, width)

            buffers = x, *(backend.buffer(x.rows, columns) for columns in (width, count, 2 * used))

            def every_layer(buffers: tuple[DeviceBuffer, ...] = buffers) -> None:
                x, normed, logits, routing = buffers
                for matrices in stacks:
                    backend.normalize(normed.columns(), x.columns(), norm)
                    backend.project(logits, normed, [router])
                    backend.route(routing, logits, RoutingRule(used))
                    backend.mix_experts(x, normed, routing, ExpertWeights(*matrices))

            yield f"experts_{rows}_rows_layers_per_second", layers / seconds_of(backend, every_layer, timer)
