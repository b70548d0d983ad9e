"""Routes of other servers that Treadle lacks. A bare 404 would look like a mistake in the address."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.http.errors import error_response

FEATURES = {
    "infill: put the model's own fill-in tokens in a prompt for /completion": ("/infill",),
    "reranking": ("/rerank", "/reranking", "/v1/rerank", "/v1/reranking"),
    "adapters": ("/lora-adapters",),
    "saving, restoring or erasing a slot": ("/slots/{id}",),
    "OpenAI's Responses API: use /v1/chat/completions": ("/v1/responses",),
    "Anthropic's Messages API: use /v1/chat/completions": ("/v1/messages", "/v1/messages/count_tokens"),
}


def _refusing(feature: str) -> Callable[[Deployment, web.Request], Awaitable[web.StreamResponse]]:
    async def route(service: Deployment, request: web.Request) -> web.StreamResponse:
        return error_response(501, f"Treadle does not support {feature}", type="not_supported_error")

    return route


async def adapters(service: Deployment, request: web.Request) -> web.StreamResponse:
    return web.json_response([])


ROUTES = (
    ("GET", "/lora-adapters", adapters),
    *(("POST", path, _refusing(feature)) for feature, paths in FEATURES.items() for path in paths),
)
