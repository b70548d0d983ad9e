"""/openapi.json: the routes, each with a schema of its body that pydantic makes from the classes that read it."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from aiohttp import web
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from treadle import __version__
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import FieldNames, RequestFields
from treadle.daemon.http.responses import dump_json
from treadle.daemon.http.routes import Route
from treadle.daemon.system.threads import run_in_thread

_PATH_PARAMETER = r"\{(\w+)[^}]*\}"  # aiohttp's may have a pattern after its name
_MODEL_FIELD = {"properties": {"model": {"type": "string", "description": "A name from /v1/models."}}}


class _BodySchema(GenerateJsonSchema):
    """Leaves out the classes' docstrings, which are for developers, and the defaults that only mean "not given"."""

    def model_schema(self, schema: Any) -> Any:
        return {key: value for key, value in super().model_schema(schema).items() if key != "description"}

    def default_schema(self, schema: Any) -> Any:
        described = self.generate_inner(schema["schema"])
        default = schema.get("default")
        return {**described, "default": default} if type(default) is bool else described


def openapi_route(routes: Sequence[Route]) -> Route:
    """The route that describes these. The document is made at the first call."""
    document = cache(lambda: dump_json(describe_routes(routes)))

    async def show_openapi(request: web.Request) -> web.StreamResponse:
        return web.json_response(text=await run_in_thread("openapi", document))

    return Route("GET", "/openapi.json", show_openapi, model_use="none")


def describe_routes(routes: Sequence[Route]) -> Json:
    groups = dict.fromkeys(group for route in routes for group in _groups_of(route))
    references, definitions = models_json_schema(
        [(group, "validation") for group in groups],
        ref_template="#/components/schemas/{model}",
        schema_generator=_BodySchema,
    )
    paths: dict[str, Json] = {}
    for route in routes:
        parts = [references[group, "validation"] for group in _groups_of(route)]
        path = re.sub(_PATH_PARAMETER, r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, parts)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Treadle", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": _referred_to(paths, definitions.get("$defs", {})),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _referred_to(part: Json, schemas: Json) -> Json:
    """The schemas that this part leads to. pydantic also describes what a field is read into, which no client sends."""
    found: Json = {}
    for name in dict.fromkeys(re.findall(r'"#/components/schemas/([^"]+)"', dump_json(part))):
        others = {other: schema for other, schema in schemas.items() if other != name}
        found |= {name: schemas[name], **_referred_to(schemas[name], others)} if name in schemas else {}
    return found


def _groups_of(route: Route) -> tuple[type[RequestFields], ...]:
    return route.field_names.groups if isinstance(route.field_names, FieldNames) else ()


def _operation(route: Route, body_parts: list[Json]) -> Json:
    operation: Json = {
        "security": [] if route.access == "open" else [{"key": []}],
        "responses": {"200": {"description": "The reply."}, "default": {"description": "An error, as JSON."}},
    }
    if route.access in ("admin", "control"):
        operation["description"] = "It needs an admin key."
    if names := re.findall(_PATH_PARAMETER, route.path):
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
        ]
    if body_parts and route.method != "GET":
        schema = {"type": "object", "allOf": [_MODEL_FIELD, *body_parts]}
        operation["requestBody"] = {"content": {"application/json": {"schema": schema}}}
    return operation
