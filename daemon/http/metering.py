"""The middleware that finds who the user is, and counts a call's tokens when it ends."""

from collections.abc import Sequence
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.http.request_context import CONTEXT
from treadle.daemon.usage.book import UsageBook

USAGE = web.AppKey("usage", UsageBook)


def add_metering(app: web.Application, book: UsageBook, user_headers: Sequence[str]) -> None:
    """Add it after the application's own middleware, which finds the tenant."""

    @web.middleware
    async def meter(request: web.Request, handler: Handler) -> web.StreamResponse:
        context = request[CONTEXT]
        caller = context.caller
        for name in user_headers:
            caller.name_user(unquote(request.headers.get(name, "")))  # Open WebUI encodes it as in a URL.
        try:
            return await handler(request)
        finally:
            if caller.requests:
                book.record(caller.tenant, caller.user, context.adapter_name or context.model_name or "", caller.usage)

    app[USAGE] = book
    app.middlewares.append(meter)
