"""What `treadle cluster` keeps about this machine's node: who runs it, and the cluster's token."""

import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, get_type_hints

from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import TreadleError

VERSION = 1
LONGEST_TOKEN = 4096


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "treadle/cluster"


@dataclass(frozen=True, slots=True)
class Record:
    role: str  # "head" or "node"
    address: str  # the head's
    node_ip: str
    ray_folder: str
    pid: int  # the keeper's
    birth: str  # tells it from a later process with its pid

    @classmethod
    def running(cls) -> Self | None:
        path = state_folder() / "node.json"
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("version")) != VERSION:
                raise TreadleError(f"{path} has version {version}, not {VERSION}: use the Treadle that wrote it")
            record = cls(**fields)
            if any(type(fields[name]) is not kind for name, kind in get_type_hints(cls).items()):
                raise TypeError  # with no birth, a pid that names no process, or a group of them, would seem alive
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise TreadleError(f"{path} is damaged: end the node that it recorded, if any, and delete it") from None
        return record if record.is_alive else None

    @property
    def is_alive(self) -> bool:
        return birth_of(self.pid) == self.birth

    def save(self) -> None:
        _write("node.json", json.dumps({"version": VERSION} | asdict(self)))

    def remove(self) -> None:
        (state_folder() / "node.json").unlink(missing_ok=True)


def birth_of(pid: int) -> str | None:
    """None for a process that has ended."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if state != b"Z":
            return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{int(fields[18])}"
    return None


@dataclass(frozen=True, slots=True, repr=False)
class Token:
    secret: str
    source: str  # completes "the head refused …"

    def save(self) -> None:
        _write("token", self.secret + "\n")


def find_token(file: str | None, *fallbacks: Path) -> Token | None:
    """From the file ("-" is stdin), or Ray's variables, or the first fallback that exists."""
    if file == "-":
        return _checked(sys.stdin.buffer.read(2 * LONGEST_TOKEN).decode(errors="replace"), "the token on stdin")
    if not file and (secret := os.environ.get("RAY_AUTH_TOKEN")):
        return _checked(secret, "the token in RAY_AUTH_TOKEN")
    file = file or os.environ.get("RAY_AUTH_TOKEN_PATH") or next(map(str, filter(os.path.exists, fallbacks)), None)
    return _checked(read_text(file), f"the token in {file}") if file else None


def _checked(text: str, source: str) -> Token:
    if not re.fullmatch(rf"[!-~]{{1,{LONGEST_TOKEN}}}", text.strip()):
        raise TreadleError(f"{source} is {'not one word of plain characters' if text.strip() else 'empty'}")
    return Token(text.strip(), source)


def _write(name: str, text: str) -> None:
    draft = state_folder() / f"{name}.partial"
    draft.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(text, end="", file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(state_folder() / name)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise TreadleError(f"cannot write {state_folder() / name}: {error.strerror}") from None
