"""Which Treadle a machine has.

The daemon pickles this module's code and runs it on each node, since a node may have another Treadle or none. So the
module may use only the standard library.
"""

import hashlib
import importlib.util
import os
import re
import sys
from pathlib import Path

SOURCE_SUFFIXES = (".py", ".c", ".h", ".cu", ".cuh")


def installed_version() -> tuple[str | None, str]:
    """The version of Treadle that this Python has, or None, and the path of this Python.

    The version is the release with a digest of its sources, since two checkouts may share a number.
    """
    importlib.invalidate_caches()
    spec = importlib.util.find_spec("treadle")
    if not spec or not spec.origin:
        return None, sys.executable
    init_file = Path(spec.origin)
    paths = (Path(folder, name) for folder, _, names in os.walk(init_file.parent, followlinks=True) for name in names)
    digest = hashlib.sha256()
    for source in sorted(path for path in paths if path.suffix in SOURCE_SUFFIXES):
        digest.update(source.read_bytes())
    match = re.search(r'__version__ = "(.*)"', init_file.read_text("utf-8"))
    release = match[1] if match else "?"
    return f"{release} ({digest.hexdigest()[:8]})", sys.executable
