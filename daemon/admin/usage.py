"""/usage: what `treadle usage --format json` prints, for the console and for an admin on another machine."""

from datetime import date

from aiohttp import web

from treadle.daemon.fields.errors import FieldError, UnsupportedError
from treadle.daemon.http.request_context import CONTEXT
from treadle.daemon.http.routes import Route
from treadle.daemon.system.threads import run_in_thread
from treadle.daemon.usage import report
from treadle.daemon.usage.database import GROUPING_RULE, parse_grouping, read_usage


async def show_usage(request: web.Request) -> web.StreamResponse:
    book = request[CONTEXT].server.usage
    path = book.path
    if path is None:
        raise UnsupportedError("this server keeps no usage, since it was started with --no-keep-usage")
    group_by = parse_grouping(request.query.get("by", "key,model"))
    if not group_by:
        raise FieldError("by", GROUPING_RULE)
    since, until = _day(request, "since", date.min), _day(request, "until", date.max)
    is_csv = request.query.get("format") == "csv"
    if request.query.get("format", "json") not in ("json", "csv"):
        raise FieldError("format", "must be json or csv")
    await book.save()

    def reply() -> web.Response:
        usage = read_usage(path, group_by, since, until)
        if is_csv:
            return web.Response(text=report.as_csv(usage, group_by), content_type="text/csv")
        return web.json_response(report.as_json(usage, group_by))

    return await run_in_thread("usage", reply)


def _day(request: web.Request, name: str, default: date) -> str:
    try:
        return str(date.fromisoformat(request.query.get(name) or str(default)))
    except ValueError:
        raise FieldError(name, "must be a day, as YYYY-MM-DD") from None


ROUTES = (Route("GET", "/usage", show_usage, access="admin", logging="polled", model_use="none"),)
