"""Remembers which lines have been answered, and which `custom_id`s have been seen, without growing in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from treadle.daemon.batches.input_file import BatchLine
from treadle.workers.protocol.errors import TreadleError

_SCHEMA = """
    CREATE TABLE answered (key TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
    CREATE TABLE seen (key TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
"""


class AnsweredLines:
    """A temporary database, which SQLite spills to a file that goes with the process. One thread uses it at a time.

    The output is the only lasting record, so there is nothing that a kill could leave out of step with it.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def add(self, line: BatchLine) -> None:
        """Note a line that an earlier run has answered."""
        with _naming_failure():
            self._database.execute("INSERT OR REPLACE INTO answered VALUES (?, ?)", (_key(line), line.digest))

    def if_unanswered(self, line: BatchLine) -> BatchLine | None:
        """The input's next line, unless it has been answered. One that repeats a `custom_id` comes back as a fault."""
        run = self._database.execute
        with _naming_failure():
            if not run("INSERT OR IGNORE INTO seen VALUES (?, ?)", (_key(line), line.number)).rowcount:
                [first] = run("SELECT number FROM seen WHERE key = ?", (_key(line),)).fetchone()
                fault = f"line {line.number}: the custom_id {line.custom_id!r} is that of line {first} too"
                line = replace(line, custom_id=None, fault=fault)
            answered = run("SELECT digest FROM answered WHERE key = ?", (_key(line),)).fetchone()
        if answered and answered[0] != line.digest:
            raise TreadleError(
                f"the output has a result for the custom_id {line.custom_id!r}, and line {line.number} is now another "
                "request: delete that result, or give another output file"
            )
        return None if answered else line


def _key(line: BatchLine) -> str:
    """A line goes by its `custom_id`, so that others may be added around it. Without one it goes by its place."""
    return f"line {line.number} {line.digest}" if line.custom_id is None else ascii(line.custom_id)


@contextmanager
def _naming_failure() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise TreadleError(f"the list of answered lines cannot be kept in the temporary folder: {error}") from None
