"""Logs the request fields that no route reads, so that a misspelling can be found."""

import logging
import threading
from collections.abc import Iterable

log = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 256
MAX_NAME_CHARACTERS = 64


class UnknownFieldLog:
    """Logs each name once, and only so many names, so that no client can flood the log. Any thread may call it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        with self._lock:
            unlogged = sorted({name[:MAX_NAME_CHARACTERS] for name in names} - self._logged)
            new_names = unlogged[: MAX_LOGGED_NAMES - len(self._logged)]
            self._logged.update(new_names)
        if new_names:
            log.info("ignoring unknown request fields: %s", ", ".join(map(ascii, new_names)))
