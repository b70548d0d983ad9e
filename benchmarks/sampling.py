"""Time the sampler for one step, and what penalties and DRY add to it: python benchmarks/sampling.py

Histories are drawn by Zipf's law, as text is, and the likeliest tokens are those that they hold most. The chains take
turns step by step, each with fresh logits, and a figure is the median. Keeping the counts up is included.
"""

import argparse
import os
import time
from dataclasses import replace

import numpy as np

from treadle.kernels.backend import Backend
from treadle.kernels.choose import open_backend
from treadle.kernels.tensors import RowCount
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import DEFAULT_ORDER, SamplingParams
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.sampling.state import SamplingState

PLAIN = SamplingParams()
PENALISED = replace(
    PLAIN, repeat_penalty=1.1, frequency_penalty=0.1, repeat_last_n=4096, dry_multiplier=0.8, dry_penalty_last_n=4096
)
PENALTIES_FIRST = ("penalties", "dry", *(name for name in DEFAULT_ORDER if name not in ("penalties", "dry")))
CHAINS = {
    "plain": PLAIN,
    "penalties after top-k": PENALISED,
    "penalties before top-k": replace(PENALISED, samplers=PENALTIES_FIRST),
    "penalties, top-k off": replace(PENALISED, top_k=0),
}
PROMPT_TOKENS = 4096


def step_seconds(backend: Backend, vocab_size: int, num_rows: int, steps: int) -> dict[str, np.ndarray]:
    """For each of `CHAINS`, the time [steps] that each step took to sample its rows and advance them."""
    rng = np.random.default_rng(0)
    token_by_rank = rng.permutation(vocab_size)
    weights = 1 / np.arange(1, vocab_size + 1) ** 1.1
    logits = np.empty((num_rows, vocab_size), np.float32)
    logits[:, token_by_rank] = np.log(weights) + rng.standard_normal((num_rows, vocab_size), np.float32)
    pieces = [b"\n" if token == token_by_rank[9] else b" w%d" % token for token in range(vocab_size)]
    prompt_ranks = [rng.choice(vocab_size, PROMPT_TOKENS, p=weights / weights.sum()) for _ in range(num_rows)]

    def new_state(row: int, params: SamplingParams) -> SamplingState:
        prompt = tuple(token_by_rank[prompt_ranks[row]].tolist())
        request = EngineRequest(0, prompt, steps, replace(params, seed=row))
        return SamplingState(request, pieces, frozenset(), PROMPT_TOKENS + steps)

    batches = {name: {row: new_state(row, params) for row in range(num_rows)} for name, params in CHAINS.items()}
    buffer = backend.buffer(RowCount(num_rows), vocab_size)
    sampler = Sampler(backend, buffer)
    seconds = {name: np.empty(steps) for name in CHAINS}
    for step in range(steps):
        for name, states in batches.items():
            backend.write(buffer, logits)
            start = time.perf_counter()
            for row, sampled in sampler.sample(buffer, states).items():
                states[row].advance(sampled)
            seconds[name][step] = time.perf_counter() - start
    return seconds


def table_cell(seconds: dict[str, np.ndarray], name: str, num_rows: int) -> str:
    """A chain's milliseconds a step, and the microseconds a row that it takes beyond the plain chain."""
    step_milliseconds = f"{1e3 * np.median(seconds[name]):.2f}"
    if name == "plain":
        return step_milliseconds
    extra_microseconds = 1e6 * np.median(seconds[name] - seconds["plain"]) / num_rows
    return f"{step_milliseconds} ({extra_microseconds:+.1f})"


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
    for vocab_size in args.vocab:
        for num_rows in args.rows:
            seconds = step_seconds(backend, vocab_size, num_rows, args.steps)
            cells = [table_cell(seconds, name, num_rows) for name in CHAINS]
            print(f"| {vocab_size:,} | {num_rows} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
