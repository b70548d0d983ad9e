"""The routes of OpenAI's Responses API: create a response, count its input, and fetch or delete a stored one."""

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.endpoint import serve_generation, serve_token_count
from treadle.daemon.dialects.openai.responses.call import ResponseCall, ResponseConversation, ResponseFields
from treadle.daemon.dialects.openai.responses.store import ResponseStore, StoredResponse, new_response_cache
from treadle.daemon.fields.errors import ContextOverflowError, FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.unsupported import asks_for
from treadle.daemon.http.errors import NotFoundError, status_of
from treadle.daemon.http.request_context import CONTEXT, CallFailure
from treadle.daemon.http.responses import send_json
from treadle.daemon.http.routes import Route


def routes() -> list[Route]:
    handlers = _ResponseHandlers()
    return [
        route
        for base in ("/v1/responses", "/responses")
        for route in (
            Route("POST", base, handlers.create, ResponseCall.field_names),
            Route(
                "POST",
                f"{base}/input_tokens",
                handlers.count_input_tokens,
                ResponseCall.field_names,
                model_use="description",
            ),
            Route("GET", f"{base}/{{id}}", handlers.fetch, model_use="none"),
            Route("DELETE", f"{base}/{{id}}", handlers.delete, model_use="none"),
        )
    ]


class _ResponseHandlers:
    """The handlers, and the stored responses that they share."""

    def __init__(self) -> None:
        self._cache = new_response_cache()

    async def create(self, request: web.Request) -> web.StreamResponse:
        call: ResponseCall | None = None

        def parse(body: Json, deployment: Deployment) -> ResponseCall:
            nonlocal call
            call = ResponseCall(body, deployment, self._store_of(request))
            return call

        try:
            return await serve_generation(parse, request)
        except ContextOverflowError as error:
            if call is None or not call.request.stream:
                raise
            # Codex compacts its conversation only if it is told within a stream.
            request[CONTEXT].failure = CallFailure(status_of(error), str(error))
            return web.Response(text=call.events.start() + call.events.failed(error), content_type="text/event-stream")

    async def count_input_tokens(self, request: web.Request) -> web.StreamResponse:
        store = self._store_of(request)
        return await serve_token_count(
            lambda body: ResponseConversation(ResponseFields.parse(body), store).chat(), request
        )

    async def fetch(self, request: web.Request) -> web.StreamResponse:
        if request.query.get("stream") == "true":
            raise FieldError("stream", asks_for("a stored response's events"))
        return await send_json(request, self._find(request).reply)

    async def delete(self, request: web.Request) -> web.StreamResponse:
        self._find(request)
        response_id = request.match_info["id"]
        self._store_of(request).delete(response_id)
        return web.json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    def _store_of(self, request: web.Request) -> ResponseStore:
        return ResponseStore(self._cache, request[CONTEXT].caller)

    def _find(self, request: web.Request) -> StoredResponse:
        stored = self._store_of(request).find(request.match_info["id"])
        if stored is None:
            raise NotFoundError("there is no such stored response")
        return stored
