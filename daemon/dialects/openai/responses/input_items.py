"""Reads the `input` of a call to /v1/responses as a chat's messages."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from treadle.daemon.chat.messages import ChatMessage, ToolCall
from treadle.daemon.dialects.opaque_reasoning import unpack_reasoning
from treadle.daemon.dialects.openai.messages import MAX_CALLS, MAX_MESSAGES, CallArguments, MessageFields
from treadle.daemon.dialects.openai.responses.tools import TOOL_SEARCH, ResponseTool, function_name, read_tools
from treadle.daemon.fields.content_parts import MessageContent, read_content
from treadle.daemon.fields.errors import FieldError, within_field
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.unsupported import asks_for
from treadle.daemon.preprocessing.grammars import INPUT_ARGUMENT

# What hosted tools did in a conversation that began on another server. The text that follows has their results.
_HOSTED_ITEM_TYPES = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools")


@dataclass(frozen=True, slots=True)
class InputItem:
    """One item of a conversation: a message or a part of one, and any tools that it defines."""

    message: ChatMessage
    tools: tuple[ResponseTool, ...] = ()


class _ReasoningPart(RequestFields):
    text: str


class _ReasoningItem(RequestFields):
    content: tuple[_ReasoningPart, ...] = ()
    encrypted_content: Annotated[str, PlainValidator(unpack_reasoning)] = ""
    summary: tuple[_ReasoningPart, ...] = ()

    def message(self) -> ChatMessage:
        content, summary = ("\n".join(part.text for part in parts) for parts in (self.content, self.summary))
        return ChatMessage("assistant", reasoning=content or self.encrypted_content or summary)


class _CallItem(RequestFields):
    call_id: str = ""
    name: str
    namespace: str = ""
    arguments: CallArguments = Field(default_factory=dict)
    input: str | None = None  # a custom tool's, in place of arguments

    def message(self) -> ChatMessage:
        arguments = self.arguments if self.input is None else {INPUT_ARGUMENT: self.input}
        call = ToolCall(function_name(self.name, self.namespace), arguments, self.call_id)
        return ChatMessage("assistant", tool_calls=(call,))


class _CallOutputItem(RequestFields):
    call_id: str = ""
    output: Annotated[MessageContent, PlainValidator(read_content)] = MessageContent("")

    def message(self) -> ChatMessage:
        return ChatMessage("tool", self.output.text, tool_call_id=self.call_id, images=self.output.images)


def read_items(given: Any, find_item: Callable[[str], InputItem | None]) -> list[InputItem]:
    """The items of `input`, which may also be a user's text. `find_item` looks up a stored item by its id."""
    if isinstance(given, str):
        return [InputItem(ChatMessage("user", given))]
    if not isinstance(given, list) or len(given) > MAX_MESSAGES:
        raise FieldError("input", f"must be a string, or a list of at most {MAX_MESSAGES} items")
    items = []
    referenced_ids: set[str] = set()
    for index, item in enumerate(given):
        with within_field(f"input[{index}]"):
            if not isinstance(item, dict):
                raise ValueError("must be an object")
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                items.append(_referenced_item(str(item.get("id")), referenced_ids, find_item))
            elif item.get("type") not in _HOSTED_ITEM_TYPES:
                items.append(read_item(item))
    return items


def read_item(item: Json) -> InputItem:
    match item.get("type") or "message":
        case "message":
            return InputItem(MessageFields.parse(item).message())
        case "reasoning":
            return InputItem(_ReasoningItem.parse(item).message())
        case "function_call" | "custom_tool_call":
            return InputItem(_CallItem.parse(item).message())
        case "tool_search_call":
            return InputItem(_CallItem.parse(item | {"name": TOOL_SEARCH}).message())
        case "function_call_output" | "custom_tool_call_output":
            return InputItem(_CallOutputItem.parse(item).message())
        case "tool_search_output":
            return _defining_tools(_CallOutputItem.parse(item).message(), item)
        case "additional_tools":
            return _defining_tools(ChatMessage("system"), item)
        case item_type:
            raise FieldError("type", asks_for(f"an item of type {str(item_type)[:64]!r}"))


def messages_of(items: Iterable[InputItem]) -> list[ChatMessage]:
    """The items as messages. The items of one assistant's turn become one message."""
    messages: list[ChatMessage] = []
    for item in items:
        message = item.message
        if messages and _continues_turn(messages[-1], message):
            message = _joined(messages.pop(), message)
        if len(message.tool_calls) > MAX_CALLS:
            raise FieldError("input", f"may hold at most {MAX_CALLS} calls in one turn")
        messages.append(message)
    return messages


def _referenced_item(id: str, referenced_ids: set[str], find_item: Callable[[str], InputItem | None]) -> InputItem:
    """Each item may be referred to once, or a small body could stand for any amount of text."""
    if id in referenced_ids:
        raise FieldError("id", "repeats an earlier reference")
    referenced_ids.add(id)
    item = find_item(id)
    if item is None:
        raise FieldError("id", "names no stored item: send the item itself")
    return item


def _defining_tools(message: ChatMessage, item: Json) -> InputItem:
    tools = tuple(read_tools("tools", item.get("tools")))
    definitions = "\n".join(offered.tool.as_text() for offered in tools)
    return InputItem(replace(message, content=definitions, images=()), tools)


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
