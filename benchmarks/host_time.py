"""The host's share of a GPU worker's decode step, with no GPU: python benchmarks/host_time.py [--against OTHER_TREE]

A whole worker runs the CUDA backend on a simulated device that computes nothing, and its frames are taken as they come.
Each stream has the default samplers and 1,024 tokens of context. The driver's own calls cost nothing here.

    host ms a step    the process's CPU time for each step, when the device takes no time
    device idle, %    when each forward pass takes as long as `FLOOR_SECONDS` says

With --against, this script is run on the other tree's code too. That needs its kernels built, and may be cf067b3.
"""

import argparse
import ctypes
import json
import mmap
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a script

from benchmarks.pairs import add_comparison_flags, compare_trees

# By the number of streams: an estimate of the least that an H100 takes for a step of Llama-3.1-8B in Q4_K_M.
FLOOR_SECONDS = {1: 1.55e-3, 64: 3e-3, 256: 8e-3}
CONTEXT_TOKENS = 1024
MEASURED_STEPS = 300
SPARE_STEPS = 40  # before and after those, while streams start and end
WORD_TOKENS = range(259, 384)  # of the tiny model
_NO_RESERVE = 0x4000  # MAP_NORESERVE
# Where each class is within treadle.workers: today, and in cf067b3.
_HOMES = {
    "Worker": ("runtime.worker:Worker", "worker:Worker"),
    "WorkerConfig": ("config.worker_config:WorkerConfig", "config:WorkerConfig"),
    "CommandFrame": ("protocol.frames:CommandFrame", "protocol:Commands"),
    "ReportFrame": ("protocol.frames:ReportFrame", "protocol:Report"),
    "EngineRequest": ("protocol.requests:EngineRequest", "protocol:Request"),
    "SamplingParams": ("protocol.sampling_params:SamplingParams", "protocol:Sampling"),
}


class StepStart(NamedTuple):
    device_seconds: float  # when the device starts the step
    cpu_seconds: float  # the process's CPU time when the host launched it


class SimulatedDevice:
    """A `CudaDevice` on which each CUDA graph takes `graph_seconds`, and the samplers' kernels give random words."""

    name = "Simulated GPU"
    architecture = 90
    multiprocessors = 132
    has_unified_memory = False

    def __init__(self, graph_seconds: float, starts: list[StepStart]) -> None:
        self._graph_seconds = graph_seconds
        self._starts = starts
        self._memory: list[mmap.mmap] = []
        self._idle_at = 0.0  # when the work that is queued will be done
        self._words = np.random.default_rng(0).choice(WORD_TOKENS, 1 << 20).astype(np.int32)
        self._logits = np.tile(np.linspace(0, -4, 128, dtype=np.float32), 512)  # of the default top-k's candidates
        self._random = random.Random(0)

    def free_bytes(self):
        return 80 << 30

    def allocate(self, size_bytes):
        self._memory.append(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | _NO_RESERVE))
        return np.frombuffer(self._memory[-1], np.uint8).ctypes.data

    def pinned(self, size_bytes):
        return np.zeros(size_bytes, np.uint8)

    def upload(self, address, host):
        pass

    def queue_download(self, host, address):
        ctypes.memmove(host.ctypes.data, address, host.nbytes)

    def download(self, host, address):
        self.queue_download(host, address)
        self.synchronize()

    def synchronize(self):
        self.mark()()

    def mark(self):
        return partial(_sleep_until, self._idle_at)

    @contextmanager
    def side_stream(self):
        main_idle_at, self._idle_at = self._idle_at, 0.0
        yield
        self._idle_at = main_idle_at

    def compile(self, source):
        return lambda name: name

    def launch(self, kernel, grid, threads, arguments):
        if kernel == "sample_rows":
            self._write_words(arguments[-1], grid[0])
        elif kernel == "top_k":
            *_, k, tokens, logits = arguments
            self._write_words(tokens, grid[0] * int(k))
            ctypes.memmove(int(logits), self._logits.ctypes.data, 4 * grid[0] * int(k))

    def capture(self, launches):
        return self._replay

    def close(self):
        pass

    def _replay(self):
        start = max(time.perf_counter(), self._idle_at)
        self._idle_at = start + self._graph_seconds
        self._starts.append(StepStart(start, time.process_time()))

    def _write_words(self, address, count):
        first = self._random.randrange(len(self._words) - count)
        ctypes.memmove(int(address), self._words.ctypes.data + 4 * first, 4 * count)


