"""Which Treadle a machine has. The function travels by value, so it may use only the standard library."""

import hashlib
import importlib.util
import os
import re
import sys
from pathlib import Path


def edition() -> tuple[str | None, str]:
    """The release with a digest of its sources, since two checkouts may share a number, and the Python that has it."""
    importlib.invalidate_caches()
    spec = importlib.util.find_spec("treadle")
    if not spec or not spec.origin:
        return None, sys.executable
    root, digest = Path(spec.origin).parent, hashlib.sha256()
    paths = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    for path in sorted(path for path in paths if path.suffix in (".py", ".c", ".h", ".cu", ".cuh")):
        digest.update(path.read_bytes())
    release = re.search(r'__version__ = "(.*)"', Path(spec.origin).read_text())
    return f"{release[1] if release else '?'} ({digest.hexdigest()[:8]})", sys.executable
