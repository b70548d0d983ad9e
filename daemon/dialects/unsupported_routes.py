"""Routes of other servers that Treadle lacks. They answer 501, since a 404 would look like a mistake in the address."""

from aiohttp import web

from treadle.daemon.http.errors import error_response
from treadle.daemon.http.routes import Route, RouteAccess


def _refused(feature: str, *paths: str, access: RouteAccess = "key") -> list[Route]:
    async def refuse(request: web.Request) -> web.StreamResponse:
        return error_response(501, f"Treadle does not support {feature}", type="not_supported_error")

    return [Route("POST", path, refuse, access=access) for path in paths]


async def list_adapters(request: web.Request) -> web.StreamResponse:
    return web.json_response([])


ROUTES = (
    Route("GET", "/lora-adapters", list_adapters),
    *_refused("adapters", "/lora-adapters"),
    *_refused("infill: put the model's own fill-in tokens in a prompt for /completion", "/infill"),
    *_refused("reranking", "/rerank", "/reranking", "/v1/rerank", "/v1/reranking"),
    *_refused("saving, restoring or erasing a slot", "/slots/{id}", access="admin"),
    *_refused("Anthropic's Messages API: use /v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"),
)
