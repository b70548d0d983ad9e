"""The fields and routes of OpenAI's Responses API."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from aiohttp import web
from pydantic import Field, PlainValidator

from treadle.daemon.chat.messages import ChatMessage
from treadle.daemon.chat.prompt import ChatPrompt, chat_input, count_chat_tokens
from treadle.daemon.chat.tools import MAX_TOOLS, ToolChoice
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.endpoint import generation_route
from treadle.daemon.dialects.openai.responses.formatter import ResponseFormatter
from treadle.daemon.dialects.openai.responses.input_items import read_input
from treadle.daemon.dialects.openai.tools import FlatToolFields, distinct_tools, read_tool_choice
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.fields.constraints import AnswerConstraint, ConstraintFields
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import OptionalFlag, integer, read_flag, read_integer, read_text
from treadle.daemon.fields.unsupported import UnsupportedField
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.http.body import answer_from_body
from treadle.daemon.http.request_context import deployment_of
from treadle.daemon.http.routes import Route

_STORED_RESPONSES = "a stored conversation in place of a whole `input`"
_LOGPROBS = "logprobs on this route"


def _read_tool_choice(value: Any) -> ToolChoice:
    """Read `tool_choice` as a chat's is read, except that a tool's name is not nested under `function`."""
    match value:
        case {"type": "function", "name": name}:
            value = {"function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [{"function": tool} for tool in tools]}
            value = {"type": "allowed_tools", "allowed_tools": allowed}
    return read_tool_choice(value)


def _includes_no_logprobs(names: Any) -> bool:
    return not isinstance(names, list) or "message.output_text.logprobs" not in names


class _ReasoningOptions(RequestFields):
    effort: str | None = None


class _TextOptions(RequestFields):
    unsupported = (UnsupportedField("verbosity", "a verbosity", read_text, lambda level: level == "medium"),)

    format: Json | None = None

    def constraint(self) -> AnswerConstraint | None:
        """What `format` asks for. It holds what a chat's `response_format` would."""
        try:
            constraint = ConstraintFields.parse({"response_format": self.format}).constraint()
        except FieldError as error:
            raise FieldError("text.format", error.complaint) from None
        return replace(constraint, field="text.format") if constraint else None


class ResponseFields(RequestFields):
    """The own fields of /v1/responses."""

    unsupported = (
        UnsupportedField("previous_response_id", _STORED_RESPONSES),
        UnsupportedField("conversation", _STORED_RESPONSES),
        UnsupportedField("prompt", "a stored prompt"),
        UnsupportedField("background", "a response that is fetched later", read_flag),
        UnsupportedField("context_management", "a compacted conversation"),
        UnsupportedField("truncation", "a truncated conversation", read_text, lambda mode: mode == "disabled"),
        UnsupportedField("top_logprobs", _LOGPROBS, read_integer),
        UnsupportedField("include", _LOGPROBS, is_off=_includes_no_logprobs),
    )

    input: Any
    instructions: str = ""
    max_output_tokens: Annotated[int | None, integer(0)] = None
    text: _TextOptions = Field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    chat_template_kwargs: Json = Field(default_factory=dict)
    tools: list[FlatToolFields] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[ToolChoice, PlainValidator(_read_tool_choice)] = ToolChoice()
    parallel_tool_calls: OptionalFlag = None
    store: Any = None  # Nothing is stored, and the reply says so.

    def chat(self) -> ChatPrompt:
        instructions = [ChatMessage("system", self.instructions)] if self.instructions else []
        return ChatPrompt(
            messages=(*instructions, *read_input(self.input)),
            tools=distinct_tools(self.tools),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=False,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            reasoning_format="auto",  # Reasoning is always an item of its own.
        )


class ResponseCall:
    """The `Dialect` of /v1/responses."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(ResponseFields)

    def __init__(self, body: Json, deployment: Deployment) -> None:
        shared = SharedFields.parse(body, ResponseFields)
        fields = ResponseFields.parse(body)
        self._chat = fields.chat()
        self._deployment = deployment

        request = shared.request(self._chat)
        if request.choices > 1:
            raise FieldError("n", "must be 1, since a response holds one answer")
        if fields.max_output_tokens is not None:
            request = replace(request, max_tokens=fields.max_output_tokens)
        constraint = fields.text.constraint()
        if constraint and request.constraint and request.constraint.source.text:
            if constraint.source.text:
                raise FieldError(constraint.field, f"cannot be used together with {request.constraint.field}")
        elif constraint:
            request = replace(request, constraint=constraint)
        self.request = request

    def formatter(self, prepared: PreparedGeneration) -> ResponseFormatter:
        assert prepared.expected_answer
        return ResponseFormatter(self._deployment.model, self._chat, prepared.expected_answer)


async def count_input_tokens(request: web.Request) -> web.StreamResponse:
    deployment = deployment_of(request)

    def count(body: Json) -> Json:
        chat = chat_input(ResponseFields.parse(body).chat(), deployment.defaults.template_variables)
        return {"object": "response.input_tokens", "input_tokens": count_chat_tokens(chat, deployment.model)}

    return await answer_from_body(request, count)


ROUTES = (
    generation_route("/v1/responses", ResponseCall),
    generation_route("/responses", ResponseCall),
    Route("POST", "/v1/responses/input_tokens", count_input_tokens, ResponseCall.field_names),
    Route("POST", "/responses/input_tokens", count_input_tokens, ResponseCall.field_names),
)
