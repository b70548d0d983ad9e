"""A real daemon whose Ray workers are altered as they start."""

import os
import sys
from pathlib import Path

_AT_START = """
import sys
if any("default_worker" in argument for argument in sys.orig_argv):
    from {module} import install
    install()
"""


def altered_workers(folder, module):
    """Return the command for `serving`. Each worker's process first calls the module's `install`."""
    (folder / "sitecustomize.py").write_text(_AT_START.format(module=module))
    path = os.pathsep.join(map(str, [folder, Path(__file__).parents[2], *sys.path]))
    return "env", f"PYTHONPATH={path}", sys.executable, "-m", "treadle.daemon.cli"
