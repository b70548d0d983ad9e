"""Reads the `input` of a call to /v1/responses as a chat's messages."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from treadle.daemon.chat.messages import ChatMessage, ToolCall
from treadle.daemon.dialects.openai.messages import MAX_CALLS, MAX_MESSAGES, CallArguments, MessageFields
from treadle.daemon.fields.content_parts import read_content
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.unsupported import asks_for


class _ReasoningPart(RequestFields):
    text: str


class _ReasoningItem(RequestFields):
    content: tuple[_ReasoningPart, ...] = ()
    summary: tuple[_ReasoningPart, ...] = ()

    def message(self) -> ChatMessage:
        parts = self.content or self.summary
        return ChatMessage("assistant", reasoning="\n".join(part.text for part in parts))


class _CallItem(RequestFields):
    call_id: str = ""
    name: str
    arguments: CallArguments = Field(default_factory=dict)

    def message(self) -> ChatMessage:
        return ChatMessage("assistant", tool_calls=(ToolCall(self.name, self.arguments, self.call_id),))


class _CallOutputItem(RequestFields):
    call_id: str = ""
    output: Annotated[str, PlainValidator(lambda given: read_content(given).text)] = ""

    def message(self) -> ChatMessage:
        return ChatMessage("tool", self.output, tool_call_id=self.call_id)


_ITEM_TYPES: dict[str, type[MessageFields | _ReasoningItem | _CallItem | _CallOutputItem]] = {
    "message": MessageFields,
    "reasoning": _ReasoningItem,
    "function_call": _CallItem,
    "function_call_output": _CallOutputItem,
}


def read_input(given: Any) -> list[ChatMessage]:
    """The messages in a user's text, or in a list of items. The items of one assistant's turn become one message."""
    if isinstance(given, str):
        return [ChatMessage("user", given)]
    if not isinstance(given, list) or not 0 < len(given) <= MAX_MESSAGES:
        raise FieldError("input", f"must be a string, or a list of 1 to {MAX_MESSAGES} items")
    messages: list[ChatMessage] = []
    for index, item in enumerate(given):
        message = _read_item(f"input[{index}]", item)
        if messages and _continues_turn(messages[-1], message):
            message = _joined(messages.pop(), message)
        if len(message.tool_calls) > MAX_CALLS:
            raise FieldError("input", f"may hold at most {MAX_CALLS} calls in one turn")
        messages.append(message)
    return messages


def _read_item(field: str, item: Any) -> ChatMessage:
    if not isinstance(item, dict):
        raise FieldError(field, "must be an object")
    item_type = str(item.get("type") or "message")
    if item_type not in _ITEM_TYPES:
        raise FieldError(f"{field}.type", asks_for(f"an item of type {item_type[:64]!r}"))
    try:
        return _ITEM_TYPES[item_type].parse(item).message()
    except FieldError as error:
        raise FieldError(f"{field}.{error.field}", error.complaint) from None


def _continues_turn(earlier: ChatMessage, later: ChatMessage) -> bool:
    """Whether two neighbours are parts of one assistant's turn, which has at most one text and one reasoning."""
    repeats_a_part = (earlier.content and later.content) or (earlier.reasoning and later.reasoning)
    return earlier.role == later.role == "assistant" and not repeats_a_part


def _joined(earlier: ChatMessage, later: ChatMessage) -> ChatMessage:
    return replace(
        earlier,
        content=earlier.content or later.content,
        reasoning=earlier.reasoning or later.reasoning,
        tool_calls=earlier.tool_calls + later.tool_calls,
    )
