"""The memory of a daemon, Ray and a worker after sixteen users: python -m benchmarks.memory MODEL.gguf ..."""

import argparse
import asyncio
from pathlib import Path

from tests.support.server import serving
from treadle.daemon.loadtest.experiments import measure
from treadle.daemon.loadtest.settings import Load, Workload
from treadle.kernels.cpu.backend import page_bytes
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.spec import ModelSpec

USERS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    models = parser.parse_args().models
    print("| Model | In all | The file | KV pages, used or cached | The rest |\n" + "|---" * 5 + "|")
    for model in models:
        spec = ModelSpec.from_file(open_gguf(model))
        bytes_per_page = sum(page_bytes(cache.kv_heads, cache.head_dim, "f16", "f16") for cache in spec.caches)
        with serving("-m", model, "-np", USERS, "-c", 2048 * USERS, "-t", 0) as server:
            asyncio.run(measure(server.url, Load(users=USERS, requests=USERS), Workload("chat")))
            total = sum(process.memory_full_info().pss for process in server.processes())
            [worker] = server.workers()
        parts = model.stat().st_size, bytes_per_page * (worker["used_pages"] + worker["cached_pages"])
        print(
            f"| {model.name} |",
            *(f"{size_bytes / 1e6:,.0f} MB |" for size_bytes in (total, *parts, total - sum(parts))),
        )


if __name__ == "__main__":
    main()
