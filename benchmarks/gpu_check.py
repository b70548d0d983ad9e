"""Everything that only a real GPU can show, in at most eight minutes: make gpu-check [ARGS=--resume]

It runs from a checkout, with no network. docs/cuda.md says what it needs, and gpu_wheels.py gathers that.
"""

import argparse
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
REPORT_VERSION = 2
LIMIT_SECONDS = 470  # of a whole run
MAX_OUTPUT_CHARACTERS = 6000  # of a stage, in the report
PROCESS_BYTES = 1 << 30  # of GPU memory, which is enough for a process that compiles or runs small tests

WORKER_TESTS = "tests/workers/runtime/test_on_gpu.py"
# Under a sanitizer kernels are many times slower. Between them, these tests launch each kernel of the forward pass.
SANITIZED_SAMPLE = (
    "(three_shapes and (Q4_K or Q6_K or Q8_0)) or (embedding and Q8_0) or prepares_the_next or any_size or shape0 "
    "or any_routing or contract_blocks or gather or edits or 5003 or (common_chains and 0)"
)
# As `python -m`, but a stray package named tests or benchmarks, which some wheels install, cannot hide our folders.
RUN_MODULE = """
import os, runpy, sys, types
for name in ("tests", "benchmarks"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.abspath(name)]
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
DESCRIBE_GPU = """
import json, sys
try:
    from treadle.kernels.choose import open_gpu
    gpu = open_gpu(0)
    import cupy
except Exception as error:
    sys.exit(" ".join(str(error).split())[:300])
versions = {"cupy": cupy.__version__, "driver": cupy.cuda.runtime.driverGetVersion()}
print(json.dumps({"name": gpu.name, "architecture": gpu.architecture, "free_bytes": gpu.free_bytes(), **versions}))
"""

Result = dict[str, Any]  # a stage's status, seconds and output


class Stage(NamedTuple):
    """Commands that run at once, each in a process of its own, since a fault on a GPU spoils the rest of a process."""

    commands: list[list[str]]
    limit_seconds: float


def module_command(*arguments: str) -> list[str]:
    return [sys.executable, "-c", RUN_MODULE, *arguments]


def plan_phases(rehearse: bool, processes: int) -> list[dict[str, Stage]]:
    """The stages, by name. Those of one phase may run side by side, and the phases run in order."""

    def pytest(paths: list[str], selected: str = "", rehearsed: str = "", tool: str = "") -> list[list[str]]:
        selection = rehearsed if rehearse else selected
        command = module_command("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths, "-k", selection)
        # CuPy makes calls that it expects to fail.
        sanitizer = ["compute-sanitizer", "--error-exitcode", "99", "--report-api-errors", "no", "--tool", tool]
        return [[*sanitizer, *command] if tool else command]

    kernel_tests = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/kernels/test_contract_*.py"))
    kernel_tests += [f"tests/kernels/cuda/test_{name}.py" for name in ("matmul", "attention", "experts", "sampler")]
    engine_tests = [WORKER_TESTS, "tests/kernels/cuda/test_graphs.py", "tests/workers/engine/test_overlap.py"]
    one_kernel = "test_gather and shuffled"
    # A rehearsal takes two shares of a thousand, which are two variants.
    device, shares, taken = ("shuffled", 1000, 2) if rehearse else ("gpu", processes, processes)
    compiles = [module_command("benchmarks.gpu_compile", device, str(share), str(shares)) for share in range(taken)]
    return [
        {"compile": Stage(compiles, 120)},
        {
            "contract": Stage(pytest(kernel_tests, "", one_kernel), 200),
            "engine": Stage(pytest(engine_tests, "not each_architecture and not at_scale", "beside_a_grammar"), 200),
            "architectures": Stage(pytest([WORKER_TESTS], "each_architecture", "each_architecture and lfm2"), 200),
            "memcheck": Stage(pytest(kernel_tests, SANITIZED_SAMPLE, one_kernel, "memcheck"), 200),
            "racecheck": Stage(pytest(kernel_tests, SANITIZED_SAMPLE, one_kernel, "racecheck"), 200),
        },
        {"scale": Stage(pytest([WORKER_TESTS], "at_scale", "two_gibibytes"), 120)},
        {"timings": Stage([module_command("benchmarks.gpu_timings", *(["--rehearse"] if rehearse else []))], 200)},
    ]


def shortened(output: str) -> str:
    """The end of a stage's output, after any figures that came before it."""
    start, end = output[:-MAX_OUTPUT_CHARACTERS], output[-MAX_OUTPUT_CHARACTERS:]
    if start:
        cut_line, _, end = end.partition("\n")
        start += cut_line
    return "\n".join([*figure_lines(start), end.strip()])


