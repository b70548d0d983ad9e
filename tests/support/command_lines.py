"""What `treadle serve` makes of a command line, without starting anything."""

import shlex
from functools import cache
from unittest.mock import patch

import pytest
import typer

from treadle.daemon.cli.commands import serve
from treadle.daemon.cli.serve_command import ServeCommand


@cache
def serve_command():
    """`treadle serve` as a command of its own."""
    app = typer.Typer(add_completion=False)
    app.command(cls=ServeCommand)(serve.serve)
    return typer.main.get_command(app)


def settings_of(line="", **variables):
    """The `ServeSettings` of a command line, with these variables set."""
    found = []

    async def keep(settings, catalogue):
        found.append(settings)

    with patch.object(serve, "_serve_and_exit", keep), patch.dict("os.environ", variables):
        serve_command().main(shlex.split(line), standalone_mode=False)
    return found[0]


def refusal_of(line="", **variables):
    """The message with which a command line is refused. Its exit status must be 2."""
    with pytest.raises(typer.TyperException) as caught:
        settings_of(line, **variables)
    assert caught.value.exit_code == 2
    return caught.value.format_message()
