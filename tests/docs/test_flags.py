"""The manual's flags agree with each command's `--help`.

A table of flags is one with the column Flag. The other servers' flags in migration.md have other headings, and are
held to the code by the tests of the settings.
"""

import io
import os
import re
import shlex
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.docs.pages import DOCS, PAGES, code_spans, page_name, prose, section, shell_blocks, table_rows
from treadle.daemon.cli.app import run

SAMPLING_FLAGS = "sampling.md#flags-and-other-names"
ROPE_FLAGS = "rope.md#settings"
SERVE_FLAGS = (
    "serve.md",
    SAMPLING_FLAGS,
    ROPE_FLAGS,
    "rope.md#context-shift",
    "speculation.md#flags",
    "adapters.md#flags",
    "images.md#flags",
    "several-models.md#list-your-models",
)
# Where a reader looks for the flags of each command.
SECTIONS = {
    "serve": SERVE_FLAGS,
    "chat": ("console.md#treadle-chat", SAMPLING_FLAGS, ROPE_FLAGS),
    "batch": ("batch.md#flags", *SERVE_FLAGS),
    "pull": ("several-models.md#manage-downloads",),
    "list": ("several-models.md#manage-downloads",),
    "rm": ("several-models.md#manage-downloads",),
    "usage": ("usage.md#see-who-used-what",),
    "keys": ("usage.md#give-somebody-a-key",),
    "bench": ("bench.md",),
    "inspect": ("models.md#inspecting-a-file",),
    "plan": ("memory.md#treadle-plan", *SERVE_FLAGS),
    "rope": ("rope.md#treadle-rope", ROPE_FLAGS),
    "perplexity": ("rope.md#treadle-perplexity", ROPE_FLAGS),
    "doctor": ("memory.md#treadle-doctor",),
    "cluster": ("cluster.md#setting-up",),
}
HELP_FLAGS = {"-h", "--help"}  # every command has them, and getting-started.md says so once

FLAG = r"(?<![\w[-])--?[a-zA-Z][\w-]*"


@cache
def help_text(*command: str) -> str:
    with (
        patch.dict(os.environ, COLUMNS="400"),  # so that no line is wrapped
        patch.object(sys, "argv", ["treadle", *command, "--help"]),
        redirect_stdout(io.StringIO()) as captured,
    ):
        assert run() == 0
    output = captured.getvalue()
    return re.sub(r"\x1b\[[\d;]*m", "", output)


def subcommands(*command: str) -> list[str]:
    _, _, listing = help_text(*command).partition("─ Commands ─")
    return re.findall(r"^│ (\w+)", listing, re.MULTILINE)


def real_flags(*command: str) -> set[str]:
    """Every spelling in the command's help, and in that of its subcommands."""
    spellings = re.findall(r"^│[ *]+((?:--?[a-zA-Z][\w,-]* +)+)", help_text(*command), re.MULTILINE)
    flags = set(re.findall(FLAG, " ".join(spellings)))
    for name in subcommands(*command):
        flags |= real_flags(*command, name)
    return flags


def mentioned_flags(text: str) -> set[str]:
    return set(re.findall(FLAG, " ".join(code_spans(text))))


def tabled_flags(text: str) -> set[str]:
    return {flag for row in table_rows(text) for flag in mentioned_flags(row.get("Flag", ""))}


def example_commands(page: Path) -> list[list[str]]:
    """The words after `treadle` in each example, without any that `--` passes on to another command."""
    shell = "\n".join(shell_blocks(page)).replace("\\\n", " ")
    lines = re.findall(r"(?:^|^\$ |\| )(?:\w+=\S+ )*treadle (\w.*)$", shell, re.MULTILINE)
    return [shlex.split(line.partition(" -- ")[0], comments=True) for line in lines]


def test_every_command_has_a_section() -> None:
    assert set(subcommands()) == SECTIONS.keys()


def test_the_flags_of_treadle_itself_are_documented() -> None:
    own_flags = set(re.findall(FLAG, help_text().partition("─ Commands ─")[0]))
    assert HELP_FLAGS <= own_flags <= mentioned_flags(section("getting-started.md"))


@pytest.mark.parametrize("command", SECTIONS)
def test_every_flag_of_a_command_is_documented(command: str) -> None:
    flags = real_flags(command)
    assert flags >= HELP_FLAGS
    documented = mentioned_flags("\n".join(map(section, SECTIONS[command])))
    assert flags - documented - HELP_FLAGS == set()


@pytest.mark.parametrize("command", SECTIONS)
def test_a_commands_tables_hold_only_flags_that_it_has(command: str) -> None:
    assert tabled_flags("\n".join(map(section, SECTIONS[command]))) - real_flags(command) == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_flag_in_a_table_exists(page: Path) -> None:
    assert tabled_flags(prose(page)) - real_flags() == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_examples_use_only_flags_that_their_command_has(page: Path) -> None:
    # The migration page shows that llama-server's own flags are accepted too.
    peer_flags = {"-fa", "--jinja"} if page == DOCS / "migration.md" else set()
    for command, *arguments in example_commands(page):
        used = {word for word in arguments if re.fullmatch(FLAG, word)}
        assert used - real_flags(command) - peer_flags == set(), f"treadle {command}"
