"""Time the engine's steps alone, with no Ray or HTTP: python benchmarks/steps.py MODEL.gguf [CASE ...]

A case is USERSxTOKENS@CONTEXT: each step gives that many users that many tokens each, after that much context.
"""

import argparse
import os
import statistics
import time

from treadle.kernels.backend import pages_for
from treadle.kernels.choose import open_backend
from treadle.workers.config import WorkerConfig
from treadle.workers.loading import load_engine

CASES = ["1x1@64", "4x1@64", "16x1@128", "1x64@0", "1x256@0", "1x256@768", "1x1@8000"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="for each case")
    args = parser.parse_intermixed_args()

    cases = [tuple(map(int, case.replace("@", "x").split("x"))) for case in args.cases]
    config = WorkerConfig(
        args.model,
        slots=max(users for users, _, _ in cases),
        pool_tokens=max(users * (tokens + context + 16) for users, tokens, context in cases),
        request_tokens=max(tokens + context for _, tokens, context in cases),
        threads=args.threads,
        batch_tokens=max(256, *(users * tokens for users, tokens, _ in cases)),
    )
    model = load_engine(config, open_backend(args.kernels, args.threads)).model

    for name, (users, tokens, context) in zip(args.cases, cases, strict=True):
        size = pages_for(tokens + context)
        for page in range(users * size):  # Until it is written, every page is the system's one page of zeros.
            model.batch.clear()
            model.batch.add([5], 0, [page], outputs=0)
            model.forward()
        model.batch.clear()
        for user in range(users):
            ids = [index % 200 + 5 for index in range(user, user + tokens)]
            model.batch.add(ids, context, range(user * size, (user + 1) * size), outputs=1)
        times, end = [], time.perf_counter() + args.seconds
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            model.forward()
            times.append(time.perf_counter() - start)
        step = statistics.median(times)
        print(
            f"{name:>12} {1e3 * step:9.2f} ms {users * tokens / step:9.1f} tokens/s  (best {1e3 * min(times):.2f} ms)"
        )


if __name__ == "__main__":
    main()
