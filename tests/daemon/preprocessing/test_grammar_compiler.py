"""What the daemon's compiler of grammars caches and logs."""

import json
import logging
import sys

import pytest

from treadle.daemon.fields.constraints import AnswerConstraint, GrammarSource
from treadle.daemon.preprocessing.grammars import ArgumentSchema, GrammarCompiler
from treadle.daemon.routing.router import UnavailableError

SET = {"type": "object", "properties": {"secret_name": {"type": "array", "uniqueItems": True}}}
CONSTRAINT = AnswerConstraint("json_schema", GrammarSource("json_schema", json.dumps(SET)))


def interpreter(folder, script):
    """A program to run in place of Python."""
    path = folder / "python"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("script", ["kill -KILL $$", "exit 1", None], ids=["killed", "fails to start", "cannot start"])
def test_a_failure_of_the_sandbox_is_not_held_against_the_schema(monkeypatch, tmp_path, script):
    compiler = GrammarCompiler()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", interpreter(tmp_path, script) if script else str(tmp_path / "absent"))
        with pytest.raises(UnavailableError, match="the sandbox for grammars failed"):
            compiler.compile(CONSTRAINT)
    assert "secret_name" in compiler.compile(CONSTRAINT)


def test_a_sandbox_that_is_killed_once_fails_no_request(monkeypatch, tmp_path):
    script = f'mkdir {tmp_path}/once && kill -KILL $$\nexec {sys.executable} "$@"'
    monkeypatch.setattr(sys, "executable", interpreter(tmp_path, script))
    assert "secret_name" in GrammarCompiler().compile(CONSTRAINT)


def test_a_loosened_schema_is_logged_once_and_without_the_users_words(caplog):
    compiler = GrammarCompiler()
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            compiler.compile(CONSTRAINT)
            compiler.compile_arguments({"it": ArgumentSchema(SET, False)}, None)
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["uniqueItems", "uniqueItems"]
    assert "secret_name" not in caplog.text
