"""Treadle as users install it: built from the files that git tracks, and run from somewhere else."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import metadata
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.examples import example_program, write_example_files
from tests.support.models import write_tiny_model
from tests.support.server import serving

ROOT = Path(__file__).resolve().parents[1]

pytestmark = [pytest.mark.tier2, pytest.mark.timeout(900)]  # Building fetches setuptools.


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m."]):
        call("git", *command, cwd=copy)
    return copy


def assert_serves_once_installed(requirement, folder, monkeypatch):
    """In a new environment, which borrows the dependencies of this one but not its editable Treadle."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env" / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    [packages] = (folder / "env" / "lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(folder)
    assert call(python, "-c", "import treadle; print(treadle.__file__)").startswith(str(packages))
    with serving("-m", write_tiny_model(folder / "tiny.gguf"), command=[python.with_name("treadle")]) as server:
        reply = server.ask("/v1/completions", {"prompt": "one two", "max_tokens": 5, "ignore_eos": True})
        page = server.request("GET", "/", headers={"Accept": "text/html"})
        assert page.raw == (ROOT / "daemon/console/static/index.html").read_bytes()
        static = ROOT / "daemon/console/static"
        for file in [*static.rglob("*js"), *static.rglob("LICENSE*")]:
            assert server.get(f"/console/static/{file.relative_to(static)}").raw == file.read_bytes()
    assert reply["usage"]["completion_tokens"] == 5


def test_a_wheel_built_from_the_sdist_holds_every_source_file_serves_and_runs_the_manuals_examples(
    checkout, tmp_path, monkeypatch
):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, checkout)
    [wheel] = tmp_path.glob("*.whl")
    sources = call("git", "ls-files", "daemon", "workers", "kernels", cwd=checkout).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        assert {f"treadle/{name}" for name in sources} - set(archive.namelist()) == set()
    assert_serves_once_installed(wheel, tmp_path, monkeypatch)
    write_example_files(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    assert "Ada 36" in call(tmp_path / "env" / "bin" / "python", "-c", example_program("python.md"))
    assert "item='tea' count=2" in call(tmp_path / "env" / "bin" / "python", "-c", example_program("classification.md"))


def test_an_install_from_a_git_url_serves(checkout, tmp_path, monkeypatch):
    assert_serves_once_installed(f"git+file://{checkout}", tmp_path, monkeypatch)


def test_the_promised_pythons_end_where_rays_do():
    promised = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    classifiers = metadata("ray").get_all("Classifier")
    for version in promised.filter(f"3.{minor}" for minor in range(30)):
        assert f"Programming Language :: Python :: {version}" in classifiers
