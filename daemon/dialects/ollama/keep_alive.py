"""Ollama's `keep_alive`, which says how long a model stays loaded after a call."""

from dataclasses import replace
from math import inf
from typing import Any

from aiohttp import web

from treadle.daemon.dialects.ollama.fields import KeepAlive
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.http.authorisation import may_control
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.model_choice import describing, requested_model, using
from treadle.daemon.http.request_context import CONTEXT
from treadle.daemon.http.routes import Route


class _KeepAliveFields(RequestFields):
    keep_alive: KeepAlive = None
    prompt: Any = None
    messages: Any = None
    input: Any = None

    @property
    def asks_only_to_unload(self) -> bool:
        return self.keep_alive == 0 and not (self.prompt or self.messages or self.input)


def honouring_keep_alive(route: Route) -> Route:
    """The route, with `keep_alive` in place of --sleep-idle-seconds until the model is next unloaded.

    Unloading a model costs every user its prefix cache, so the field counts only from a caller who could unload it.
    """

    async def handle(request: web.Request) -> web.StreamResponse:
        model = await requested_model(request)
        fields = _KeepAliveFields.parse({})
        if not model.version.definition.stays_loaded:
            with request[CONTEXT].account.preparing_call():
                fields = await parse_body(request, _KeepAliveFields.parse)
        if fields.asks_only_to_unload and not model.serving:
            await describing(request, model)
            return await route.handler(request)
        async with using(request, model) as instance:
            if fields.keep_alive is not None and may_control(request):
                instance.idle_seconds = inf if fields.keep_alive < 0 else fields.keep_alive
            return await route.handler(request)

    return replace(route, handler=handle, model_use="registry")
