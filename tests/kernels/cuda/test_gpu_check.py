"""The command for a real GPU, rehearsed on the emulator."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from tests.support.cuda import sources_hash

COMMAND = [sys.executable, gpu_check.__file__]


def test_with_no_gpu_it_says_so_in_one_line():
    result = subprocess.run(COMMAND, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    [line] = (result.stdout + result.stderr).splitlines()
    assert line.startswith("There is no GPU to check: ")
    assert result.returncode == 1


@pytest.mark.tier2
def test_every_stage_runs_and_is_reported_without_the_daemons_dependencies(tmp_path):
    for name in (
        "ray",
        "cffi",
        "aiohttp",
        "msgpack",
        "msgspec",
        "pydantic",
        "psutil",
        "tokenizers",
        "llguidance",
        "huggingface_hub",
        "tests",
        "benchmarks",
    ):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\nshift 6\nexec "$@"\n')
    sanitizer.chmod(0o755)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*COMMAND, "--rehearse", "--report", "report.json"], cwd=tmp_path, env=environment, check=True)

    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["sources_hash"]) == (1, sources_hash())
    assert report["passed"] and report["is_rehearsal"]
    assert list(report["stages"]) == ["contract", "memcheck", "racecheck", "graphs", "timings"]
    for name in ("one_stream", "many_streams", "prompt", "torch_bf16_one_stream", "torch_bf16_many_streams"):
        assert f"{name}_tokens_per_second" in report["timings"]
    assert {"Q4_K_weight_bytes_per_second", "experts_1_rows_layers_per_second"} <= report["timings"].keys()


@pytest.mark.parametrize(
    ("command", "limit_seconds", "status"),
    [(["false"], 60, "failed"), (["sh", "-c", "sleep 600; :"], 0, "timed out"), (["no-such-tool"], 60, "skipped")],
)
def test_a_stage_that_does_not_pass_says_why(command, limit_seconds, status):
    assert gpu_check.run_stage(command, limit_seconds, dict(os.environ))["status"] == status


def test_the_stages_limits_add_up_to_less_than_ten_minutes():
    assert sum(seconds for _, seconds in gpu_check.stages(rehearse=False).values()) < 580
