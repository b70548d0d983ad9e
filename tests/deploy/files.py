"""The files of deploy/, and what the product makes of the commands in them."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from unittest.mock import patch

import typer
import yaml

from tests.support.command_lines import settings_of
from treadle.daemon.cli.commands.cluster import cluster_commands

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
STOP_MARGIN_SECONDS = 10  # what docs/operations.md asks of a supervisor, beyond the drain


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def stages():
    """Each stage of the Dockerfile as its instructions, those of the stages below it first."""
    from dockerfile_parse import DockerfileParser  # which the first tier lacks, and it imports this module too

    found = {}
    with (DEPLOY / "docker/Dockerfile").open("rb") as file:
        structure = DockerfileParser(fileobj=file).structure
    steps = []
    for step in structure:
        if step["instruction"] == "FROM":
            base, _, name = step["value"].split()
            assert base == "${BASE}" or base in found
            steps = found[name] = [*found.get(base, [])]
        elif step["instruction"] != "COMMENT":
            steps.append((step["instruction"], step["value"]))
    return found


def image(target="cpu"):
    """The last value of each instruction, with ENV as a dict of them all."""
    steps = stages()[target]
    variables = dict(word.split("=", 1) for name, value in steps if name == "ENV" for word in shlex.split(value))
    return {name: json.loads(value) if value[0] == "[" else value for name, value in steps} | {"ENV": variables}


def serve_options(words, variables=()):
    """The sample config stands in for the one that the command names."""
    assert words[0] == "serve"
    line = shlex.join(words[1:])
    for path in ("/etc/treadle/treadle.toml", "/etc/treadle.toml"):
        line = line.replace(path, shlex.quote(str(DEPLOY / "treadle.toml")))
    with patch.dict(os.environ):
        return settings_of(line, **{name: value for name, value in dict(variables).items() if "TREADLE_" in name})


def cluster_flags(words):
    assert words[0] == "cluster"
    command = typer.main.get_command(cluster_commands()).commands[words[1]]
    return command.make_context(words[1], list(words[2:])).params
