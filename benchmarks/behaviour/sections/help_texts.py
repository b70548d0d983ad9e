"""The `help` section: what every command prints for --help."""

import re
from functools import partial

from benchmarks.behaviour.command import Invocation, Treadle, run_jobs


def record(treadle: Treadle) -> dict[str, list[str]]:
    """Each command's lines of help. Commands are found in their parent's help, so a new one is recorded too."""
    pages: dict[str, list[str]] = {}
    commands = ["treadle"]
    while commands:
        level = run_jobs({command: partial(_help_lines, treadle, command) for command in commands})
        pages |= level
        commands = [f"{command} {name}" for command, lines in level.items() for name in _subcommands(lines)]
    return pages


def _help_lines(treadle: Treadle, command: str) -> list[str]:
    """The lines without their boxes and padding, so that one longer flag does not change them all."""
    result = treadle.run(Invocation(f"{command.removeprefix('treadle')} --help", {"COLUMNS": "400"}))
    lines = [re.sub(r"[─╭╮╰╯│\s]+", " ", line).strip() for line in (result.stdout + result.stderr).splitlines()]
    return [*filter(None, lines), f"(exit status {result.returncode})"]


def _subcommands(lines: list[str]) -> list[str]:
    if "Commands" not in lines:
        return []
    return [line.split()[0] for line in lines[lines.index("Commands") + 1 : -1]]
