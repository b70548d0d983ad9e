"""`treadle.LLM` inside an actor of Ray Data."""

import subprocess
import sys

import pytest

import treadle
from tests.support.examples import example_program


@pytest.mark.tier2
def test_the_manuals_example_gets_the_answers_of_a_plain_call(tiny_file, tmp_path):
    (tmp_path / "model.gguf").symlink_to(tiny_file)
    command = [sys.executable, "-c", example_program("python.md", uses_ray=True)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    with treadle.LLM(tiny_file, threads=1) as llm:
        for prompt in ("The sea", "The sky"):
            [answer] = llm.generate(prompt, max_tokens=8, temperature=0)
            assert repr({"prompt": prompt, "answer": answer.text}) in result.stdout
