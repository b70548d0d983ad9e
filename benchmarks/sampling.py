"""Time the sampler for one step, and what penalties and DRY add to it: python benchmarks/sampling.py

Histories are drawn by Zipf's law, as text is, and the likeliest tokens are those that they hold most. The chains take
turns step by step, each with fresh logits, and a figure is the median. Keeping the counts up is included.
"""

import argparse
import os
import time
from dataclasses import replace

import numpy as np

from treadle.kernels.backend import Backend, Rows
from treadle.kernels.choose import open_backend
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import DEFAULT_ORDER, SamplingParams
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.sampling.state import SamplingState

PLAIN = SamplingParams()
PENALISED = replace(
    PLAIN, repeat_penalty=1.1, frequency_penalty=0.1, repeat_last_n=4096, dry_multiplier=0.8, dry_penalty_last_n=4096
)
FIRST = ("penalties", "dry", *(name for name in DEFAULT_ORDER if name not in ("penalties", "dry")))
CHAINS = {
    "plain": PLAIN,
    "penalties after top-k": PENALISED,
    "penalties before top-k": replace(PENALISED, samplers=FIRST),
    "penalties, top-k off": replace(PENALISED, top_k=0),
}


def step_seconds(backend: Backend, vocab: int, count: int, steps: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    by_rank, chances = rng.permutation(vocab), 1 / np.arange(1, vocab + 1) ** 1.1
    logits = np.empty((count, vocab), np.float32)
    logits[:, by_rank] = np.log(chances) + rng.standard_normal((count, vocab), np.float32)
    pieces = [b"\n" if token == by_rank[9] else b" w%d" % token for token in range(vocab)]
    prompts = [tuple(by_rank[rng.choice(vocab, 4096, p=chances / chances.sum())].tolist()) for _ in range(count)]
    batches = {
        name: {
            index: SamplingState(
                EngineRequest(0, prompt, steps, replace(settings, seed=index)), pieces, frozenset(), 4096 + steps
            )
            for index, prompt in enumerate(prompts)
        }
        for name, settings in CHAINS.items()
    }
    buffer = backend.buffer(Rows(count), vocab)
    sampler, times = Sampler(backend, buffer), {name: np.empty(steps) for name in CHAINS}
    for step in range(steps):
        for name, rows in batches.items():
            backend.write(buffer, logits)
            start = time.perf_counter()
            for index, choice in sampler.sample(rows).items():
                rows[index].advance(choice)
            times[name][step] = time.perf_counter() - start
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--vocab", type=int, nargs="+", default=[49_152, 151_936])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    backend = open_backend("auto", args.threads)
    print("Milliseconds a step, and microseconds a row more than plain\n")
    print("| vocabulary | rows |", " | ".join(CHAINS), "|\n" + "|---" * (2 + len(CHAINS)) + "|")
    for vocab in args.vocab:
        for count in args.rows:
            times = step_seconds(backend, vocab, count, args.steps)
            cells = [
                f"{1e3 * np.median(each):.2f}"
                + f" ({1e6 * np.median(each - times['plain']) / count:+.1f})" * (name != "plain")
                for name, each in times.items()
            ]
            print(f"| {vocab:,} | {count} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
