"""A large batch on a tiny model: its memory, three kills, and its speed beside the same requests over HTTP.

python -m benchmarks.batch --lines 100000

The batch is killed after a tenth, two tenths and three tenths of the lines, and then runs to its end. The HTTP client
is as light as can be: its bodies are encoded beforehand, and it throws the replies away. Both have the same workers.
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from tests.support.models import write_tiny_model
from tests.support.server import TREADLE, serving

SLOTS = 32
CLIENTS = 2 * SLOTS  # as many as the batch keeps under way
WORKER_FLAGS = ("--in-process", "-t", "1", "-np", str(SLOTS))


def body_of(number: int) -> dict:
    return {"prompt": f"line {number}", "max_tokens": 2, "seed": number, "ignore_eos": True}


def run_until(command: list[str], output: Path, last_line: float) -> list[tuple[float, int, int]]:
    """Run the batch, and kill it once it has passed `last_line`. Returns samples of (time, lines, resident bytes)."""
    samples = []
    with output.open("rb") as results, subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        earlier_lines = lines = sum(1 for _ in results)
        while process.poll() is None and lines <= last_line:
            time.sleep(0.1)
            lines += results.read().count(b"\n")
            resident_bytes = psutil.Process(process.pid).memory_info().rss
            if lines > earlier_lines and resident_bytes:
                samples.append((time.monotonic(), lines, resident_bytes))
        process.kill()
    return samples


async def lines_a_second_over_http(url: str, count: int) -> float:
    bodies = iter([json.dumps(body_of(number)).encode() for number in range(count)])

    async def client(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            async with session.post(f"{url}/v1/completions", data=body, raise_for_status=True) as response:
                await response.read()

    async with aiohttp.ClientSession() as session:
        started_at = time.monotonic()
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        return count / (time.monotonic() - started_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--http-lines", type=int, help="how many of them to send over HTTP; by default all")
    arguments = parser.parse_args()
    count = arguments.lines
    with tempfile.TemporaryDirectory() as name:
        model = write_tiny_model(Path(name, "tiny.gguf"))
        requests, output = Path(name, "in.jsonl"), Path(name, "out.jsonl")
        with requests.open("w") as file:
            for number in range(count):
                print(json.dumps({"custom_id": number, "url": "/v1/completions", "body": body_of(number)}), file=file)
        output.touch()
        command = [*TREADLE, "batch", "-m", str(model), "-i", str(requests), "-o", str(output), *WORKER_FLAGS]
        runs = [run_until(command, output, share * count) for share in (0.1, 0.2, 0.3, 1)]

        with output.open() as file:
            results = Counter((result["custom_id"], result["error"] is None) for result in map(json.loads, file))
        assert results == Counter((number, True) for number in range(count))
        print(f"After three kills, each of {count:,} lines is answered once")
        for _, lines, resident_bytes in (runs[-1][(len(runs[-1]) - 1) * fifth // 5] for fifth in range(1, 6)):
            print(f"At line {lines:,}: {resident_bytes / 2**20:.0f} MiB resident")
        batch_rate = sum(run[-1][1] - run[0][1] for run in runs) / sum(run[-1][0] - run[0][0] for run in runs)
        print(f"The batch: {batch_rate:,.0f} lines a second", flush=True)
        with serving("-m", model, *WORKER_FLAGS) as server:
            http_rate = asyncio.run(lines_a_second_over_http(server.url, arguments.http_lines or count))
    print(f"Over HTTP: {http_rate:,.0f} lines a second. The batch is {batch_rate / http_rate:.2f} times as fast")


if __name__ == "__main__":
    main()