def figure_lines(output: str) -> list[str]:
    """Timings come a figure to a line, so that those before a failure are kept."""
    return [line for line in output.splitlines() if line.startswith('{"')]


class StageRunner:
    """Runs stages until a deadline. Leaving its `with` block ends any that are still running."""

    def __init__(self, environment: dict[str, str], limit_seconds: float = LIMIT_SECONDS) -> None:
        self._environment = environment
        self._deadline = time.monotonic() + limit_seconds
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "StageRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self._deadline = 0
        self._kill(self._processes)

    def run(self, stage: Stage) -> Result:
        program = stage.commands[0][0]
        start = time.monotonic()
        if start >= self._deadline:
            return {"status": "skipped", "seconds": 0, "output": "the time for this run was up: use --resume"}
        if not shutil.which(program, path=self._environment.get("PATH")):
            return {"status": "skipped", "seconds": 0, "output": f"{program} is not on the PATH"}
        end = min(start + stage.limit_seconds, self._deadline)
        with tempfile.TemporaryFile("a+b") as log:
            options = {"cwd": ROOT, "env": self._environment, "stdout": log, "stderr": log, "process_group": 0}
            processes = [subprocess.Popen(command, **options) for command in stage.commands]
            self._processes += processes
            try:
                codes = [process.wait(max(0, end - time.monotonic())) for process in processes]
                status = "failed" if any(codes) else "passed"
            except subprocess.TimeoutExpired:
                self._kill(processes)
                status = "timed out"
            log.seek(0)
            output = log.read().decode(errors="replace")
        if program == "compute-sanitizer" and "Device not supported" in output:  # as in some sandboxes
            status, output = "unsupported", "compute-sanitizer does not support this device"
        return {"status": status, "seconds": round(time.monotonic() - start), "output": shortened(output)}

    @staticmethod
    def _kill(processes: list[subprocess.Popen[bytes]]) -> None:
        for process in processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # A sanitizer has the tests as its child.
                process.wait()


def run_phases(
    phases: list[dict[str, Stage]], environment: dict[str, str], at_once: int
) -> Iterator[tuple[str, Result]]:
    """Yield each stage's name and result as it ends, whatever became of the others."""
    with ThreadPoolExecutor(at_once) as threads, StageRunner(environment) as runner:
        for phase in phases:
            names = {threads.submit(runner.run, stage): name for name, stage in phase.items()}
            for finished in as_completed(names):
                yield names[finished], finished.result()


