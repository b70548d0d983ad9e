"""`treadle usage`: who has used how many tokens. It reads the daemon's file, so the daemon need not run."""

import json
import sys
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from treadle.workers.protocol.errors import TreadleError


class UsageFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def usage(
    usage_file: Annotated[
        Path | None,
        typer.Option(envvar="TREADLE_USAGE_FILE", metavar="PATH", help="The daemon's, if it is not the default."),
    ] = None,
    by: Annotated[str, typer.Option(metavar="FIELD,FIELD", help="Any of day, key, user and model.")] = "key,model",
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The first day, in UTC.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The last day.")
    ] = None,
    output_format: Annotated[UsageFormat, typer.Option("--format", help="How to print it.")] = UsageFormat.TABLE,
) -> None:
    """Show calls and tokens by day, key, user or model."""
    from treadle.daemon.usage import report
    from treadle.daemon.usage.database import GROUPING_RULE, parse_grouping, read_usage
    from treadle.daemon.usage.location import default_usage_file

    group_by = parse_grouping(by)
    if not group_by:
        raise typer.BadParameter(f"it {GROUPING_RULE}", param_hint="--by")
    if since and until and since > until:
        raise typer.BadParameter("it is after --until", param_hint="--since")
    path = usage_file or default_usage_file()
    if not path.exists():
        raise TreadleError(f"{path} does not exist: give the daemon's --usage-file, or run this as the daemon's user")
    rows = read_usage(path, group_by, str((since or datetime.min).date()), str((until or datetime.max).date()))
    if output_format == UsageFormat.JSON:
        print(json.dumps(report.as_json(rows, group_by), indent=2))
    elif output_format == UsageFormat.CSV:
        sys.stdout.buffer.write(report.as_csv(rows, group_by).encode())
    else:
        print(report.as_table(rows, group_by))
