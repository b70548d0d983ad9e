"""Time `Engine.step()` alone, with no Ray or HTTP: python benchmarks/steps.py MODEL.gguf [CASE ...]

A step is scheduling, the forward pass, sampling with the default samplers, and detokenising. Speculation is off.
A case is USERSxTOKENS@CONTEXT: each step gives that many users that many tokens each, after that much context.
One token is a decode step, and more are a prompt. A prompt's context is rounded down to whole pages of the KV cache.
With --against OTHER_TREE, it alternates this tree and that one, and prints the ratios of their times.
"""

import argparse
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a script

from benchmarks.pairs import add_comparison_flags, compare_trees
from tests.support.engines import load_engine
from treadle.kernels.batch import PAGE_TOKENS
from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

CASES = ["1x1@64", "4x1@64", "16x1@128", "1x64@0", "1x256@0", "1x256@768", "1x1@8000"]
DECODE_STEPS = 16  # then the requests start again, so that their context stays near the case's
LEAST_STEPS = 3


@dataclass(frozen=True)
class StepCase:
    users: int
    tokens: int  # for each user in a step
    context_tokens: int

    @classmethod
    def parse(cls, text: str) -> "StepCase":
        return cls(*map(int, text.replace("@", "x").split("x")))

    @property
    def request_tokens(self) -> int:
        """The most that one request comes to hold, with a page to spare."""
        return self.context_tokens + self.tokens + DECODE_STEPS + PAGE_TOKENS


class StepTimer:
    """Puts an engine into a case's state again and again, and times the steps that it takes from there."""

    def __init__(self, engine: Engine, *, forward_only: bool) -> None:
        self._engine = engine
        self._request_ids = count()
        self._random = random.Random(0)
        self._last_seconds = 0.0
        self._step = engine.step
        if forward_only:
            engine.model.forward = self._timed(engine.model.forward)
        else:
            self._step = self._timed(engine.step)

    def measure(self, case: StepCase, seconds: float) -> list[float]:
        """The seconds that each of the case's steps took, for about this long."""
        if case.tokens == 1:
            contexts = [self._new_tokens(max(1, case.context_tokens)) for _ in range(case.users)]
            one_round = self._decode_round
        else:
            cached_tokens = case.context_tokens // PAGE_TOKENS * PAGE_TOKENS
            contexts = [self._new_tokens(cached_tokens) for _ in range(case.users)]
            one_round = self._prompt_round
        self._fill_prefix_cache(contexts)
        one_round(case, contexts)  # to warm up
        step_seconds: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(step_seconds) < LEAST_STEPS or time.perf_counter() < deadline:
            step_seconds += one_round(case, contexts)
        return step_seconds

    def _fill_prefix_cache(self, contexts: list[tuple[int, ...]]) -> None:
        for context in contexts:
            if context:
                self._submit(context, max_tokens=0)
        while self._engine.requests:
            self._engine.step()

    def _decode_round(self, case: StepCase, contexts: list[tuple[int, ...]]) -> list[float]:
        request_ids = [self._submit(context, max_tokens=DECODE_STEPS + 2) for context in contexts]
        self._engine.step()  # computes the end of each context, which the prefix cache does not hold
        step_seconds = [self._measured_step(case) for _ in range(DECODE_STEPS)]
        for request_id in request_ids:
            self._engine.cancel(request_id)
        return step_seconds

    def _prompt_round(self, case: StepCase, contexts: list[tuple[int, ...]]) -> list[float]:
        for context in contexts:
            self._submit(context + self._new_tokens(case.tokens), max_tokens=1)
        return [self._measured_step(case)]

    def _measured_step(self, case: StepCase) -> float:
        computed_before = self._engine.computed_tokens
        self._step()
        computed_tokens = self._engine.computed_tokens - computed_before
        if computed_tokens != case.users * case.tokens:
            raise RuntimeError(f"a step of {case} computed {computed_tokens} tokens")
        return self._last_seconds

    def _submit(self, prompt: tuple[int, ...], max_tokens: int) -> int:
        request_id = next(self._request_ids)
        self._engine.submit(
            EngineRequest(request_id, prompt, max_tokens, SamplingParams(seed=request_id, ignore_eos=True))
        )
        return request_id

    def _new_tokens(self, length: int) -> tuple[int, ...]:
        """Random ids that any vocabulary has, so that no earlier prompt shares a page with them."""
        return tuple(self._random.choices(range(5, 205), k=length))

    def _timed(self, function: Callable[..., object]) -> Callable[..., None]:
        def timed(*arguments: object) -> None:
            start = time.perf_counter()
            function(*arguments)
            self._last_seconds = time.perf_counter() - start

        return timed


def start_engine(model: Path, cases: list[StepCase], kernels: str, threads: int) -> Engine:
    """An engine that takes any of the cases in one step, and has room to keep its contexts cached meanwhile."""
    config = WorkerConfig(
        str(model),
        slots=max(case.users for case in cases),
        pool_tokens=max(case.users * (case.request_tokens + case.tokens + PAGE_TOKENS) for case in cases),
        request_tokens=max(case.request_tokens for case in cases),
        threads=threads,
        batch_tokens=max(256, *(case.users * max(case.tokens, PAGE_TOKENS) for case in cases)),
        speculation=False,
    )
    return load_engine(config, open_backend(kernels, threads))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="for each case")
    parser.add_argument("--forward-only", action="store_true", help="time only each step's forward pass")
    add_comparison_flags(parser)
    args = parser.parse_intermixed_args()

    if args.against:
        flags = [f"--{name}={getattr(args, name)}" for name in ("threads", "kernels", "seconds")]
        if args.forward_only:
            flags.append("--forward-only")
        compare_trees("benchmarks.steps", [str(args.model.resolve()), *args.cases, *flags], args.against, args.pairs)
        return

    cases = {name: StepCase.parse(name) for name in args.cases}
    engine = start_engine(args.model, list(cases.values()), args.kernels, args.threads)
    timer = StepTimer(engine, forward_only=args.forward_only)
    figures = {}
    for name, case in cases.items():
        step_seconds = timer.measure(case, args.seconds)
        median_ms, best_ms = 1e3 * statistics.median(step_seconds), 1e3 * min(step_seconds)
        figures[f"{name}, ms a step"] = median_ms
        if not args.json:
            tokens_a_second = 1e3 * case.users * case.tokens / median_ms
            print(f"{name:>12} {median_ms:9.2f} ms {tokens_a_second:9.1f} tokens/s  (best {best_ms:.2f} ms)")
    if args.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
