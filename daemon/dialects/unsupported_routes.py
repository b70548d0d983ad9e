"""Routes of other servers that Treadle lacks. They answer 501, since a 404 would look like a mistake in the address."""

from aiohttp import web

from treadle.daemon.fields.errors import UnsupportedError
from treadle.daemon.http.routes import Route

_BY_OPERATOR = "through the API: the server's operator chooses its models"


def _refused(feature: str, *paths: str, method: str = "POST") -> list[Route]:
    async def refuse(request: web.Request) -> web.StreamResponse:
        raise UnsupportedError(f"Treadle does not support {feature}")

    return [Route(method, path, refuse, model_use="registry") for path in paths]


ROUTES = (
    *_refused("batches of messages", "/v1/messages/batches"),
    *_refused("compacting a conversation", "/v1/responses/compact"),
    *_refused("listing a response's input", "/v1/responses/{id}/input_items", method="GET"),
    *_refused(f"pulling a model {_BY_OPERATOR}", "/api/pull"),
    *_refused(f"creating, copying or pushing a model {_BY_OPERATOR}", "/api/create", "/api/copy", "/api/push"),
    *_refused(f"uploading a blob {_BY_OPERATOR}", "/api/blobs/{digest}"),
    *_refused(f"deleting a model {_BY_OPERATOR}", "/api/delete", method="DELETE"),
)
