"""Three nodes with caps on their memory serve a model that fits none of them, with the bits of one process.

python -m benchmarks.stage_memory MODEL.gguf --caps 1700 1900 2100

The nodes are network namespaces that cannot see the model's file. Each is in a memory cgroup of its own, under this
process's, so it needs root and a memory controller that allows that. Ray's own processes count towards a cap.
"""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tests.support.machines import Machine, main_sealed, start_cluster
from tests.support.server import Server, eventually, serving, starting

MIB = 1 << 20
FLAGS = ("-t", 1, "-c", 2048)


@contextmanager
def memory_cgroup(name: str, cap_bytes: int) -> Iterator[Path]:
    """A cgroup below this process's own, in either version. It must be empty again at the end."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_v1 = "memory" in groups
    folder = Path(f"/sys/fs/cgroup/memory{groups['memory']}" if is_v1 else f"/sys/fs/cgroup{groups['']}") / name
    folder.mkdir()
    try:
        (folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(cap_bytes))
        yield folder
    finally:
        eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def anonymous_bytes(cgroup: Path) -> int:
    counters = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    return int(counters.get("rss") or counters["anon"])


def answers(server: Server) -> list:
    def ask(user: int) -> list:
        body = {"prompt": list(range(3 + user, 40 + 20 * user)), "n_predict": 12, "seed": user, "n_probs": 5}
        return server.ask("/completion", body | {"ignore_eos": True})["completion_probabilities"]

    with ThreadPoolExecutor(4) as users:
        return list(users.map(ask, range(4)))


def measure(model: Path, cgroups: list[Path], folder: Path) -> int:
    head, *nodes = machines = [Machine(1 + index, folder) for index in range(1 + len(cgroups))]
    for node, cgroup in zip(nodes, cgroups, strict=True):
        node.mount(model.parent)
        node.treadle = ("sh", "-c", 'echo 0 > "$0/cgroup.procs" && exec "$@"', str(cgroup), *node.treadle)
    start_cluster(machines, head_has_workers=False)
    on_cluster = "-m", model, *FLAGS, "--ray-address", "auto"
    in_stages = "--pipeline-parallel-size", len(nodes)

    with starting(*on_cluster, command=head.command) as server:
        if server.process.wait(600) == 0 or "--pipeline-parallel-size" not in server.log:
            raise SystemExit(f"without stages, it should have been refused:\n{server.log}")
        print(f"Without stages: {server.log.splitlines()[-1]}\n")
    print(head.run("plan", *on_cluster, *in_stages))

    with serving(*on_cluster, *in_stages, command=head.command) as server:
        found = answers(server)
        [worker] = server.workers()
        print(
            f"| Node | Layers | Fetched, of {model.stat().st_size / MIB:.0f} MiB | Memory in use |\n|---|---|---|---|"
        )
        for stage, node, cgroup in zip(worker["stages"], nodes, cgroups, strict=True):
            fetched_bytes = sum(512 * path.stat().st_blocks for path in node.home.glob("cache/models-v1/*/*.gguf"))
            print(
                f"| {stage['node']} | {stage['layers']} | {fetched_bytes / MIB:.0f} MiB "
                f"| {anonymous_bytes(cgroup) / MIB:.0f} MiB |"
            )
    with serving("-m", model, *FLAGS, "--in-process") as server:
        is_same = answers(server) == found
    print(f"Tokens and logprobs equal one process's: {is_same}. Restarts: {worker['restarts']}.")
    return not is_same or worker["restarts"] > 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--caps", type=int, nargs="+", default=[1700, 1900, 2100], metavar="MIB")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the cgroups are removed
    with ExitStack() as stack:
        if not os.environ.get("CGROUPS"):  # They are made out here, and so outlast every process in them.
            names = (f"treadle-{os.getpid()}-{index}" for index in range(len(args.caps)))
            made = [
                stack.enter_context(memory_cgroup(name, cap * MIB)) for name, cap in zip(names, args.caps, strict=True)
            ]
            os.environ["CGROUPS"] = os.pathsep.join(map(str, made))
        cgroups = list(map(Path, os.environ["CGROUPS"].split(os.pathsep)))
        return main_sealed("benchmarks.stage_memory", partial(measure, args.model.resolve(), cgroups))


if __name__ == "__main__":
    sys.exit(main())
