"""The key that `treadle chat` and `treadle bench` may send without being given one."""

import csv
import os

from treadle.daemon.settings.declaration import declared_settings
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.flags.listening import ListenFlags
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.loading import gather_settings
from treadle.daemon.settings.sources.command_line import FlagReader
from treadle.daemon.settings.sources.variables import repeated_values

DEFAULT_URL = f"http://{ListenFlags.host}:{ListenFlags.port}"
# A daemon that listens on one of these holds the address of DEFAULT_URL.
_HOSTS_OF_DEFAULT_URL = (ListenFlags.host, "localhost", "0.0.0.0", "::")


def default_daemon_key() -> str | None:
    """The first key in TREADLE_API_KEY, for `DEFAULT_URL` alone.

    That variable holds the keys of the daemon that this environment starts, so they go to no other address.
    """
    if "TREADLE_API_KEY" not in os.environ or not _daemon_is_at_default_url():
        return None
    values = repeated_values(os.environ["TREADLE_API_KEY"])
    lines = (line for value in values for line in str(value).splitlines())
    keys = (cell.strip() for row in csv.reader(lines, skipinitialspace=True) for cell in row)
    return next((key for key in keys if key), None)


def _daemon_is_at_default_url() -> bool:
    """Whether the variables, and the config file that they name, would have `treadle serve` listen there."""
    try:
        given = gather_settings(FlagReader(declared_settings(ServeFlags)), os.environ)
    except SettingError:
        return False
    return (
        given.text_of("--host") in (None, *_HOSTS_OF_DEFAULT_URL)
        and given.text_of("--port") in (None, str(ListenFlags.port))
        and given.text_of("--ssl-cert-file") is None
    )
