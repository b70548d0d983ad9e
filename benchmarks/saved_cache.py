"""What the saved KV cache gains, what it costs, and that faults change no answer.

    python -m benchmarks.saved_cache restart MODEL.gguf    the first token of a long prompt, cold and after a restart
    python -m benchmarks.saved_cache steps MODEL.gguf      a decode step for 16 users, with saving and without
    python -m benchmarks.saved_cache faults MODEL.gguf     kills in mid-write, flipped bytes and a full disk

The cache goes in a new folder under --folder. `faults` fills that disk only with --fill-disk, so give it a small one.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from benchmarks.pairs import LEAST_PAIRS
from tests.support.engines import run, start_engine
from tests.support.page_store import TieredEngine, entry_files, flip_byte
from tests.support.server import Server, eventually, serving
from treadle.workers.page_store.disk_store import FOLDER_NAME
from treadle.workers.protocol.page_store import StoreCommand
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

USERS = 16
CONTEXT_TOKENS = 128
ROUND_STEPS = 48  # in which each user fills three pages
FAULT_PROMPT_TOKENS = 200


def random_tokens(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(5, 205), k=length)


def complete(server: Server, prompt: list[int], **fields: object) -> tuple[float, list[object], int]:
    """Return the seconds to the first token, the answer's tokens with their logprobs, and the cached tokens."""
    body = {"prompt": prompt, "n_predict": 8, "seed": 1, "n_probs": 5, "ignore_eos": True} | fields
    started_at = time.perf_counter()
    with server.stream("/completion", body) as stream:
        events = [next(stream)]
        seconds = time.perf_counter() - started_at
        events += stream
    bits = [token for event in events[:-1] for token in event["completion_probabilities"]]
    return seconds, bits, events[-1]["timings"]["cache_n"]


def measure_restart(args: argparse.Namespace, folder: Path) -> None:
    prompt = random_tokens(args.prompt_tokens, 0)
    flags = "-m", args.model, "-t", args.threads, "--workers", 1, "-c", len(prompt) + 64, "--kv-cache-dir", folder
    with serving(*flags) as server:
        cold_seconds, expected, _ = complete(server, prompt)
        server.stop()
    size_bytes = sum(path.stat().st_size for path in entry_files(folder))
    print(f"cold: {cold_seconds:.2f} s to the first token of {len(prompt)}; {size_bytes / 1e6:.0f} MB saved")
    for source in ("the file cache", "the disk"):
        with serving(*flags) as server:
            if source == "the disk":
                drop_from_file_cache(folder)
            seconds, bits, cached_tokens = complete(server, prompt)
        if bits != expected:
            sys.exit("the answer differs after the restart")
        print(
            f"from {source}: {seconds:.3f} s, {cold_seconds / seconds:.0f}x sooner, {cached_tokens} cached, same bits"
        )


def drop_from_file_cache(folder: Path) -> None:
    for path in entry_files(folder):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_steps(args: argparse.Namespace, folder: Path) -> None:
    """Alternate rounds on one engine. A round's figure is its mean step, since saving comes in bursts.

    Each round samples new tokens, and lasts until all their pages are written. The folder is small enough to evict.
    """
    request_tokens = CONTEXT_TOKENS + ROUND_STEPS + 16
    sizes = {"slots": USERS, "pool_tokens": 2 * USERS * request_tokens, "request_tokens": request_tokens}
    engine = start_engine(args.model, threads=args.threads, batch_tokens=256, speculation=False, **sizes)
    prompts = [tuple(random_tokens(CONTEXT_TOKENS + 1, user)) for user in range(USERS)]
    run(engine, *(EngineRequest(user, prompt, 0) for user, prompt in enumerate(prompts)))
    seeds = count()
    page_bytes = sum(copier.page_bytes for copier in engine.model.page_copiers())
    disk_bytes = 2 * USERS * request_tokens // 16 * page_bytes

    with closing(TieredEngine(engine, folder, disk_bytes=disk_bytes)) as worker:
        cache = engine.scheduler.cache
        observer = cache.observer

        def mean_step_ms(saves: bool) -> float:
            cache.observer = observer if saves else None
            started_at = time.perf_counter()
            for user, prompt in enumerate(prompts):
                sampling = SamplingParams(seed=next(seeds), temperature=2, ignore_eos=True)
                engine.submit(EngineRequest(user, prompt, ROUND_STEPS + 1, sampling))
            while engine.requests:
                worker.step() if saves else engine.step()
            if saves:
                worker.ask(StoreCommand("flush"))
            return 1e3 * (time.perf_counter() - started_at) / (ROUND_STEPS + 1)

        mean_step_ms(saves=True)  # which saves the prompts
        written_before = worker.status.written_bytes
        orders = [(True, False) if pair % 2 else (False, True) for pair in range(args.pairs)]
        pairs = [{saves: mean_step_ms(saves) for saves in order} for order in orders]
        written_bytes = worker.status.written_bytes - written_before
    saving, plain = (statistics.median(pair[saves] for pair in pairs) for saves in (True, False))
    ratios = [pair[True] / pair[False] for pair in pairs]
    print(
        f"medians of {args.pairs} pairs: {saving:.2f} ms a step with saving, {plain:.2f} without: {saving / plain:.3f}"
    )
    print(f"single pairs: {min(ratios):.3f} to {max(ratios):.3f}, median {statistics.median(ratios):.3f}")
    print(f"{written_bytes / args.pairs / 1e6:.1f} MB written in a round")


