"""Ollama's /api/chat and /api/generate."""

from functools import partial

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.endpoint import ReadyReply, serve_generation
from treadle.daemon.dialects.ollama.fields import SHARED_NAMES_OF_OPTIONS, OllamaChatFields, OllamaGenerateFields
from treadle.daemon.dialects.ollama.formatter import OllamaFormatter, reply_line
from treadle.daemon.dialects.ollama.keep_alive import honouring_keep_alive
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import FieldNames
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request import GenerationRequest
from treadle.daemon.http.routes import Route

RouteFields = type[OllamaChatFields | OllamaGenerateFields]


class OllamaCall:
    """The `Dialect` of both routes."""

    def __init__(
        self, request: GenerationRequest, deployment: Deployment, is_chat: bool, returns_context: bool
    ) -> None:
        self.request = request
        self._make_formatter = partial(OllamaFormatter, deployment.model, is_chat, returns_context)

    def formatter(self, prepared: PreparedGeneration) -> OllamaFormatter:
        return self._make_formatter(prepared)


def _parse(route_fields: RouteFields, body: Json, deployment: Deployment) -> OllamaCall | ReadyReply:
    fields = route_fields.parse(body)
    shared = fields.shared_fields(body)
    is_chat = isinstance(fields, OllamaChatFields)
    prompt = fields.generation_prompt(has_template=deployment.model.template is not None)
    if prompt is None:
        # A body that was meant for the other route would get an empty reply.
        other_field, other_path = ("prompt", "/api/generate") if is_chat else ("messages", "/api/chat")
        if body.get(other_field):
            raise FieldError(other_field, f"is not a field of this route: send it to {other_path}")
        ending = {"done": True, "done_reason": "unload" if fields.keep_alive == 0 else "load"}
        return ReadyReply(reply_line(deployment.model.name, is_chat, {}) | ending)
    request = shared.one_answer_request(prompt, fields.constraint(), fields.alternative_count())
    returns_context = isinstance(fields, OllamaGenerateFields) and not (fields.raw or fields.suffix)
    return OllamaCall(request, deployment, is_chat, returns_context)


def _route(path: str, route_fields: RouteFields) -> Route:
    handler = partial(serve_generation, partial(_parse, route_fields))
    field_names = FieldNames.of([route_fields], SharedFields.names_with(route_fields).union(SHARED_NAMES_OF_OPTIONS))
    return honouring_keep_alive(Route("POST", path, handler, field_names))


ROUTES = (_route("/api/chat", OllamaChatFields), _route("/api/generate", OllamaGenerateFields))
