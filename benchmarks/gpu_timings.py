"""The timings of gpu_check.py, as lines of JSON. A step is the whole engine's, from scheduling to text."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.gpu_kernels import time_kernels
from benchmarks.gpu_model import LLAMA_8B, TOY, GeneratedWeights
from tests.kernels.devices import open_device
from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.engine.engine import Engine
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime import loading
from treadle.workers.runtime.warmup import measure_free_rows

ANSWER_ROOM_TOKENS = 80  # more than the steps of a run, with those in which later prompts are computed
KV_TOKEN_BYTES = 128 << 10  # in Llama-3.1-8B
WORKING_BYTES = 2 << 30  # more than its activations, logits and graphs take


class GpuWorkload(NamedTuple):
    file: ModelFile
    streams: tuple[int, ...]
    context_tokens: int  # that each stream has behind it
    long_context_tokens: int  # likewise, for one more run of the second number of streams
    prompt_tokens: int
    repeats: int


FULL = GpuWorkload(LLAMA_8B, (1, 64, 256), context_tokens=256, long_context_tokens=1100, prompt_tokens=2048, repeats=20)
REHEARSAL = GpuWorkload(TOY, (1, 2), context_tokens=3, long_context_tokens=5, prompt_tokens=20, repeats=1)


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


def submit_random(engine: Engine, streams: int, prompt_tokens: int, max_tokens: int) -> None:
    """Submit requests with the default samplers, which share no prefix."""
    prompts = np.random.default_rng(0).integers(3, engine.model.spec.vocab_size, (streams, prompt_tokens)).tolist()
    for id, prompt in enumerate(prompts):
        sampling = SamplingParams(seed=id, ignore_eos=True)
        engine.submit(EngineRequest(id, tuple(prompt), max_tokens, sampling, cache_prompt=False))


def checked_step(engine: Engine) -> list[int]:
    """Run a step, and return the requests that got a token."""
    events = engine.step()
    for event in events:
        if event.finish and event.finish.reason != "length":
            raise RuntimeError(f"a request ended with {event.finish}")
    return [event.request_id for event in events if event.tokens]


def decode_tokens_per_second(engine: Engine, streams: int, context_tokens: int, steps: int) -> float:
    """Time steps in which every stream decodes. Those whose prompts came first are by then a little further on."""
    submit_random(engine, streams, context_tokens, max_tokens=ANSWER_ROOM_TOKENS)
    while len(checked_step(engine)) < streams:
        if len(engine.requests) < streams:
            raise RuntimeError("a stream ended before all of them were decoding")
    checked_step(engine)  # It may capture a graph.
    start = time.perf_counter()
    tokens = sum(len(checked_step(engine)) for _ in range(steps))
    seconds = time.perf_counter() - start
    for id in list(engine.requests):
        engine.cancel(id)
    engine.step()  # It finishes the step in flight.
    return tokens / seconds


def time_treadle(backend: CudaBackend, workload: GpuWorkload) -> Iterator[tuple[str, object]]:
    file, stream_counts, context, long_context, prompt, repeats = workload
    spec = ModelSpec.from_file(file)
    runs = [*((streams, context) for streams in stream_counts), (stream_counts[1], long_context)]
    room_tokens = (backend.gpu.free_bytes() - spec.weight_bytes - WORKING_BYTES) // KV_TOKEN_BYTES
    too_large = [run for run in runs[1:] if run[0] * (run[1] + ANSWER_ROOM_TOKENS) > room_tokens]
    if too_large:
        yield "streams_and_tokens_skipped_for_memory", too_large
        runs = [run for run in runs if run not in too_large]
    request_tokens = max(prompt, long_context) + ANSWER_ROOM_TOKENS
    pool_pages = max(streams * pages_for(tokens + ANSWER_ROOM_TOKENS) for streams, tokens in [*runs, (1, prompt)])
    sizes = WorkerSizes(
        max(stream_counts), pool_pages * PAGE_TOKENS, request_tokens, prompt, prompt, "f16", "f16", speculation=False
    )
    weights = GeneratedWeights()
    with patch.object(loading, "WeightLoader", lambda *_: weights):
        engine = loading.build_engine(file, spec, sizes, [backend] * spec.num_layers, lambda _: None)
    yield "weight_bytes_per_step", weights.step_bytes

    for streams, tokens in runs:
        rate = decode_tokens_per_second(engine, streams, tokens, repeats)
        yield f"{streams}_streams_after_{tokens}_tokens_per_second", rate

    def compute_prompt() -> None:
        submit_random(engine, 1, prompt, max_tokens=1)
        while engine.requests:
            checked_step(engine)

    yield "prompt_tokens_per_second", prompt / median_seconds(compute_prompt, repeats)
    if workload is FULL:  # The emulator would take too long.
        yield "free_rows", measure_free_rows(engine.model, sizes)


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
        for streams in workload.streams[:2]:
            step = decoder(ModelSpec.from_file(workload.file), streams, workload.context_tokens, device)
            yield f"torch_bf16_{streams}_streams_tokens_per_second", streams / median_seconds(step, workload.repeats)
            del step  # Its weights must go before the next are made.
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
        one_stream = figures[f"1_streams_after_{workload.context_tokens}_tokens_per_second"]
        yield "one_stream_share_of_bandwidth", one_stream / limit
    yield from time_kernels(device, rehearse, lambda step: median_seconds(step, workload.repeats))
    yield from time_torch("cpu" if rehearse else "cuda", workload)


if __name__ == "__main__":
    for name, figure in measure("--rehearse" in sys.argv):
        print(json.dumps({name: round(figure, 3) if isinstance(figure, float) else figure}), flush=True)
