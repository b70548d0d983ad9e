"""Where the usage file is by default."""

import os
from pathlib import Path


def default_usage_file() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (Path's can raise)
    return Path(state).absolute() / "treadle/usage.sqlite3"
