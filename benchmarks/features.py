"""Time each feature beside llama-server: python -m benchmarks.features PROGRAMS MODEL.gguf [FEATURE ...]

PROGRAMS is the folder of llama.cpp's programs. One server runs at a time, and both get the same file, threads and
requests. The output is a Markdown table, in which a ratio above 1 means that Treadle is faster.

Times are medians. CPU times are means over the server's whole process tree, and are the figures to read on a busy
machine. The work is that of the last round, and is marked where the two servers did different work in any round.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import psutil

from benchmarks.feature_cases import CHAT_ROUTE, FEATURES, Case, Feature, chat_body, encoded_bodies, used_tokens
from benchmarks.peer_server import llama_server
from tests.support.server import TREADLE, serving
from treadle.workers.files.convert.checkpoint import (
    CONFIG_FILE,
    INDEX_FILE,
    SETTINGS_FILES,
    WEIGHTS_FILE,
    read_settings,
)

SIDES = ("treadle", "peer")
FEATURE_NAMES = (*FEATURES, "loading", "converting")
SLOTS = 8
CONTEXT_TOKENS = 16384  # llama-server divides these among its slots
LOADING_ROUNDS = 3
CONVERTING_ROUNDS = 3
SMALL_CHECKPOINT_LAYERS = 2


@dataclass
class Measurement:
    """One side's rounds of one case."""

    seconds: list[float] = field(default_factory=list)
    work: list[str] = field(default_factory=list)
    cpu_seconds: float = 0  # of all rounds together


Results = dict[tuple[str, str], dict[str, Measurement]]  # by feature and case, then by side


def descendants_cpu_seconds() -> float:
    """The CPU time of every process that this one has started, whether it has ended or not."""
    own = psutil.Process()
    total = own.cpu_times().children_user + own.cpu_times().children_system
    for process in own.children(recursive=True):
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


@contextmanager
def running(side: str, args: argparse.Namespace, model: Path, feature: Feature | None = None) -> Iterator[str]:
    """A ready server with the flags that the feature needs. Yields its URL."""
    flags = ["-m", model, "-t", args.threads, "-np", SLOTS, "-c", CONTEXT_TOKENS, *(feature.flags if feature else ())]
    if side == "treadle":
        with serving(*flags, *(["--in-process"] if args.in_process else [])) as server:
            yield server.url
    else:
        with llama_server(args.programs, *flags, "--jinja", *(feature.peer_flags if feature else ())) as url:
            yield url


def send(url: str, body: bytes) -> bytes:
    """The reply is not parsed here, so that the client's JSON is no part of the time."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{url} answered {error.code}: {error.read()[:500].decode(errors='replace')}") from None


def time_case(url: str, feature: Feature, case: Case, seed: int) -> Measurement:
    measurement, replies = Measurement(), []
    bodies = encoded_bodies(case, seed)
    cpu_before = descendants_cpu_seconds()
    for body in bodies:
        start = time.perf_counter()
        replies.append(send(url + feature.route, body))
        measurement.seconds.append(time.perf_counter() - start)
    measurement.cpu_seconds = descendants_cpu_seconds() - cpu_before
    measurement.work = [feature.count_work(json.loads(reply)) for reply in replies]
    return measurement


def time_routes(args: argparse.Namespace, results: Results) -> None:
    """Features that need the same flags share a server."""
    groups = defaultdict(list)
    for name, feature in FEATURES.items():
        if name in args.features:
            groups[feature.flags, feature.peer_flags].append(name)
    for names in groups.values():
        for side in args.sides:
            with running(side, args, args.model, FEATURES[names[0]]) as url:
                for name in names:
                    print(f"{side}: {name}", file=sys.stderr)
                    feature = FEATURES[name]
                    warm_up = feature.cases[0].make_body(Random(f"warm-up {name}"))
                    send(url + feature.route, json.dumps(warm_up).encode())
                    for case in feature.cases:
                        results[name, case.label][side] = time_case(url, feature, case, args.seed)


def time_loading(args: argparse.Namespace, results: Results) -> None:
    """From the command to the first token of a chat, with the file in the page cache."""
    for model in filter(None, (args.model, args.large_model)):
        print(f"loading {model.name}", file=sys.stderr)
        with model.open("rb") as stream:
            while stream.read(1 << 24):
                pass
        measurements = results["loading", model.name] = {side: Measurement() for side in args.sides}
        rng = Random(args.seed)
        for _ in range(LOADING_ROUNDS):
            body = json.dumps(chat_body(rng, max_tokens=1)).encode()
            for side, measurement in measurements.items():
                cpu_before, start = descendants_cpu_seconds(), time.perf_counter()
                with running(side, args, model) as url:
                    reply = send(url + CHAT_ROUTE, body)
                    measurement.seconds.append(time.perf_counter() - start)
                    measurement.cpu_seconds += descendants_cpu_seconds() - cpu_before
                measurement.work.append(used_tokens(json.loads(reply)))


def copy_first_layers(checkpoint: Path, target: Path, layers: int) -> None:
    """Write a checkpoint that has only the first layers of another, whose weights must be in one file."""
    for name in set(SETTINGS_FILES) - {INDEX_FILE}:
        if (checkpoint / name).exists():
            shutil.copyfile(checkpoint / name, target / name)
    (target / CONFIG_FILE).write_text(
        json.dumps(read_settings(checkpoint / CONFIG_FILE) | {"num_hidden_layers": layers})
    )

    with (checkpoint / WEIGHTS_FILE).open("rb") as stream:
        directory = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.read()
    directory.pop("__metadata__", None)
    kept_directory, kept_data = {}, bytearray()
    for name, entry in directory.items():
        if name.startswith("model.layers.") and int(name.split(".")[2]) >= layers:
            continue
        start, stop = entry["data_offsets"]
        kept_directory[name] = entry | {"data_offsets": [len(kept_data), len(kept_data) + stop - start]}
        kept_data += data[start:stop]
    header = json.dumps(kept_directory).encode()
    header += b" " * (-len(header) % 8)
    (target / WEIGHTS_FILE).write_bytes(len(header).to_bytes(8, "little") + header + kept_data)


def convert_once(side: str, args: argparse.Namespace, checkpoint: Path, measurement: Measurement) -> None:
    """Treadle converts on first use, and `rope` is the command that does least besides."""
    with tempfile.TemporaryDirectory() as folder:
        if side == "treadle":
            command = [*TREADLE, "rope", "-m", f"{checkpoint}:Q8_0", "--ctx", "1024"]
        else:
            command = [*args.peer_converter, checkpoint, "--outtype", "q8_0", "--outfile", f"{folder}/model.gguf"]
        cpu_before, start = descendants_cpu_seconds(), time.perf_counter()
        process = subprocess.run(command, env=os.environ | {"TREADLE_CACHE": folder}, capture_output=True, text=True)
        measurement.seconds.append(time.perf_counter() - start)
        measurement.cpu_seconds += descendants_cpu_seconds() - cpu_before
        if process.returncode:
            raise SystemExit(f"{side} did not convert {checkpoint}:\n{process.stderr[-2000:]}")
        (converted,) = Path(folder).rglob("*.gguf")
        measurement.work.append(f"{converted.stat().st_size / 1e6:.0f} MB")


def time_converting(args: argparse.Namespace, results: Results) -> None:
    sides = [side for side in args.sides if side == "treadle" or args.peer_converter]
    with tempfile.TemporaryDirectory() as small:
        copy_first_layers(args.checkpoint, Path(small), SMALL_CHECKPOINT_LAYERS)
        checkpoints = {f"{SMALL_CHECKPOINT_LAYERS} layers to Q8_0": Path(small), "all layers to Q8_0": args.checkpoint}
        for label, checkpoint in checkpoints.items():
            print(f"converting {label}", file=sys.stderr)
            measurements = results["converting", label] = {side: Measurement() for side in sides}
            for _ in range(CONVERTING_ROUNDS):
                for side, measurement in measurements.items():
                    convert_once(side, args, checkpoint, measurement)


def comparison_cells(seconds: dict[str, float]) -> list[str]:
    """Each side's milliseconds, and their ratio."""
    cells = [f"{1000 * seconds[side]:,.2f}" if side in seconds else "" for side in SIDES]
    has_ratio = seconds.get("treadle") and seconds.get("peer")
    return [*cells, f"{seconds['peer'] / seconds['treadle']:.2f}" if has_ratio else ""]


