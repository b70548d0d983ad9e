"""`treadle serve`. Where llama-server has the same flag, it has the same spellings and meaning."""

import asyncio
import logging
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from treadle.daemon.cli.flags.access import access_group
from treadle.daemon.cli.flags.daemon import check_device, daemon_group, device_group, keep_group
from treadle.daemon.cli.flags.groups import notice, options_from, with_groups
from treadle.daemon.cli.flags.memory import memory_group
from treadle.daemon.cli.flags.model import model_group
from treadle.daemon.cli.flags.operations import keys_group, log_group
from treadle.daemon.cli.flags.replies import reply_group
from treadle.daemon.cli.flags.rope import rope_group
from treadle.daemon.cli.flags.sampling import sampling_group
from treadle.daemon.cli.flags.workers import fleet_group
from treadle.daemon.system.logs import logging_to_stderr
from treadle.daemon.tenants.access import OpenServerError
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

# A flag in any of these is also a TREADLE_* variable and a key of the --config file.
GROUPS = (
    model_group,
    daemon_group,
    fleet_group,
    access_group,
    keys_group,
    log_group,
    memory_group,
    device_group,
    reply_group,
    rope_group,
    keep_group,
    sampling_group,
)


@with_groups(GROUPS)
def serve(
    config: Annotated[  # read by `ServeCommand`, before the other flags are
        str | None, typer.Option("--config", metavar="PATH", help="A TOML file with any of these settings.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model over HTTP, with the routes of OpenAI, llama-server and KoboldCpp.

    Each flag is also a variable: TREADLE_CTX_SIZE for --ctx-size. Flags come first, then variables, then --config.
    """
    asyncio.run(_serve_and_exit(serve_options(flags)))


def serve_options(flags: dict[str, Any]) -> "ServeSettings":
    options = options_from(GROUPS, flags)
    check_device(options)
    if options.access.allow_anonymous and options.has_client_keys:
        notice("--allow-anonymous has no effect with --api-key or --api-key-file: every client needs a key.")
    return options


async def _serve_and_exit(options: "ServeSettings") -> NoReturn:
    status = 1
    try:
        with logging_to_stderr(options.logs_json):
            status = await _serve(options)
    finally:
        # An orderly exit would wait for downloads, and run Ray's exit hooks against processes that are gone.
        os._exit(status)


async def _serve(options: "ServeSettings") -> int:
    log = logging.getLogger("treadle")
    try:
        from treadle.daemon.server import lifecycle as lifetime
        from treadle.daemon.terminal.progress import showing

        with showing() as display:
            log.handlers.clear()  # the root's takes its place
            log.setLevel(options.log_level.upper())
            await lifetime.serve(options, display)
        return 0
    except (TreadleError, OSError) as error:
        if options.logs_json:
            log.error("%s", error)
        else:
            print("treadle:", *str(error).splitlines(), file=sys.stderr)
        if isinstance(error, OpenServerError):
            return 2  # as for any other bad setting, so that a supervisor does not try again
    except Exception:
        log.exception("the daemon failed")
    return 1
