"""The timings of gpu_check.py, as lines of JSON. A step is the forward pass and top-k, with no scheduler or HTTP."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_kernels import time_kernels
from benchmarks.gpu_model import LLAMA_8B, TOY, GeneratedWeights
from tests.kernels.devices import open_device
from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.transformer import Transformer

TOP_K = 128


class GpuWorkload(NamedTuple):
    spec: ModelSpec
    streams: int
    context_tokens: int  # that each stream has behind it
    prompt_tokens: int
    repeats: int


FULL = GpuWorkload(LLAMA_8B, streams=64, context_tokens=256, prompt_tokens=2048, repeats=20)
REHEARSAL = GpuWorkload(TOY, streams=3, context_tokens=9, prompt_tokens=20, repeats=1)


def median_seconds(step: Callable[[], object], repeats: int) -> float:
    """Time a step that waits for the device. Its first run, which may capture a graph, is not counted."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def copy_bytes_per_second() -> float:
    """Measure the GPU's memory bandwidth, counting both what is read and what is written."""
    from cupy.cuda import runtime

    size_bytes = 1 << 30
    with closing(open_device("gpu")) as gpu:
        source, target = gpu.allocate(size_bytes), gpu.allocate(size_bytes)
        gpu.synchronize()

        def copy_ten_times() -> None:
            for _ in range(10):
                runtime.memcpy(target, source, size_bytes, runtime.memcpyDeviceToDevice)
            runtime.deviceSynchronize()

        return 10 * 2 * size_bytes / median_seconds(copy_ten_times, 5)


def time_treadle(backend: CudaBackend, workload: GpuWorkload) -> Iterator[tuple[str, float]]:
    spec, streams, context, prompt, repeats = workload
    stream_pages = pages_for(context + 1)
    weights = GeneratedWeights()
    pool_tokens = max(streams * stream_pages, pages_for(prompt)) * PAGE_TOKENS
    sizes = WorkerSizes(streams, pool_tokens, prompt, prompt, prompt, "f16", "f16")
    model = Transformer(spec, weights, [backend] * spec.num_layers, sizes)
    rng = np.random.default_rng(0)
    yield "weight_bytes_per_step", weights.step_bytes

    def step(sequences: range, count: int, position: int, pages: int) -> None:
        model.batch.clear()
        for index, tokens in zip(sequences, rng.integers(0, spec.vocab_size, (len(sequences), count)), strict=True):
            model.batch.add(tokens, position, range(index * pages, (index + 1) * pages), outputs=1)
        model.forward()
        _, best = backend.top_k(model.logits, np.arange(len(sequences), dtype=np.int32), TOP_K)
        if not np.isfinite(best).all():
            raise ArithmeticError("the logits are not finite")

    def tokens_per_second(sequences: int, count: int, position: int, pages: int) -> float:
        return sequences * count / median_seconds(lambda: step(range(sequences), count, position, pages), repeats)

    for index in range(streams):
        step(range(index, index + 1), context, 0, stream_pages)
    yield "one_stream_tokens_per_second", tokens_per_second(1, 1, context, stream_pages)
    yield "many_streams_tokens_per_second", tokens_per_second(streams, 1, context, stream_pages)
    yield "prompt_tokens_per_second", tokens_per_second(1, prompt, 0, pages_for(prompt))


def time_torch(device: str, workload: GpuWorkload) -> Iterator[tuple[str, float | str]]:
    if not find_spec("torch"):
        yield "torch_skipped", "torch is not installed"
        return
    import torch

    from benchmarks.gpu_torch import decoder

    if device == "cuda" and not torch.cuda.is_available():
        yield "torch_skipped", "this torch has no CUDA"
        return
    try:
        for name, streams in [("one_stream", 1), ("many_streams", workload.streams)]:
            seconds = median_seconds(decoder(workload.spec, streams, workload.context_tokens, device), workload.repeats)
            yield f"torch_bf16_{name}_tokens_per_second", streams / seconds
    except torch.cuda.OutOfMemoryError:
        yield "torch_skipped", "the model does not fit this GPU in bf16"


def measure(rehearse: bool) -> Iterator[tuple[str, object]]:
    workload = REHEARSAL if rehearse else FULL
    yield "workload", {name: getattr(workload, name) for name in ("streams", "context_tokens", "prompt_tokens")}
    figures = {}
    device = "shuffled" if rehearse else "gpu"
    with closing(CudaBackend(open_device(device))) as backend:
        for name, figure in time_treadle(backend, workload):
            figures[name] = figure
            yield name, figure
    if not rehearse:
        bandwidth = copy_bytes_per_second()
        yield "copy_bytes_per_second", bandwidth
        limit = bandwidth / figures["weight_bytes_per_step"]
        yield "one_stream_share_of_bandwidth", figures["one_stream_tokens_per_second"] / limit
    yield from time_kernels(device, rehearse, lambda step: median_seconds(step, workload.repeats))
    yield from time_torch("cpu" if rehearse else "cuda", workload)


if __name__ == "__main__":
    for name, figure in measure("--rehearse" in sys.argv):
        print(json.dumps({name: round(figure, 3) if isinstance(figure, float) else figure}), flush=True)
