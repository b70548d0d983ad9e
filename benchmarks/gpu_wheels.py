"""Gathers what `make gpu-check` needs on a machine with no network: make gpu-wheels [ARGS="--python 3.12"]

It fills .gpu-wheels/ with the locked versions of the packages, and with this checkout's compiled CPU kernels. Copy the
checkout with that folder. The other machine needs NumPy, and CuPy with NVRTC, unless --with-cupy is given.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import zipfile
from hashlib import sha256
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".gpu-wheels"
CPU_SOURCES = ROOT / "kernels" / "cpu"
BUILT_LIBRARY = CPU_SOURCES / "_native.abi3.so"
# What a worker and the check's tests import. The daemon's packages, such as Ray, are not among them.
PACKAGES = (
    *("cffi", "gguf", "google-re2", "llguidance", "msgpack", "msgspec"),
    *("protobuf", "psutil", "pytest", "sentencepiece", "tokenizers"),
)


def platform_tags() -> list[str]:
    """The tags of the wheels that this machine's C library runs. pip takes only the very tags that it is given."""
    newest = int(platform.libc_ver()[1].split(".")[1])
    names = "manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, newest + 1))
    return [f"{name}_{platform.machine()}" for name in names]


def carried_library(folder: Path) -> Path:
    """Where the CPU kernels lie in the folder. The name has a hash of their sources, so a stale one is not found."""
    digest = sha256()
    for path in sorted(CPU_SOURCES.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    return folder / f"cpu-kernels-{digest.hexdigest()[:16]}.so"


def gather(folder: Path, python_version: str, with_cupy: bool) -> None:
    if not BUILT_LIBRARY.exists():
        sys.exit("The CPU kernels are not built: run make install")
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in [*folder.glob("*.whl"), *folder.glob("cpu-kernels-*.so")]:
        earlier.unlink()
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    command += [f"--python-version={python_version}", f"--constraint={ROOT / 'requirements' / 'dev.txt'}"]
    command += [f"--platform={tag}" for tag in platform_tags()]
    command += [*PACKAGES, *([f"--requirement={ROOT / 'requirements' / 'cuda.txt'}"] if with_cupy else [])]
    if subprocess.run(command).returncode:
        sys.exit("pip could not download the wheels")
    if not with_cupy:  # That machine's CuPy and torch were installed for its own NumPy.
        for wheel in folder.glob("numpy-*.whl"):
            wheel.unlink()
    shutil.copy(BUILT_LIBRARY, carried_library(folder))
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    print(f"{folder} has {len(list(folder.glob('*.whl')))} wheels for Python {python_version}, in {megabytes:.0f} MB")


def unpack(folder: Path, site: Path) -> None:
    """Make `site` a folder from which the wheels' packages can be imported. That needs no pip."""
    shutil.rmtree(site, ignore_errors=True)
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    this_python = f"{sys.version_info.major}.{sys.version_info.minor}"
    parser.add_argument("--python", default=this_python, metavar="VERSION", help="the other machine's")
    parser.add_argument("--with-cupy", action="store_true", help="also NumPy, CuPy and NVRTC, for CUDA 13")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    args = parser.parse_args()
    gather(args.folder, args.python, args.with_cupy)


if __name__ == "__main__":
    main()
