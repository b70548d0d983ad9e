"""The fields and routes of Anthropic's Messages API."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from treadle.daemon.chat.prompt import ChatPrompt
from treadle.daemon.chat.tools import MAX_TOOLS, ToolChoice
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.anthropic.conversation import AnthropicToolFields, Conversation
from treadle.daemon.dialects.anthropic.formatter import MessageFormatter
from treadle.daemon.dialects.endpoint import generation_route, token_count_route
from treadle.daemon.dialects.openai.messages import MAX_MESSAGES
from treadle.daemon.dialects.shared_fields import MAX_STOP_CHARACTERS, MAX_STOPS, SharedFields
from treadle.daemon.fields.constraints import AnswerConstraint, GrammarSource
from treadle.daemon.fields.errors import FieldError, within_field
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import OptionalFlag, integer, strings
from treadle.daemon.fields.unsupported import UnsupportedField
from treadle.daemon.generation.builder import PreparedGeneration


def _keeps_whole_conversation(context_management: Any) -> bool:
    match context_management:
        case {"edits": list(edits)}:
            return all(isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"}) for edit in edits)
    return not context_management


class _ToolChoiceFields(RequestFields):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: OptionalFlag = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise FieldError("name", "goes with the type tool, and only with that")
        return self

    def choice(self, callable_names: tuple[str, ...] | None) -> ToolChoice:
        if self.name is not None:
            if callable_names is not None and self.name not in callable_names:
                raise FieldError("tool_choice", f"names {self.name[:128]!r}, which is not among the tools on offer")
            return ToolChoice(is_required=True, names=(self.name,), is_single=True)
        return ToolChoice(is_required=self.type == "any", names=() if self.type == "none" else callable_names)


class _ThinkingFields(RequestFields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None  # None leaves it to the server
    budget_tokens: Annotated[int | None, integer(0)] = None
    display: str = "summarized"


class _OutputFormat(RequestFields):
    type: Literal["json_schema"]
    json_schema: Json = Field(validation_alias="schema")


class _OutputConfig(RequestFields):
    effort: str | None = None
    format: _OutputFormat | None = None


class MessagesFields(RequestFields):
    """The own fields of /v1/messages."""

    unsupported = (
        UnsupportedField(
            "context_management", "a conversation that the server edits", is_off=_keeps_whole_conversation
        ),
        UnsupportedField("compaction", "a compacted conversation"),
        UnsupportedField("thread", "a stored conversation"),
        UnsupportedField("mcp_servers", "tools that the server calls"),
        UnsupportedField("container", "code that the server runs"),
    )

    system: Any = ""
    messages: Annotated[list[Any], Field(max_length=MAX_MESSAGES)]
    tools: list[AnthropicToolFields] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoiceFields = Field(default_factory=_ToolChoiceFields)
    thinking: _ThinkingFields = Field(default_factory=_ThinkingFields)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _OutputFormat | None = None  # the earlier name of `output_config.format`
    stop_sequences: Annotated[tuple[str, ...], strings(MAX_STOPS, MAX_STOP_CHARACTERS)] = ()
    chat_template_kwargs: Json = Field(default_factory=dict)
    # These change no answer.
    cache_control: Any = None
    metadata: Any = None

    def chat(self) -> ChatPrompt:
        conversation = Conversation(self.system, self.messages, self.tools, self.tool_choice.name)
        is_serial = self.tool_choice.disable_parallel_tool_use
        switch = {} if self.thinking.type is None else {"enable_thinking": self.thinking.type != "disabled"}
        effort = {} if self.output_config.effort is None else {"reasoning_effort": self.output_config.effort}
        return ChatPrompt(
            messages=conversation.messages,
            tools=conversation.tools,
            tool_choice=self.tool_choice.choice(conversation.callable_names),
            parallel_tool_calls=None if is_serial is None else not is_serial,
            template_variables={**switch, **effort, **self.chat_template_kwargs},
            reasoning_format="auto",  # Reasoning is always a block of its own.
        )

    def constraint(self) -> AnswerConstraint | None:
        output_format = self.output_config.format or self.output_format
        if output_format is None:
            return None
        field = "output_config.format" if self.output_config.format else "output_format"
        with within_field(field):
            return AnswerConstraint(field, GrammarSource("strict_json_schema", json.dumps(output_format.json_schema)))


class MessagesCall:
    """The `Dialect` of /v1/messages."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(MessagesFields)

    def __init__(self, body: Json, deployment: Deployment) -> None:
        shared = SharedFields.parse(body, MessagesFields)
        fields = MessagesFields.parse(body)
        request = shared.one_answer_request(fields.chat(), fields.constraint())
        limits = request.limits
        if fields.thinking.budget_tokens is not None:
            limits = replace(limits, reasoning_tokens=fields.thinking.budget_tokens)
        self.request = replace(
            request, stops=tuple(dict.fromkeys(fields.stop_sequences + request.stops)), limits=limits
        )
        self._shows_reasoning = fields.thinking.display != "omitted"
        self._deployment = deployment

    def formatter(self, prepared: PreparedGeneration) -> MessageFormatter:
        return MessageFormatter(self._deployment, prepared, self._shows_reasoning)


ROUTES = (
    generation_route("/v1/messages", MessagesCall),
    token_count_route(
        "/v1/messages/count_tokens", MessagesCall.field_names, lambda body: MessagesFields.parse(body).chat()
    ),
)
