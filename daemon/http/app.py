"""The aiohttp application: its middleware, and the one place where an exception becomes a response."""

import logging
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.http.authorisation import authorise
from treadle.daemon.http.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES
from treadle.daemon.http.connections import track_request
from treadle.daemon.http.cors import Cors
from treadle.daemon.http.errors import error_response, response_for, status_of
from treadle.daemon.http.metering import meter
from treadle.daemon.http.model_choice import with_model
from treadle.daemon.http.request_context import CONTEXT, CallFailure, ServerState, path_pattern
from treadle.daemon.http.request_log import CLIENT_LEFT, add_request_id, request_logger
from treadle.daemon.http.routes import Route
from treadle.daemon.tenants.access import AccessSettings, Exposure
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

# Our own messages for the refusals that aiohttp raises.
MESSAGES = {
    404: "there is no such route",
    405: "this route does not take that method",
    408: "the body took too long to arrive",
    413: f"the body is larger than {MAX_BODY_BYTES} bytes, or than {MAX_IMAGE_BODY_BYTES} if a model takes images",
    415: "the body's Content-Encoding must be gzip or deflate, if it has one",
}


class HttpServer:
    """The daemon's HTTP front end. It answers as soon as the port is bound, if only with 503."""

    def __init__(
        self, state: ServerState, routes: Iterable[Route], access: AccessSettings, host: str, exposure: Exposure
    ) -> None:
        cors = Cors(access, host, exposure.checks_host)
        registered: dict[web.AbstractRoute, Route] = {}
        middlewares = [
            track_request,
            request_logger(state, registered),
            _json_errors,
            cors.middleware(),
            authorise,
            meter,
        ]
        self.app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
        self.app.on_response_prepare.extend((cors.add_headers, add_request_id))
        for route in routes:
            handler = with_model(route.handler, route.model_use)
            for method in ("HEAD", "GET") if route.method == "GET" else (route.method,):
                for path in route.paths:
                    registered[self.app.router.add_route(method, path, handler)] = route


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except TreadleError as error:
        request[CONTEXT].failure = CallFailure(status_of(error), str(error))
        return response_for(error, request.path)
    except web.HTTPError as error:
        message = MESSAGES.get(error.status, error.reason)
        request[CONTEXT].failure = CallFailure(error.status, message)
        response = error_response(error.status, message, path=request.path)
        if allowed := error.headers.get("Allow"):
            response.headers["Allow"] = allowed
        return response
    except ConnectionError:
        return web.Response(status=CLIENT_LEFT)  # Nobody is left to read it.
    except Exception:
        fields = {"request_id": request[CONTEXT].caller.request_id}
        log.exception("%s %s failed", request.method, path_pattern(request), extra={"fields": fields})
        if request.writer.output_size:  # It is too late for a status, so let aiohttp break the connection.
            raise
        return error_response(500, "the server failed; its log has the cause", path=request.path)
