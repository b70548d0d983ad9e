"""The SQLite file of usage. Several daemons may add to one file. Every call blocks."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from treadle.workers.files.private_files import FILE_MODE, make_private_folder
from treadle.workers.protocol.errors import TreadleError

SCHEMA_VERSION = 1  # SQLite's user_version
LOCK_SECONDS = 2.0

_SCHEMA = """
CREATE TABLE IF NOT EXISTS usage (
    day TEXT NOT NULL, key TEXT NOT NULL, user TEXT NOT NULL, model TEXT NOT NULL,
    calls INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL, generated_tokens INTEGER NOT NULL,
    PRIMARY KEY (day, key, user, model)
) WITHOUT ROWID
"""


class UsageGroup(NamedTuple):
    """What one row of the file counts."""

    day: str  # as 2030-01-31, in UTC
    key: str  # the tenant's name
    user: str
    model: str


class UsageCounts(NamedTuple):
    """The sums in one row."""

    calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt tokens
    generated_tokens: int = 0

    def plus(self, other: "UsageCounts") -> "UsageCounts":
        return UsageCounts(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


GROUPING_RULE = f"takes any of {', '.join(UsageGroup._fields)}, with commas between"


def parse_grouping(text: str) -> list[str]:
    """The fields of `UsageGroup` that a text such as "key,model" names. Empty if it names anything else."""
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    return names if set(names) <= set(UsageGroup._fields) else []


def add_usage(path: Path, increases: Mapping[UsageGroup, UsageCounts]) -> None:
    """Add all of these to the file or none, making it if need be. Raises `TreadleError`."""
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in UsageCounts._fields)
    with _connected(path, may_create=True) as database:
        database.executemany(
            f"INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            f"ON CONFLICT (day, key, user, model) DO UPDATE SET {sums}",
            [(*group, *counts) for group, counts in increases.items()],
        )


def read_usage(
    path: Path, group_by: Sequence[str], since: str = "", until: str = "9999"
) -> dict[tuple[str, ...], UsageCounts]:
    """The sums for those days, both included, by these fields of `UsageGroup`. Raises `TreadleError`."""
    assert group_by and set(group_by) <= set(UsageGroup._fields)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises where the folder is unreadable)
        return {}
    columns = ", ".join(group_by)
    sums = ", ".join(f"sum({name})" for name in UsageCounts._fields)
    with _connected(path, may_create=False) as database:
        if not _version_of(database):
            return {}
        query = f"SELECT {columns}, {sums} FROM usage WHERE day BETWEEN ? AND ? GROUP BY {columns} ORDER BY {columns}"
        rows = database.execute(query, (since, until)).fetchall()
    return {row[: len(group_by)]: UsageCounts(*row[len(group_by) :]) for row in rows}


@contextmanager
def _connected(path: Path, may_create: bool) -> Iterator[sqlite3.Connection]:
    """A connection, and a transaction that is committed if the block ends well."""
    try:
        if may_create and not path.exists():
            if not path.parent.exists():
                path.parent.parent.mkdir(parents=True, exist_ok=True)
                make_private_folder(path.parent)
            path.touch(FILE_MODE)
        with closing(sqlite3.connect(path, timeout=LOCK_SECONDS)) as database, database:
            database.execute("BEGIN IMMEDIATE" if may_create else "BEGIN")
            version = _version_of(database)
            if version not in (0, SCHEMA_VERSION):
                raise TreadleError(f"{path} has version {version}, and this Treadle reads version {SCHEMA_VERSION}")
            if not version and database.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise TreadleError(f"{path} is another program's database")
            if may_create and not version:
                database.execute(_SCHEMA)
                database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
            yield database
    except (sqlite3.Error, OSError) as error:
        raise TreadleError(f"cannot use the usage file {path}: {getattr(error, 'strerror', None) or error}") from None


def _version_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])
