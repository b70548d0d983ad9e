"""The folder of tiny model files that recordings share."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


def ensure_models(folder: Path) -> Path:
    """Write the models unless the folder exists, and return its absolute path.

    A child process writes them, because the tests' helpers import `treadle` and the recorder must not.
    """
    folder = folder.resolve()
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        command = [sys.executable, "-m", "benchmarks.behaviour.write_models", str(unfinished)]
        subprocess.run(command, cwd=REPOSITORY, check=True)
        unfinished.rename(folder)
    return folder


def model_digests(folder: Path) -> dict[str, str]:
    """Each file's SHA-256. Recordings of different files cannot be compared."""
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(folder.glob("*.gguf"))}
