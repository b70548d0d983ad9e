"""The secret that all of a cluster's machines share, and where it is looked for."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from treadle.daemon.cluster.nodes.state_files import write_state_file
from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import TreadleError

MAX_TOKEN_CHARACTERS = 4096


@dataclass(frozen=True, slots=True, repr=False)
class ClusterToken:
    """A cluster's token. Messages name its source, and never show the secret."""

    secret: str
    source: str  # completes "the head refused …"

    def save(self) -> None:
        write_state_file("token", self.secret + "\n")


def find_token(file: str | None, *fallbacks: Path) -> ClusterToken | None:
    """The token in the file ("-" is stdin), or else in Ray's variables, or else in the first fallback that exists."""
    if file == "-":
        text = sys.stdin.buffer.read(2 * MAX_TOKEN_CHARACTERS).decode(errors="replace")
        return _parse_token(text, "the token on stdin")
    if not file and os.environ.get("RAY_AUTH_TOKEN"):
        return _parse_token(os.environ["RAY_AUTH_TOKEN"], "the token in RAY_AUTH_TOKEN")
    stored_files = (str(path) for path in fallbacks if os.path.exists(path))  # noqa: PTH110 (`Path.exists` may raise)
    file = file or os.environ.get("RAY_AUTH_TOKEN_PATH") or next(stored_files, None)
    return _parse_token(read_text(file), f"the token in {file}") if file else None


def _parse_token(text: str, source: str) -> ClusterToken:
    secret = text.strip()
    if not secret:
        raise TreadleError(f"{source} is empty")
    if len(secret) > MAX_TOKEN_CHARACTERS or not re.fullmatch(r"[!-~]+", secret):
        raise TreadleError(f"{source} is not one word of plain characters")
    return ClusterToken(secret, source)
