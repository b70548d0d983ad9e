"""The command for a real GPU, rehearsed on the emulator."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from benchmarks import gpu_check, gpu_wheels

COMMAND = [sys.executable, gpu_check.__file__]


def test_with_no_gpu_it_says_so_in_one_line():
    result = subprocess.run(COMMAND, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    [line] = (result.stdout + result.stderr).splitlines()
    assert line.startswith("There is no GPU to check: ")
    assert result.returncode == 1


def modules_that_are_not_gathered():
    """The modules of Treadle's dependencies that a machine with no network would lack."""
    dependencies = tomllib.loads((gpu_check.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    missing = {re.match(r"[\w-]+", line)[0] for line in dependencies} - {"numpy", *gpu_wheels.PACKAGES}
    return [
        module
        for module, owners in packages_distributions().items()
        if module.isidentifier() and any(owner.lower().replace("_", "-") in missing for owner in owners)
    ]


@pytest.mark.tier2
def test_every_stage_runs_on_the_gathered_packages_and_a_failed_one_is_resumed(tmp_path):
    for name in (*modules_that_are_not_gathered(), "transformers", "tests", "benchmarks"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    # This sanitizer runs the tests under memcheck. Under racecheck it fails at first, and then refuses the device.
    sanitizer = tmp_path / "compute-sanitizer"
    refusal = tmp_path / "refusal"
    sanitizer.write_text(f'#!/bin/sh\n[ $6 = racecheck ] && cat {refusal} && exit 1\nshift 6\nexec "$@"\n')
    sanitizer.chmod(0o755)

    def check(racecheck_says):
        refusal.write_text(racecheck_says)
        command = [*COMMAND, "--rehearse", "--resume", "--report", "report.json", "--wheels", "."]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return result, json.loads((tmp_path / "report.json").read_text())

    result, report = check("a race")
    failed = {name: stage["output"] for name, stage in report["stages"].items() if stage["status"] != "passed"}
    assert (result.returncode, report["passed"], failed) == (1, False, {"racecheck": "a race"})
    assert len(report["stages"]) == 8

    result, report = check("Device not supported")
    assert [line.split()[0] for line in result.stdout.splitlines() if line.endswith(" s")] == ["compile", "racecheck"]
    assert (result.returncode, report["passed"], report["unsupported"]) == (0, True, ["racecheck"])
    assert (report["version"], report["is_rehearsal"]) == (2, True)
    for name in ("1_streams_after_3_tokens", "2_streams_after_5_tokens", "prompt_tokens", "Q4_K_weight_bytes"):
        assert f"{name}_per_second" in report["timings"]
    assert {"torch_bf16_2_streams_tokens_per_second", "experts_1_rows_layers_per_second"} <= report["timings"].keys()


@pytest.mark.parametrize(
    ("command", "stage_seconds", "run_seconds", "status"),
    [
        (["false"], 60, 60, "failed"),
        (["sh", "-c", "sleep 600; :"], 0, 60, "timed out"),
        (["no-such-tool"], 60, 60, "skipped"),
        (["true"], 60, 0, "skipped"),
    ],
)
def test_a_stage_that_does_not_pass_says_why_and_fails_the_check(command, stage_seconds, run_seconds, status):
    with gpu_check.StageRunner(dict(os.environ), run_seconds) as runner:
        result = runner.run(gpu_check.Stage([command, ["true"]], stage_seconds))
    assert result["status"] == status
    assert not gpu_check.summarise({"stage": result}, ["stage"])["passed"]


def test_a_report_about_other_code_is_not_resumed(tmp_path):
    stages = {"contract": {"status": "passed"}, "scale": {"status": "timed out"}}
    report = {"version": 2, "sources_hash": "a", "device": {"name": "H100"}, "stages": stages}
    path = tmp_path / "report.json"
    path.write_text(json.dumps(report))
    assert list(gpu_check.settled_stages(path, report)) == ["contract"]
    assert gpu_check.settled_stages(path, report | {"sources_hash": "b"}) == {}
