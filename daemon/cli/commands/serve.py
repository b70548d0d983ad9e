"""`treadle serve`: run the daemon. Its flags are in `settings/flags/serve.py`, and `ServeCommand` reads them."""

import asyncio
import logging
import os
import sys
from typing import TYPE_CHECKING, NoReturn

import typer

from treadle.daemon.system.logs import logging_to_stderr
from treadle.daemon.tenants.access import OpenServerError
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings


def serve(context: typer.Context) -> None:
    """Serve a model over HTTP, with the routes of OpenAI, llama-server and KoboldCpp.

    Each flag is also a variable: TREADLE_CTX_SIZE for --ctx-size. Flags come first, then variables, then --config.
    """
    settings: ServeSettings = context.obj.settings
    asyncio.run(_serve_and_exit(settings))


async def _serve_and_exit(settings: "ServeSettings") -> NoReturn:
    status = 1
    try:
        with logging_to_stderr(settings.logs_json):
            status = await _serve(settings)
    finally:
        # An orderly exit would wait for downloads, and run Ray's exit hooks against processes that are gone.
        os._exit(status)


async def _serve(settings: "ServeSettings") -> int:
    """Run the daemon until it stops. Returns the exit status, having reported any failure."""
    log = logging.getLogger("treadle")
    try:
        from treadle.daemon.server.lifecycle import run_daemon
        from treadle.daemon.terminal.progress import progress_display

        with progress_display() as display:
            log.handlers.clear()  # the root's takes its place
            log.setLevel(settings.log_level.upper())
            await run_daemon(settings, display)
        return 0
    except (TreadleError, OSError) as error:
        if settings.logs_json:
            log.error("%s", error)
        else:
            print("treadle:", *str(error).splitlines(), file=sys.stderr)
        if isinstance(error, OpenServerError):
            return 2  # as for any other bad setting, so that a supervisor does not try again
    except Exception:
        log.exception("the daemon failed")
    return 1
