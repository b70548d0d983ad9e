"""What penalties, top-k off and guidance cost a whole server: python benchmarks/sampler_cost.py URL [--rounds N]

Sixteen users stream at once under each setting in turn, in an order that rotates, so that noise falls on all
alike. A figure is the median over the rounds of that round's throughput relative to plain.
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import Any

import aiohttp

WORDS = ["river", "stone", "window", "garden", "market", "winter", "the", "of", "and", "to", "walks", "finds", "quiet"]
PENALTIES = {
    "repeat_penalty": 1.1,
    "repeat_last_n": 1024,
    "frequency_penalty": 0.1,
    "dry_multiplier": 0.8,
    "dry_penalty_last_n": 1024,
}
# Each setting's number of users, and their fields. Eight guided ones make as many sequences as sixteen plain.
SETTINGS: dict[str, tuple[int, dict[str, Any]]] = {
    "plain": (16, {}),
    "penalties and DRY": (16, PENALTIES),
    "those with top-k off": (16, PENALTIES | {"top_k": 0}),
    "8 guided users": (8, {"cfg_scale": 1.5}),
}


async def seconds_for(http: aiohttp.ClientSession, rng: random.Random, users: int, settings: dict[str, Any]) -> float:
    """How long it takes this many users to stream one answer each, all at once."""

    async def ask() -> None:
        prompt, negative = (" ".join(rng.choices(WORDS, k=64)) for _ in range(2))
        body = {"prompt": prompt, "negative_prompt": negative, "max_tokens": 96, "ignore_eos": True, "stream": True}
        async with http.post("/v1/completions", json=body | settings, raise_for_status=True) as response:
            async for _ in response.content:
                pass

    start = time.perf_counter()
    await asyncio.gather(*(ask() for _ in range(users)))
    return time.perf_counter() - start


async def measure(url: str, rounds: int) -> None:
    """Print each setting's throughput relative to plain."""
    rng = random.Random(0)
    names = list(SETTINGS)
    times: dict[str, list[float]] = {name: [] for name in names}
    async with aiohttp.ClientSession(url) as http:
        await seconds_for(http, rng, 16, {})  # warms the server up
        for round_index in range(rounds):
            first = round_index % len(names)
            for name in names[first:] + names[:first]:
                times[name].append(await seconds_for(http, rng, *SETTINGS[name]))
    for name in names[1:]:
        ratios = [plain / own for plain, own in zip(times["plain"], times[name], strict=True)]
        print(f"{name:22} {statistics.median(ratios):.3f}  (from {min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    asyncio.run(measure(args.url, args.rounds))
