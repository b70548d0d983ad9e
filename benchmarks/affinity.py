"""Many-turn chats on four real workers: prompt tokens from cache, against one unbounded cache and round-robin.

python -m benchmarks.affinity

The model is a tiny random one, since only the counts matter.
"""

import asyncio
import random
import tempfile
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import aiohttp

from benchmarks.routing import conversation, system_prompts
from tests.support.models import write_tiny_model
from tests.support.server import serving

USERS, WORKERS = 48, 4


async def hits(urls: list[str]) -> tuple[int, int]:
    """Prompt tokens from cache, and in all. Requests go to the addresses in turn."""
    turns, prompts, cached, total = cycle(urls), system_prompts(random.Random(0)), 0, 0

    async def user(rng: random.Random) -> None:
        nonlocal cached, total
        for _ in range(2):
            text: list[int] = []
            for added, answer_tokens in conversation(rng, prompts):
                await asyncio.sleep(rng.uniform(0, 0.3))
                text += added
                body = {
                    "prompt": text,
                    "n_predict": answer_tokens,
                    "ignore_eos": True,
                    "return_tokens": True,
                    "seed": 1,
                }
                async with session.post(f"{next(turns)}/completion", json=body) as response:
                    reply = await response.json()
                cached, total = cached + reply["timings"]["cache_n"], total + len(text)
                text += reply["tokens"]

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(user(random.Random(seed)) for seed in range(USERS)))
    return cached, total


def main() -> None:
    layouts = {
        "One unbounded cache": [("--in-process", "-np", 16 * WORKERS, "-c", 1 << 20)],
        "Four workers, routed": [("--workers", WORKERS, "-np", 16, "-c", 32768)],
        "Four workers, round-robin": [("--in-process", "-np", 16, "-c", 32768)] * WORKERS,
    }
    print("| | Prompt tokens from cache | Of the unbounded cache's |\n|---|---|---|")
    ideal = 0
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder) / "tiny.gguf", context=4096)
        for name, servers in layouts.items():
            with ExitStack() as stack:
                urls = [stack.enter_context(serving("-m", model, "-t", 1, *flags)).url for flags in servers]
                cached, total = asyncio.run(hits(urls))
            ideal = ideal or cached
            print(f"| {name} | {cached / total:.1%} | {cached / ideal:.1%} |", flush=True)


if __name__ == "__main__":
    main()
