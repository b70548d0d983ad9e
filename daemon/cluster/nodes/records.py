"""node.json: the record by which `treadle cluster status` and `stop` find the node that runs on this machine."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, get_type_hints

import psutil

from treadle.daemon.cluster.nodes.state_files import state_folder, write_state_file
from treadle.workers.protocol.errors import TreadleError

FILE_NAME = "node.json"
FORMAT_VERSION = 1
BOOT_ID_FILE = Path("/proc/sys/kernel/random/boot_id")


class DamagedRecordError(TreadleError):
    """node.json is there, and cannot be understood."""


@dataclass(frozen=True, slots=True)
class NodeRecord:
    """This machine's node and the supervisor that runs it. The fields' names are the keys of node.json."""

    role: str  # "head" or "node"
    address: str  # the head's
    node_ip: str
    ray_folder: str
    pid: int  # the node supervisor's
    birth: str  # the supervisor's `process_start_id`, which tells it from a later process with the same pid

    @classmethod
    def load_if_running(cls) -> Self | None:
        """The stored record, if there is one and its process is alive."""
        path = state_folder() / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            version = fields.pop("version")
            if version != FORMAT_VERSION:
                raise TreadleError(f"{path} has version {version}, not {FORMAT_VERSION}: use the Treadle that wrote it")
            record = cls(**fields)
            # With a null `birth`, a pid that names no process, or a group of them, would seem alive.
            if any(type(fields[name]) is not field_type for name, field_type in get_type_hints(cls).items()):
                raise TypeError
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedRecordError(f"{path} is damaged: `treadle cluster stop` ends its node, if any") from None
        return record if record.is_alive else None

    @property
    def is_alive(self) -> bool:
        return process_start_id(self.pid) == self.birth

    def save(self) -> None:
        write_state_file(FILE_NAME, json.dumps({"version": FORMAT_VERSION} | asdict(self)))

    @staticmethod
    def remove() -> None:
        (state_folder() / FILE_NAME).unlink(missing_ok=True)


def process_start_id(pid: int) -> str | None:
    """When a process started, as "BOOT_ID/CLOCK_TICKS_SINCE_BOOT", or None if it has ended.

    That form is stored in node.json. Unlike a time of day, it stays the same when the clock is set.
    """
    try:
        boot_id = BOOT_ID_FILE.read_text().strip()
        booted_at = psutil.boot_time()
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        seconds_since_boot = process.create_time() - booted_at
    except (psutil.Error, OSError, ValueError):  # ValueError is for a negative pid.
        return None
    return f"{boot_id}/{round(seconds_since_boot * os.sysconf('SC_CLK_TCK'))}"