def check_faults(args: argparse.Namespace, folder: Path) -> None:
    """Every answer must equal that of the same prompt with `cache_prompt` false."""
    flags = "-m", args.model, "-t", args.threads, "--workers", 1, "-c", 2048, "--kv-cache-dir", folder
    prompt = random_tokens(FAULT_PROMPT_TOKENS, 0)
    salts = (str(number) for number in count())  # Under each, the prompt is new to the cache.
    with serving(*flags) as server:
        _, expected, _ = complete(server, prompt, cache_prompt=False)

        def check(salt: str) -> int:
            _, bits, cached_tokens = complete(server, prompt, cache_salt=salt)
            if bits != expected:
                sys.exit(f"the answer has changed, under the salt {salt}")
            return cached_tokens

        kills = mid_write_kills = resumed = 0
        with ThreadPoolExecutor(1) as client:
            while mid_write_kills < args.kills:
                salt = next(salts)
                answered = client.submit(check, salt)
                mid_write_kills += kill_while_writing(server, folder, skipped_files=1 + kills % 8)
                kills += 1
                server.ask("/workers/0/resume", {})
                resumed += max(answered.result(), check(salt)) > 0
        print(f"{kills} kills, {mid_write_kills} of them with a file half written; {resumed} resumed; same answers")

        rng = random.Random(0)
        salt = next(salts)
        for _ in range(args.flips):
            check(salt)
            server.ask("/workers/0/replace", {})
            for path in rng.sample(entry_files(folder)[: FAULT_PROMPT_TOKENS // 16], 2):
                flip_byte(path, rng.randrange(path.stat().st_size))
        check(salt)
        print(f"{2 * args.flips} flipped bytes, {metric(server, 'failed_reads')} files refused; same answers")

        if args.fill_disk:
            with suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
                for path in entry_files(folder):
                    path.unlink()
                while True:
                    filler.write(bytes(1 << 20))
            for _ in range(3):
                check(next(salts))
            failed_writes = eventually(lambda: metric(server, "failed_writes"))
            (folder / "filler").unlink()
            check(salt := next(salts))
            server.ask("/workers/0/replace", {})
            print(f"a full disk refused {failed_writes} pages; same answers; {check(salt)} cached once it had room")


def kill_while_writing(server: Server, folder: Path, skipped_files: int) -> bool:
    """Kill the worker once it has begun a file, after some whole ones. Return whether that file was left unfinished."""
    partial = folder / FOLDER_NAME / "partial"
    pid = server.workers()[0]["pid"]
    wanted_files = len(os.listdir(partial.parent)) + skipped_files  # noqa: PTH208
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and len(os.listdir(partial.parent)) < wanted_files:  # noqa: PTH208
        pass
    while time.monotonic() < deadline and not partial.exists():
        pass
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.workers()[0]["pid"] != pid)
    return partial.exists()


def metric(server: Server, name: str) -> int:
    lines = server.get("/metrics").raw.decode().splitlines()
    return next(int(float(line.split()[1])) for line in lines if line.startswith(f"treadle_kv_store_{name}_total"))


def main() -> None:
    cases = {"restart": measure_restart, "steps": measure_steps, "faults": check_faults}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("model", type=Path)
    parser.add_argument("--folder", type=Path, help="on the disk to try")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=8000, help="for restart")
    parser.add_argument("--pairs", type=int, default=LEAST_PAIRS, help="of rounds, for steps")
    parser.add_argument("--kills", type=int, default=100, help="for faults")
    parser.add_argument("--flips", type=int, default=10, help="rounds of them, for faults")
    parser.add_argument("--fill-disk", action="store_true", help="for faults")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        cases[args.case](args, Path(folder))


if __name__ == "__main__":
    main()