def work_cell(measurements: dict[str, Measurement]) -> str:
    rounds = list(zip(*(measurement.work for measurement in measurements.values()), strict=True))
    unequal = [work for work in rounds if len(set(work)) > 1]
    if unequal:
        return f"UNEQUAL in {len(unequal)} of {len(rounds)} rounds: {' against '.join(unequal[-1])}"
    return rounds[-1][0]


def print_table(results: Results) -> None:
    print("| Feature | Input | Work | Treadle, ms | Peer, ms | Ratio | Treadle, CPU ms | Peer, CPU ms | CPU ratio |")
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    for (name, label), sides in sorted(results.items(), key=lambda item: FEATURE_NAMES.index(item[0][0])):
        wall = {side: statistics.median(measurement.seconds) for side, measurement in sides.items()}
        cpu = {side: measurement.cpu_seconds / len(measurement.seconds) for side, measurement in sides.items()}
        cells = [name, label, work_cell(sides), *comparison_cells(wall), *comparison_cells(cpu)]
        print(f"| {' | '.join(cells)} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("model", type=Path, help="a chat model with ChatML's control tokens, such as SmolLM2")
    parser.add_argument("features", nargs="*", help=f"any of {', '.join(FEATURE_NAMES)}; by default, all")
    parser.add_argument("--large-model", type=Path, help="a second file for loading")
    parser.add_argument("--checkpoint", type=Path, help="a folder with model.safetensors, for converting")
    parser.add_argument("--peer-converter", type=shlex.split, help="such as 'venv/bin/python convert_hf_to_gguf.py'")
    parser.add_argument("--only", choices=SIDES, help="time one side alone")
    parser.add_argument("--in-process", action="store_true", help="run Treadle without Ray")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()

    if unknown := set(args.features) - set(FEATURE_NAMES):
        parser.error(f"{min(unknown)} is not one of {', '.join(FEATURE_NAMES)}")
    if "converting" in args.features and not args.checkpoint:
        parser.error("converting needs --checkpoint")
    args.features = args.features or FEATURE_NAMES
    args.sides = [args.only] if args.only else SIDES
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile its modules, as no user's does
    results: Results = defaultdict(dict)
    try:
        time_routes(args, results)
        if "loading" in args.features:
            time_loading(args, results)
        if "converting" in args.features and args.checkpoint:
            time_converting(args, results)
    finally:  # A failure late in the run does not lose what was measured before it.
        print_table({case: sides for case, sides in results.items() if has_rounds(sides)})


def has_rounds(sides: dict[str, Measurement]) -> bool:
    """Whether every side has run the same rounds, and at least one."""
    counts = {len(measurement.work) for measurement in sides.values()}
    return len(counts) == 1 and 0 not in counts


if __name__ == "__main__":
    main()
