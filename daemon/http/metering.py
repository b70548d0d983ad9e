"""The middleware that finds who the user is, and counts a call's tokens when it ends."""

from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.http.request_context import CONTEXT


@web.middleware
async def meter(request: web.Request, handler: Handler) -> web.StreamResponse:
    context = request[CONTEXT]
    caller = context.caller
    for name in context.server.user_headers:
        caller.name_user(unquote(request.headers.get(name, "")))  # Open WebUI encodes it as in a URL.
    try:
        return await handler(request)
    finally:
        if caller.requests:
            model_name = context.adapter_name or context.model_name or ""
            context.server.usage.record(caller.tenant, caller.user, model_name, caller.usage)
