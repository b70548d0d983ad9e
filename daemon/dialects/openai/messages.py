"""Parses the `messages` of OpenAI's chats."""

import sys
from operator import not_
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from treadle.daemon.chat.messages import ChatMessage, Role, ToolCall
from treadle.daemon.dialects.openai.tools import FunctionType
from treadle.daemon.fields.content_parts import MessageContent, read_content
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.images import ImageList
from treadle.daemon.fields.json_body import Json, decode_body
from treadle.daemon.fields.model import Neutral, RequestFields, spelt
from treadle.daemon.fields.types import read_object, read_text
from treadle.daemon.fields.unsupported import LEGACY_FUNCTIONS, UnsupportedField, asks_for
from treadle.workers.protocol.errors import InputError

MAX_MESSAGES = 16384
MAX_CALLS = 128  # in one message
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


def _read_role(value: Any) -> Role:
    if value == "function":
        raise ValueError(asks_for(LEGACY_FUNCTIONS))
    if read_text(value) not in ROLES:
        raise ValueError(f"must be one of {', '.join(ROLES)}")
    return ROLES[value]


def _read_arguments(value: Any) -> Json | str:
    """A call's arguments, as the object that templates want.

    A call that was cut short holds no valid object. Its text is kept, since a refusal would end the chat for good.
    """
    if not isinstance(value, str):
        return read_object(value)
    try:
        return decode_body(value.encode(), sys.float_info.max) if value.strip() else {}
    except InputError:
        return value


CallArguments = Annotated[Json | str, PlainValidator(_read_arguments)]


class _CalledFunction(RequestFields):
    name: str
    arguments: CallArguments = Field(default_factory=dict)


class _ToolCallFields(RequestFields):
    id: str = ""
    type: FunctionType = "function"
    function: _CalledFunction


class MessageFields(RequestFields):
    unsupported = (
        UnsupportedField("function_call", LEGACY_FUNCTIONS),
        UnsupportedField("audio", "audio"),
    )

    role: Annotated[Role, PlainValidator(_read_role)]
    content: Annotated[MessageContent | None, PlainValidator(read_content)] = None
    refusal: Annotated[str, PlainValidator(lambda given: read_content(given).text)] = ""
    images: ImageList = ()  # as Ollama's clients attach them. They go before the content
    name: str = ""
    reasoning_content: Annotated[str, spelt("reasoning_content", "reasoning"), Neutral(not_)] = ""
    tool_calls: Annotated[tuple[_ToolCallFields, ...], Field(max_length=MAX_CALLS)] = ()
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        may_be_empty = self.role in ("assistant", "tool")  # A function may return nothing.
        if self.content is None and not self.refusal and not may_be_empty:
            raise FieldError("content", "is required")
        if self.content and self.content.reasoning and self.role != "assistant":
            raise FieldError("content", "has a part with reasoning, which belongs in an assistant's message")
        if self.role == "assistant" and (self.images or (self.content and self.content.images)):
            raise FieldError("content", "has an image, which cannot be in an assistant's message")
        if self.tool_calls and self.role != "assistant":
            raise FieldError("tool_calls", "belong in an assistant's message")
        return self

    def message(self) -> ChatMessage:
        content = self.content or MessageContent("")
        markers = "".join(image.marker for image in self.images)
        text = markers + "\n".join(filter(None, (content.text, self.refusal)))
        distinct_reasonings = dict.fromkeys((self.reasoning_content, content.reasoning))  # A gateway may send both.
        reasoning = "\n".join(filter(None, distinct_reasonings))
        calls = tuple(ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls)
        return ChatMessage(
            self.role, text, self.name, reasoning, calls, self.tool_call_id, self.images + content.images
        )


def _not_empty(messages: list[MessageFields]) -> list[MessageFields]:
    if not messages:
        raise ValueError("must hold a message")
    return messages


MessageList = Annotated[list[MessageFields], Field(max_length=MAX_MESSAGES, fail_fast=True), AfterValidator(_not_empty)]
