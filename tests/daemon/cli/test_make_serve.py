"""`make serve` has a default model, which gives way to any that is named."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command_lines import settings_of

ROOT = Path(__file__).parents[3]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
REPORTER = f"#!{sys.executable} -S\nimport json, os, sys\nprint(json.dumps([sys.argv[2:], dict(os.environ)]))\n"


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ("", {}, (None, SMOL)),
        ("-t 1", {}, (None, SMOL)),
        ("-t 1 -m mine.gguf", {}, ("mine.gguf", None)),
        ("--hf-repo=a/b", {}, (None, "a/b")),
        ("--config FOLDER/c.toml", {}, ("/mine.gguf", None)),
        ("-t 1", {"TREADLE_MODEL": "mine.gguf"}, ("mine.gguf", None)),
        ("-t 1", {"LLAMA_ARG_MODEL": "mine.gguf"}, ("mine.gguf", None)),
    ],
)
def test_the_model_that_is_served(tmp_path, arguments, variables, expected):
    (tmp_path / "c.toml").write_text("model = '/mine.gguf'")
    (tmp_path / "treadle").write_text(REPORTER)
    (tmp_path / "treadle").chmod(0o755)
    arguments = arguments.replace("FOLDER", str(tmp_path))
    command = ["make", "--silent", "--old-file=install", "serve", f"BIN={tmp_path}", f"ARGS={arguments}"]
    printed = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]} | variables)
    words, environment = json.loads(printed)
    settings = settings_of(shlex.join(words), **environment)
    assert (settings.model, settings.hf_repo) == expected
