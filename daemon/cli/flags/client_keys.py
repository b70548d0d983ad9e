"""The key that `treadle chat` and `treadle bench` may send without being given one."""

import csv
import os

from treadle.daemon.settings.sources.variables import repeated_values

DEFAULT_URL = "http://127.0.0.1:8080"


def default_daemon_key() -> str | None:
    """The first key in TREADLE_API_KEY, for `DEFAULT_URL` alone.

    That variable holds the keys of the daemon that this environment starts, so they go to no other address.
    """
    port = os.environ.get("TREADLE_PORT") or os.environ.get("LLAMA_ARG_PORT") or "8080"
    if not DEFAULT_URL.endswith(f":{port}"):
        return None
    values = repeated_values(os.environ.get("TREADLE_API_KEY", ""))
    lines = (line for value in values for line in str(value).splitlines())
    keys = (cell.strip() for row in csv.reader(lines, skipinitialspace=True) for cell in row)
    return next((key for key in keys if key), None)