def prepare_environment(wheels: Path, rehearse: bool) -> dict[str, str]:
    """Return the stages' variables. If gpu_wheels.py has filled the folder `wheels`, they use what is in it."""
    # By its path, since a stray package named benchmarks could hide it from an import.
    gpu_wheels = runpy.run_path(str(ROOT / "benchmarks" / "gpu_wheels.py"))
    import_paths = [ROOT / "src", ROOT]
    environment = dict(os.environ)
    if any(wheels.glob("*.whl")):
        import_paths.append(ROOT / "build" / "gpu-site")
        gpu_wheels["unpack"](wheels, import_paths[-1])
        toolkit = import_paths[-1] / "nvidia" / "cu13"
        if toolkit.exists():  # CuPy looks for NVRTC's wheel only where pip would have installed it.
            library_paths = filter(None, [str(toolkit / "lib"), environment.get("LD_LIBRARY_PATH")])
            environment |= {"CUDA_PATH": str(toolkit), "LD_LIBRARY_PATH": os.pathsep.join(library_paths)}
    environment.setdefault("CUPY_CACHE_DIR", str(ROOT / "build" / "kernel-cache"))  # The home may not be writable.
    library = gpu_wheels["carried_library"](wheels)
    if library.exists():
        environment["TREADLE_CPU_LIBRARY"] = str(library)
    elif not gpu_wheels["BUILT_LIBRARY"].exists():
        print("The CPU kernels are missing or stale, so some stages will fail: run make install, or make gpu-wheels")
    return environment | {
        "PYTHONPATH": os.pathsep.join([*map(str, import_paths), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Whatever else is installed has no say.
        "PYTEST_ADDOPTS": "-W ignore::pytest.PytestConfigWarning",
        "TREADLE_TEST_DEVICES": "emulator" if rehearse else "gpu",
    }


def describe_gpu(environment: dict[str, str]) -> dict[str, Any]:
    """Ask in another process, so that this one holds none of the GPU's memory."""
    asked = subprocess.run([sys.executable, "-c", DESCRIBE_GPU], env=environment, capture_output=True, text=True)
    if asked.returncode:
        sys.exit(f"There is no GPU to check: {asked.stderr.strip().rpartition(os.linesep)[2]}")
    return json.loads(asked.stdout.splitlines()[-1])


def hash_sources() -> str:
    """Hash all the code that the check runs, to tell what a report is about."""
    digest = sha256()
    for folder in ("kernels", "workers", "tests", "benchmarks"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh", ".c", ".h"):
                digest.update(path.relative_to(ROOT).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def settled_stages(path: Path, report: dict[str, Any]) -> dict[str, Result]:
    """The stages that need not run again, from an earlier report about the same code and the same model of GPU."""
    try:
        earlier = json.loads(path.read_text())
        is_same = earlier["device"]["name"] == report["device"]["name"]
        is_same &= all(earlier[key] == report[key] for key in ("version", "sources_hash"))
    except (OSError, ValueError, KeyError, TypeError):
        is_same = False
    if not is_same:
        return {}
    return {name: result for name, result in earlier["stages"].items() if result["status"] == "passed"}


def summarise(results: dict[str, Result], names: list[str]) -> dict[str, Any]:
    """The report's verdict and figures."""
    statuses = {name: results.get(name, {}).get("status") for name in names}
    lines = figure_lines(results.get("timings", {}).get("output", ""))
    return {
        "timings": {key: value for line in lines for key, value in json.loads(line).items()},
        "unsupported": [name for name, status in statuses.items() if status == "unsupported"],
        "passed": all(status in ("passed", "unsupported") for status in statuses.values()),
    }


def main() -> None:
    names = [name for phase in plan_phases(False, 1) for name in phase]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.json")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="STAGE", help=" ".join(names))
    parser.add_argument("--resume", action="store_true", help="keep the stages that the report says have passed")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".gpu-wheels", help="the folder from make gpu-wheels")
    parser.add_argument("--rehearse", action="store_true", help="try this command on the emulator, at a toy size")
    args = parser.parse_args()

    environment = prepare_environment(args.wheels.resolve(), args.rehearse)
    device = {"name": "Emulated GPU", "free_bytes": 8 << 30} if args.rehearse else describe_gpu(environment)
    report = {
        "version": REPORT_VERSION,
        "sources_hash": hash_sources(),
        "device": device,
        "is_rehearsal": args.rehearse,
    }
    is_partial = args.resume or args.only != names
    results = report["stages"] = settled_stages(args.report, report) if is_partial else {}
    if args.resume and not results:
        print(f"{args.report} has no passed stage for this code and this GPU, so every stage will run")
    wanted = {name for name in args.only if not (args.resume and name in results)}
    if wanted and "compile" in args.only:
        wanted.add("compile")  # Another machine's cache is empty, and with a full one it takes seconds.
    processes = max(1, min(len(os.sched_getaffinity(0)), device["free_bytes"] // PROCESS_BYTES))
    phases = [
        {name: stage for name, stage in phase.items() if name in wanted}
        for phase in plan_phases(args.rehearse, processes)
    ]
    if is_partial:  # A stage that was too slow beside the others now has the whole run.
        phases = [
            {name: stage._replace(limit_seconds=LIMIT_SECONDS) for name, stage in phase.items()} for phase in phases
        ]

    args.report.parent.mkdir(parents=True, exist_ok=True)
    for name, result in run_phases(phases, environment, at_once=processes):
        results[name] = result
        print(f"{name:<14} {result['status']} in {result['seconds']} s", flush=True)
        if result["status"] != "passed" or name == "timings":
            print(result["output"], flush=True)
        args.report.write_text(json.dumps(report | summarise(results, names), indent=2) + "\n")
    print(f"The report is in {args.report}")
    sys.exit(0 if summarise(results, args.only)["passed"] else 1)


if __name__ == "__main__":
    main()
