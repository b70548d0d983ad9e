"""The fields of a call to /v1/responses, and the conversation that they add up to."""

import secrets
import time
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from treadle.daemon.chat.messages import ChatMessage, with_one_system_message
from treadle.daemon.chat.prompt import ChatPrompt
from treadle.daemon.chat.tools import ToolChoice, distinct_tools
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.openai.messages import MAX_MESSAGES
from treadle.daemon.dialects.openai.responses.formatter import ResponseEvents, ResponseFormatter
from treadle.daemon.dialects.openai.responses.input_items import messages_of, read_items
from treadle.daemon.dialects.openai.responses.store import ResponseStore, size_in_memory
from treadle.daemon.dialects.openai.responses.tools import (
    describe_tools,
    offered_tools,
    read_response_tool_choice,
    read_tools,
)
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.fields.constraints import AnswerConstraint, read_response_format
from treadle.daemon.fields.errors import FieldError, within_field
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag, OptionalFlag, integer, read_flag, read_integer, read_text
from treadle.daemon.fields.unsupported import UnsupportedField
from treadle.daemon.generation.builder import PreparedGeneration

_LOGPROBS = "logprobs on this route"
# OpenAI's models are trained on a verbosity. Others are told of it in their system message.
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers short.", "medium": "", "high": "Give detailed answers."}
# The fields that a response repeats, with what it says if they are absent.
_ECHOED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_p": None,
    "truncation": "disabled",
}


def _includes_no_logprobs(names: Any) -> bool:
    return not isinstance(names, list) or "message.output_text.logprobs" not in names


class _ReasoningOptions(RequestFields):
    effort: str | None = None


class _TextOptions(RequestFields):
    format: Json | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"

    def constraint(self) -> AnswerConstraint | None:
        """What `format` asks for. It holds what a chat's `response_format` would."""
        if self.format is None:
            return None
        with within_field("text.format"):
            return AnswerConstraint("text.format", read_response_format(self.format))


class ResponseFields(RequestFields):
    """The own fields of /v1/responses."""

    unsupported = (
        UnsupportedField("conversation", "a conversation object in place of previous_response_id"),
        UnsupportedField("prompt", "a stored prompt"),
        UnsupportedField("background", "a response that is fetched later", read_flag),
        UnsupportedField("context_management", "a compacted conversation"),
        UnsupportedField("truncation", "a truncated conversation", read_text, lambda mode: mode == "disabled"),
        UnsupportedField("top_logprobs", _LOGPROBS, read_integer),
        UnsupportedField("include", _LOGPROBS, is_off=_includes_no_logprobs),
    )

    input: Any = Field(default_factory=list)
    instructions: str = ""
    previous_response_id: str = ""
    store: Flag = True
    max_output_tokens: Annotated[int | None, integer(0)] = None
    text: _TextOptions = Field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    reasoning_effort: str | None = None  # as chat completions spell it
    include: list[str] = Field(default_factory=list)
    chat_template_kwargs: Json = Field(default_factory=dict)
    tools: Any = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, PlainValidator(read_response_tool_choice)] = ToolChoice()
    parallel_tool_calls: OptionalFlag = None
    # These change no answer.
    metadata: Any = None
    client_metadata: Any = None
    prompt_cache_key: Any = None


class ResponseConversation:
    """A call's input after the stored response that it follows, with the tools that the model is offered."""

    def __init__(self, fields: ResponseFields, store: ResponseStore) -> None:
        self._fields = fields
        self._new_items = read_items(fields.input, store.find_item)
        self._previous = store.find(fields.previous_response_id)
        if fields.previous_response_id and not self._previous:
            complaint = "names no stored response: it was deleted, has expired, or was made with store false"
            raise FieldError("previous_response_id", complaint, code="previous_response_not_found")
        self.items = (*(self._previous.conversation if self._previous else ()), *self._new_items)
        if not 0 < len(self.items) <= MAX_MESSAGES:
            raise FieldError("input", f"must make a conversation of 1 to {MAX_MESSAGES} items")
        loaded_tools = [tool for item in self.items for tool in item.tools]
        self.tools = offered_tools(read_tools("tools", fields.tools), loaded_tools)

    def size_in_memory(self) -> int:
        return size_in_memory(self._new_items) + (self._previous.conversation_bytes if self._previous else 0)

    def chat(self) -> ChatPrompt:
        fields = self._fields
        instructions = (fields.instructions, _VERBOSITY_INSTRUCTIONS[fields.text.verbosity])
        messages = [*(ChatMessage("system", text) for text in instructions), *messages_of(self.items)]
        return ChatPrompt(
            messages=with_one_system_message(messages) or (ChatMessage("system"),),
            tools=distinct_tools(("tools", offered.tool) for offered in self.tools.values()),
            tool_choice=fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            continue_final_message=False,
            template_variables=fields.chat_template_kwargs,
            reasoning_effort=fields.reasoning.effort or fields.reasoning_effort,
            reasoning_format="auto",  # Reasoning is always an item of its own.
        )


class ResponseCall:
    """The `Dialect` of /v1/responses."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(ResponseFields)

    def __init__(self, body: Json, deployment: Deployment, store: ResponseStore) -> None:
        shared = SharedFields.parse(body, ResponseFields)
        fields = ResponseFields.parse(body)
        self._conversation = ResponseConversation(fields, store)
        self.request = shared.one_answer_request(self._conversation.chat(), fields.text.constraint())
        if fields.max_output_tokens is not None:
            self.request = replace(self.request, max_tokens=fields.max_output_tokens)
        self.events = _new_events(body, fields, deployment.model.name)
        self._fields = fields
        self._deployment = deployment
        self._store = store

    def formatter(self, prepared: PreparedGeneration) -> ResponseFormatter:
        assert prepared.expected_answer
        conversation = self._conversation
        input_bytes = conversation.size_in_memory() if self._fields.store else 0  # Here it is off the event loop.

        def save(response: Json) -> None:
            if self._fields.store:
                self._store.save(response, conversation.items, input_bytes)

        packs_reasoning = "reasoning.encrypted_content" in self._fields.include
        model = self._deployment.model
        return ResponseFormatter(
            model, self.events, prepared.expected_answer, conversation.tools, packs_reasoning, save
        )


def _new_events(body: Json, fields: ResponseFields, model_name: str) -> ResponseEvents:
    head: Json = {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name,
        "store": fields.store,
        "parallel_tool_calls": fields.parallel_tool_calls is not False,
        "tools": (),
        "status": "in_progress",
        "output": (),
        "error": None,
        "incomplete_details": None,
        "usage": None,
    }
    echoed = {name: body[name] for name in _ECHOED_FIELDS if body.get(name) is not None}
    return ResponseEvents(head | _ECHOED_FIELDS, echoed | {"tools": describe_tools(fields.tools)})
