"""What a served token costs beyond its forward pass: python -m benchmarks.overhead MODEL.gguf [FLAG ...]

One user streams an answer through HTTP and Ray. Then this process, while the daemon idles, runs the bare forward
passes for the same positions. The two take turns, and the figure is the median of the pairs' ratios.
"""

import argparse
import os
import time
from statistics import median

from tests.support.engines import load_engine
from tests.support.server import Server, serving
from treadle.kernels.batch import pages_for
from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.models.transformer import Transformer

PROMPT_TOKENS, NEW_TOKENS = 16, 128


def served_seconds(server: Server, seed: int) -> float:
    """For each token after the first, as the client sees them arrive."""
    prompt = [100 + seed + index for index in range(PROMPT_TOKENS)]
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": seed}
    with server.stream("/v1/completions", body) as events:
        arrivals = [time.perf_counter() for _ in events]
    return (arrivals[-1] - arrivals[0]) / (NEW_TOKENS - 1)


def forward_seconds(model: Transformer) -> float:
    pages, total = range(pages_for(PROMPT_TOKENS + NEW_TOKENS)), 0.0
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS - 1):
        model.batch.clear()
        model.batch.add([100 + position], position, pages, outputs=1)
        start = time.perf_counter()
        model.forward()
        total += time.perf_counter() - start
    return total / (NEW_TOKENS - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=21)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args, flags = parser.parse_known_args()

    config = WorkerConfig(args.model, pool_tokens=2 * NEW_TOKENS, threads=args.threads)
    model = load_engine(config, open_backend("auto", args.threads)).model
    with serving("-m", args.model, "-t", args.threads, "--no-speculation", *flags) as server:
        _warm_up, *pairs = [(served_seconds(server, seed), forward_seconds(model)) for seed in range(1 + args.pairs)]
    served, forward = (1e3 * median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(one / other for one, other in pairs)
    print(f"A served token: {served:.2f} ms. A forward pass: {forward:.2f} ms.")
    print(f"Ratio: {median(ratios):.3f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}")


if __name__ == "__main__":
    main()
