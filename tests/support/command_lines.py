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
    app = typer.Typer(add_completion=False)
    app.command(cls=ServeCommand)(serve.serve)
    return typer.main.get_command(app)


def options_of(line="", **variables):
    found = []

    async def keep(options):
        found.append(options)

    with patch.object(serve, "_serve_and_exit", keep), patch.dict("os.environ", variables):
        serve_command().main(shlex.split(line), standalone_mode=False)
    return found[0]


def complaint_about(line="", **variables):
    with pytest.raises(typer.TyperException) as caught:
        options_of(line, **variables)
    assert caught.value.exit_code == 2
    return caught.value.format_message()
