"""Times embeddings over HTTP, beside llama-server on the same file: python -m benchmarks.embeddings BIN MODEL.gguf

`BIN` holds llama.cpp's programs. llama-server is tried with each of `PEER_SETTINGS` on a tenth of the passages, and
races with its best. The two servers then take turns. Times include tokenising, and the client's parsing of the JSON.
"""

import argparse
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.peer_server import llama_server, post
from tests.support.server import serving

PASSAGE_TOKENS = 100  # with the two special tokens
QUERY = "how does a lighthouse keeper trim the lamp"
QUERY_REPEATS = 60
# Each word is one token in BERT's vocabulary.
VOCABULARY = (
    "the river runs past a small town where people keep bees and bake bread every morning before their children walk "
    "to school along an old road with stone walls on both sides while ships carry salt wool paper and glass out to sea"
)
WORDS = VOCABULARY.split()
# llama-server's slots, and the tokens in its batch. Its attention spans a whole batch, so a larger one is not faster.
PEER_SETTINGS = ((1, 128), (2, 256), (4, 512), (8, 1024), (16, 2048))


def passages(count: int) -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=PASSAGE_TOKENS - 2)) for _ in range(count)]


def embed(url: str, texts: list[str]) -> tuple[float, np.ndarray]:
    """The seconds that one call takes, and its vectors."""
    started_at = time.perf_counter()
    reply = post(f"{url}/v1/embeddings", {"input": texts})
    return time.perf_counter() - started_at, np.array([item["embedding"] for item in reply["data"]])


def query_ms(url: str) -> float:
    return 1000 * median(embed(url, [f"{QUERY} {WORDS[index % 30]}"])[0] for index in range(QUERY_REPEATS))


def query_ms_beside(url: str, texts: list[str]) -> float:
    """The median wait for a query, while another client's large call runs."""
    with ThreadPoolExecutor(1) as neighbour:
        large_call = neighbour.submit(embed, url, texts)
        waits = []
        while not waits or not large_call.done():
            time.sleep(0.2)
            waits.append(embed(url, [QUERY])[0])
        large_call.result()
    return 1000 * median(waits)


def peer_flags(model: Path, threads: int, slots: int, batch_tokens: int) -> list[object]:
    sizes = ["-np", slots, "-c", 256 * slots, "-b", batch_tokens, "-ub", batch_tokens]
    return ["-m", model, "--embeddings", "-t", threads, "--cache-ram", 0, *sizes]


def best_peer_flags(programs: Path, model: Path, threads: int, texts: list[str]) -> list[object]:
    trials = []
    for slots, batch_tokens in PEER_SETTINGS:
        for flash_attention in ("on", "off"):
            flags = [*peer_flags(model, threads, slots, batch_tokens), "-fa", flash_attention]
            with llama_server(programs, *flags) as url:
                embed(url, texts[:slots])
                seconds, _ = embed(url, texts)
            print(f"llama-server -np {slots} -ub {batch_tokens} -fa {flash_attention}: {len(texts) / seconds:.1f}/s")
            trials.append((seconds, flags))
    return min(trials, key=lambda trial: trial[0])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--peer", nargs=3, metavar=("NP", "UB", "FA"), help="llama-server's settings, with no search")
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    texts = passages(arguments.passages)
    sample = texts[: len(texts) // 10]
    if arguments.peer:
        slots, batch_tokens, flash_attention = arguments.peer
        flags = [*peer_flags(model, threads, int(slots), int(batch_tokens)), "-fa", flash_attention]
    else:
        flags = best_peer_flags(arguments.programs, model, threads, sample)

    with llama_server(arguments.programs, *flags) as peer_url, serving("-m", model, "-t", threads) as server:
        urls = {"Treadle": server.url, "llama-server": peer_url}
        cosines = np.prod([embed(url, sample[:20])[1] for url in urls.values()], axis=0).sum(axis=1)
        print(f"The least cosine between the two servers' vectors: {cosines.min():.5f}")
        rounds = [[embed(url, texts)[0] for url in urls.values()] for _ in range(arguments.rounds)]
        for (name, url), seconds in zip(urls.items(), zip(*rounds, strict=True), strict=True):
            print(
                f"{name}: {len(texts) / median(seconds):.1f} passages/s; one query {query_ms(url):.1f} ms, "
                f"and {query_ms_beside(url, sample):.0f} ms beside a call of {len(sample)} passages"
            )
        print("Treadle's speed over llama-server's:", ", ".join(f"{peer / own:.2f}" for own, peer in rounds))


if __name__ == "__main__":
    main()