def _sleep_until(seconds: float) -> None:
    if (seconds_left := seconds - time.perf_counter()) > 0:
        time.sleep(seconds_left)


def import_names() -> SimpleNamespace:
    """Import what is needed to drive a worker, by today's names."""
    is_old = find_spec("treadle.workers.runtime") is None
    homes = {name: old_home if is_old else home for name, (home, old_home) in _HOMES.items()}
    names = SimpleNamespace(**{name: resolve_name(f"treadle.workers.{home}") for name, home in homes.items()})
    names.device_module = "treadle.kernels.cuda.cupy_device" if is_old else "treadle.kernels.cuda.runtime.cupy_device"
    return names


def run_streams(model: Path, streams: int, graph_seconds: float, repeat_penalty: float) -> list[StepStart]:
    """Run the streams to their end. Return the starts of `MEASURED_STEPS` steps in which all decode, and one more."""
    from treadle.kernels import selftest

    names = import_names()
    starts: list[StepStart] = []
    selftest.check_kernels = lambda *arguments, **options: None  # The simulated device would fail it.
    sys.modules[names.device_module] = device_module = ModuleType(names.device_module)
    device_module.CupyDevice = lambda index: SimulatedDevice(graph_seconds, starts)

    answer_tokens = MEASURED_STEPS + 2 * SPARE_STEPS
    request_tokens = CONTEXT_TOKENS + answer_tokens
    pool_tokens = streams * (request_tokens + 16)
    worker = names.Worker(names.WorkerConfig(str(model), streams, pool_tokens, request_tokens, gpus=1, needs_gpu=True))
    prompt = tuple(random.Random(0).choices(WORD_TOKENS, k=CONTEXT_TOKENS - 1))
    sampling = partial(names.SamplingParams, ignore_eos=True, repeat_penalty=repeat_penalty)
    requests = [names.EngineRequest(id, (*prompt, 3 + id), answer_tokens, sampling(seed=id)) for id in range(streams)]
    worker.send(names.CommandFrame(tuple(requests)).pack())
    generated_tokens = 0
    while generated_tokens < streams * answer_tokens:
        steps_before = len(starts)
        frame = worker.receive(0.2)
        if len(starts) == steps_before:  # Unpacking is the daemon's work, so it is kept out of the steps.
            status = names.ReportFrame.unpack(frame).status
            if status.error:
                sys.exit(status.error)
            generated_tokens = status.generated_tokens
    worker.close()
    return starts[-SPARE_STEPS - MEASURED_STEPS - 1 : -SPARE_STEPS]


def measure(model: Path, repeat_penalty: float) -> dict[str, float]:
    figures = {}
    for streams in FLOOR_SECONDS:
        first, *_, last = run_streams(model, streams, 0, repeat_penalty)
        figures[f"{streams}: host ms a step"] = 1e3 * (last.cpu_seconds - first.cpu_seconds) / MEASURED_STEPS
    for streams, floor_seconds in FLOOR_SECONDS.items():
        first, *_, last = run_streams(model, streams, floor_seconds, repeat_penalty)
        busy_share = MEASURED_STEPS * floor_seconds / (last.device_seconds - first.device_seconds)
        figures[f"{streams}: device idle, %"] = max(0.001, 100 * (1 - busy_share))  # not 0, so that it has a ratio
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help="by default a tiny one, since a graph hides the model's size")
    parser.add_argument("--repeat-penalty", type=float, default=1.0)
    add_comparison_flags(parser)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model = args.model
        if model is None:
            from tests.support.models import write_tiny_model

            model = write_tiny_model(Path(folder, "tiny.gguf"), width=128, heads=8, kv_heads=2, context=4096)
        if args.against:
            arguments = [f"--model={model.resolve()}", f"--repeat-penalty={args.repeat_penalty}"]
            compare_trees("benchmarks.host_time", arguments, args.against, args.pairs, same_benchmark=True)
            return
        figures = measure(model, args.repeat_penalty)
    print(json.dumps(figures) if args.json else "\n".join(f"{name:>22} {cost:7.3f}" for name, cost in figures.items()))


if __name__ == "__main__":
    main()
