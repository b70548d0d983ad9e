"""Everything that only a real GPU can show, in under ten minutes: python benchmarks/gpu_check.py

It runs from a checkout, with nothing built or installed. docs/cuda.md says what it needs.
"""

import argparse
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMPORT_PATHS = [str(ROOT / "src"), str(ROOT)]
REPORT_VERSION = 1

CONTRACT = [f"tests/kernels/test_contract_{name}.py" for name in ("matmul", "attention", "logits", "architectures")]
KERNEL_TESTS = [*CONTRACT, *(f"tests/kernels/cuda/test_{name}.py" for name in ("matmul", "attention", "experts"))]
# Under a sanitizer kernels are many times slower. Between them, these tests launch every kernel.
SAMPLE = "Q4_K or Q8_0 or F16 or shape0 or splits_done_apart or gather or edits or 5003 or any_routing or normed_row"
REHEARSAL = "gather"
# As `python -m`, but a stray package named tests or benchmarks, which some wheels install, cannot hide our folders.
RUN_MODULE = """
import os, runpy, sys, types
for name in ("tests", "benchmarks"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.abspath(name)]
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def pytest_command(*arguments: str) -> list[str]:
    return [sys.executable, "-c", RUN_MODULE, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]


def stages(rehearse: bool) -> dict[str, tuple[list[str], int]]:
    """Each stage's command, and the seconds that it may take."""
    sample = pytest_command(*KERNEL_TESTS, "-k", SAMPLE)
    contract = pytest_command(*KERNEL_TESTS)
    graphs = pytest_command("tests/kernels/cuda/test_graphs.py")
    if rehearse:
        contract = sample = pytest_command(*KERNEL_TESTS, "-k", REHEARSAL)
    # CuPy makes calls that it expects to fail.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "99", "--report-api-errors", "no", "--tool"]
    timings = [sys.executable, "-c", RUN_MODULE, "benchmarks.gpu_timings"]
    if rehearse:
        timings.append("--rehearse")
    return {
        "contract": (contract, 150),
        "memcheck": ([*sanitizer, "memcheck", *sample], 100),
        "racecheck": ([*sanitizer, "racecheck", *sample], 140),
        "graphs": (graphs, 40),
        "timings": (timings, 140),
    }


def run_stage(command: list[str], limit_seconds: int, environment: dict[str, str]) -> dict[str, object]:
    """Run a stage in a process of its own, since a fault on a GPU spoils all that its process does afterwards."""
    if not shutil.which(command[0]):
        return {"status": "skipped", "seconds": 0, "output": f"{command[0]} is not on the PATH"}
    start = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, process_group=0, **pipes) as process:
        try:
            output = process.communicate(timeout=limit_seconds)[0]
            status = "failed" if process.returncode else "passed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(process.pid, signal.SIGKILL)  # A sanitizer has the tests as its child.
            if isinstance(error, KeyboardInterrupt):
                raise
            output = process.communicate()[0]
            status = "timed out"
    if command[0] == "compute-sanitizer" and "Device not supported" in output:  # as in some sandboxes
        return {"status": "skipped", "seconds": 0, "output": "compute-sanitizer does not support this device"}
    return {"status": status, "seconds": round(time.monotonic() - start), "output": output[-6000:].strip()}


def describe_gpu() -> dict[str, object]:
    try:
        import cupy

        from treadle.kernels.cuda.runtime.cupy_device import CupyDevice

        with closing(CupyDevice(0)) as gpu:
            versions = {"cupy": cupy.__version__, "driver": cupy.cuda.runtime.driverGetVersion()}
            return {"name": gpu.name, "architecture": gpu.architecture, "free_bytes": gpu.free_bytes(), **versions}
    except (ImportError, RuntimeError) as error:
        sys.exit(f"There is no GPU to check: {' '.join(str(error).split())[:200]}")


def hash_sources() -> str:
    """Load the test support by its path, since a stray package named tests could hide it from an import."""
    return runpy.run_path(str(ROOT / "tests" / "support" / "cuda.py"))["sources_hash"]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.json")
    parser.add_argument("--only", nargs="+", choices=stages(False), default=list(stages(False)))
    parser.add_argument("--rehearse", action="store_true", help="try this command on the emulator, at a toy size")
    args = parser.parse_args()

    sys.path[:0] = IMPORT_PATHS
    device = {"name": "Emulated GPU"} if args.rehearse else describe_gpu()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*IMPORT_PATHS, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Whatever else is installed has no say.
        "PYTEST_ADDOPTS": "-W ignore::pytest.PytestConfigWarning",
        "TREADLE_TEST_DEVICES": "emulator" if args.rehearse else "gpu",
    }
    results: dict[str, dict[str, object]] = {}
    report = {"version": REPORT_VERSION, "sources_hash": hash_sources(), "device": device, "stages": results}
    report |= {"is_rehearsal": args.rehearse, "timings": {}}
    args.report.parent.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        result = results[name] = run_stage(*stages(args.rehearse)[name], environment)
        print(f"{name:<10} {result['status']} in {result['seconds']} s", flush=True)
        if result["status"] != "passed" or name == "timings":
            print(result["output"], flush=True)
        if name == "timings":  # A figure a line, so that those before a failure are kept.
            lines = [line for line in str(result["output"]).splitlines() if line.startswith('{"')]
            report["timings"] = {key: value for line in lines for key, value in json.loads(line).items()}
        report["passed"] = [stage["status"] for stage in results.values()] == ["passed"] * len(stages(False))
        args.report.write_text(json.dumps(report, indent=2) + "\n")
    print(f"The report is in {args.report}")
    has_failed = any(stage["status"] not in ("passed", "skipped") for stage in results.values())
    sys.exit(1 if has_failed else 0)


if __name__ == "__main__":
    main()
