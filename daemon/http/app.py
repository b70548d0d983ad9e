"""The routes of every dialect, and the one place where an exception becomes a response."""

import logging
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.admin import health as status
from treadle.daemon.admin import metrics
from treadle.daemon.admin import worker_control as steering
from treadle.daemon.console import routes as console
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects import embeddings
from treadle.daemon.dialects.kobold import routes as kobold
from treadle.daemon.dialects.llama import completion as llama
from treadle.daemon.dialects.openai import chat_completions as openai
from treadle.daemon.dialects.openai import completions
from treadle.daemon.http.authorisation import guard
from treadle.daemon.http.body import MAX_BODY_BYTES
from treadle.daemon.http.cors import Cors
from treadle.daemon.http.errors import error_response, refusal, status_of
from treadle.daemon.http.request_context import CALL, CLIENT_LEFT, ServerState, add_id, recording, route_of
from treadle.daemon.routing.router import UnavailableError
from treadle.daemon.tenants.access import Access, Exposure
from treadle.daemon.tenants.keyring import Keyring
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

Route = Callable[[Deployment, web.Request], Awaitable[web.StreamResponse]]

ROUTES = (
    *openai.ROUTES,
    *completions.ROUTES,
    *embeddings.ROUTES,
    *llama.ROUTES,
    *kobold.ROUTES,
    *status.ROUTES,
    *metrics.ROUTES,
    *steering.ROUTES,
    *console.ROUTES,
)
EXPLANATIONS = {
    404: "there is no such route",
    405: "this route does not take that method",
    408: "the body took too long to arrive",
    413: f"the body is larger than {MAX_BODY_BYTES} bytes",
}


class HttpServer:
    """Answers from the moment that the port is bound: with 503 until it is given a service.

    A route whose function has `needs_model = False` is called meanwhile too, with None for the service.
    """

    def __init__(self, access: Access, host: str, exposure: Exposure, keyring: Keyring) -> None:
        self.service: Deployment | None = None
        self.site = ServerState(keyring, is_private=exposure.is_private, trusted_proxies=access.trusted_proxies)
        self._access = access
        self._cors = Cors(access, host, exposure.checks_host)

    def app(self) -> web.Application:
        middlewares = [recording(self.site), _json_errors, self._cors.middleware(), guard]
        app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
        app.on_response_prepare.extend((self._cors.add_headers, add_id))
        routes = [each for each in ROUTES if self._access.console or each not in console.ROUTES]
        routes = [each for each in routes if self._access.slots or each[1] != "/slots"]
        app.add_routes(web.route(method, path, self._handler(route)) for method, path, route in routes)
        return app

    def _handler(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if self.service is None and getattr(route, "needs_model", True):
                raise UnavailableError("the model is loading")
            return await route(cast(Deployment, self.service), request)

        return handle


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except TreadleError as error:
        request[CALL].failure = status_of(error), str(error)
        return refusal(error, request.path)
    except web.HTTPError as error:
        response = error_response(error.status, EXPLANATIONS.get(error.status, error.reason), path=request.path)
        if allowed := error.headers.get("Allow"):
            response.headers["Allow"] = allowed
        return response
    except ConnectionError:
        return web.Response(status=CLIENT_LEFT)  # nobody is left to read it
    except Exception:
        log.exception(
            "%s %s failed", request.method, route_of(request), extra={"fields": {"request_id": request[CALL].id}}
        )
        if request.writer.output_size:  # too late for a status, so let aiohttp break the connection
            raise
        return error_response(500, "the server failed; its log has the cause", path=request.path)
