"""Usage as a table, as JSON and as CSV. Clients choose their users' names, so each form keeps those as plain text."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.daemon.usage.database import UsageCounts

JSON_VERSION = 1  # keys may be added within a version, and are never changed or removed

Usage = Mapping[tuple[str, ...], UsageCounts]


def as_json(usage: Usage, group_by: Sequence[str]) -> dict[str, Any]:
    rows = [dict(zip(group_by, group, strict=True)) | counts._asdict() for group, counts in usage.items()]
    return {"version": JSON_VERSION, "rows": rows}


def as_csv(usage: Usage, group_by: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*group_by, *UsageCounts._fields])
    writer.writerows([*map(_as_cell, group), *counts] for group, counts in usage.items())
    return "\N{BYTE ORDER MARK}" + text.getvalue()  # Without the mark, Excel would not read it as UTF-8.


def as_table(usage: Usage, group_by: Sequence[str]) -> str:
    total = UsageCounts(*map(sum, zip(*usage.values(), strict=True)))
    lines = [
        [name.replace("_", " ").upper() for name in (*group_by, *UsageCounts._fields)],
        *(
            [*(_printable(name) or "-" for name in group), *map("{:,}".format, counts)]
            for group, counts in usage.items()
        ),
        ["Total", *[""] * (len(group_by) - 1), *map("{:,}".format, total)],
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{'<' if index < len(group_by) else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)) for line in lines)


def _as_cell(name: str) -> str:
    """A spreadsheet takes a cell that begins with one of these signs for a formula, even within quotes."""
    name = _printable(name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _printable(name: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)
