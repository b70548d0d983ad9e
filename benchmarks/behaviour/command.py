"""Runs the `treadle` command of one source tree, to its end or as a server."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.behaviour.client import Client

TIMEOUT_SECONDS = 120
PROCESSES_AT_ONCE = 2
# No Ray, and sizes that do not depend on the machine.
SMALL_SERVER = "--in-process -t 1 -np 8 -c 8192"
# Nothing is downloaded, no GPU is used, and help is laid out alike on any terminal.
FIXED_VARIABLES = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "200", "OPENBLAS_NUM_THREADS": "1"}
INHERITED_VARIABLES = ("PATH", "HOME", "LD_LIBRARY_PATH", "TREADLE_CPU_LIBRARY")


@dataclass(frozen=True)
class Invocation:
    """A command line, with the variables that it is given and the files in its working folder.

    The models are in that folder too, so every path can be relative and reads the same in any recording.
    """

    arguments: str
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)


class StartError(Exception):
    """A server ended, or took too long, before it was ready."""


@dataclass(frozen=True)
class RunningServer:
    client: Client
    folder: Path

    def log(self) -> str:
        """What it has written so far, without the lines of progress, whose number depends on timing."""
        text = (self.folder / "log").read_text(errors="replace").replace(str(self.folder), "<folder>")
        return re.sub(r"(?m)^.*Loading .*: \d+%.*\n", "", text)


class Treadle:
    """The `treadle` command, importing the package from `tree`, or from wherever PYTHONPATH leads if that is None."""

    def __init__(self, models: Path, tree: Path | None = None) -> None:
        self.models = models
        self._command = shutil.which("treadle", path=Path(sys.executable).parent) or "treadle"
        import_paths = [tree / "src"] if tree else os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._variables = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        self._variables |= FIXED_VARIABLES
        self._variables["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in import_paths if path)

    def package_folder(self) -> str:
        """Where the command finds its package."""
        script = "import treadle; print(treadle.__path__[0])"
        return subprocess.check_output([sys.executable, "-P", "-c", script], env=self._variables, text=True).strip()

    def run(self, invocation: Invocation) -> subprocess.CompletedProcess[str]:
        """Run a command to its end."""
        with self._working_folder(invocation) as (folder, options):
            command = [self._command, *shlex.split(invocation.arguments)]
            result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)
        result.stdout = result.stdout.replace(str(folder), "<folder>")
        result.stderr = result.stderr.replace(str(folder), "<folder>")
        return result

    @contextmanager
    def serve(self, invocation: Invocation) -> Iterator[RunningServer]:
        """Run `treadle serve` with these flags on a free loopback port, for as long as the block lasts."""
        with self._working_folder(invocation) as (folder, options), (folder / "log").open("wb") as log:
            command = [self._command, "serve", "--port", "0", *shlex.split(invocation.arguments)]
            process = subprocess.Popen(command, stdout=log, stderr=log, **options)
            try:
                port = _wait_for_port(process, folder / "log")
                with Client(port, {str(folder): "<folder>", str(self.models): "<models>"}) as client:
                    yield RunningServer(client, folder)
            finally:
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()

    @contextmanager
    def _working_folder(self, invocation: Invocation) -> Iterator[tuple[Path, dict[str, Any]]]:
        """A fresh folder, and the `subprocess` options that run a command in it."""
        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:  # short, for Ray's sockets
            folder = Path(name)
            for model in self.models.glob("*.gguf"):
                (folder / model.name).symlink_to(model)
            for path, text in invocation.files.items():
                (folder / path).parent.mkdir(exist_ok=True)
                (folder / path).write_text(text)
            caches = {"TMPDIR": name, "TREADLE_CACHE": f"{name}/cache", "HF_HOME": f"{name}/hub"}
            caches["XDG_STATE_HOME"] = f"{name}/state"  # where usage is kept
            variables = self._variables | caches | dict(invocation.variables)
            yield folder, {"cwd": folder, "env": variables, "stdin": subprocess.DEVNULL}


def _wait_for_port(process: subprocess.Popen[bytes], log: Path) -> int:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if ready := re.search(r"Serving on http://127\.0\.0\.1:(\d+)\D", log.read_text(errors="replace")):
            return int(ready[1])
        time.sleep(0.02)
    raise StartError(f"{shlex.join(process.args)} did not start:\n{log.read_text(errors='replace')}")


def run_jobs(jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Each job's result, by its name. A job runs one process at a time, and a few jobs run at once."""
    with ThreadPoolExecutor(PROCESSES_AT_ONCE) as pool:
        futures = {name: pool.submit(job) for name, job in jobs.items()}
        return {name: future.result() for name, future in futures.items()}


def run_case_groups(jobs: Mapping[str, Callable[[], Mapping[str, Any]]]) -> dict[str, Any]:
    """Run jobs that each return many cases, and put the job's name before the name of each."""
    groups = run_jobs(jobs)
    return {f"{group}: {case}": outcome for group, cases in groups.items() for case, outcome in cases.items()}
