"""Reads the `system`, `messages` and `tools` of Anthropic's API as a chat's messages and tools.

Marks for Anthropic's own cache, `cache_control`, are passed over. The prefix cache needs none.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator

from treadle.daemon.chat.messages import ChatMessage, ToolCall, with_one_system_message
from treadle.daemon.chat.tools import Tool, distinct_tools
from treadle.daemon.dialects.opaque_reasoning import unpack_reasoning
from treadle.daemon.dialects.openai.messages import MAX_CALLS
from treadle.daemon.dialects.openai.tools import ToolName, ToolParameters
from treadle.daemon.fields.content_parts import MessageContent, join_parts
from treadle.daemon.fields.errors import FieldError, within_field
from treadle.daemon.fields.images import read_image_part
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag
from treadle.daemon.fields.unsupported import asks_for

MAX_DEFINITION_CHARACTERS = 4 << 20  # A short reference stands for a whole definition, each time that it occurs.

# Claude Code opens its system prompt with this line, whose value may change in every request.
_BILLING_HEADER = "x-anthropic-billing-header:"
_FAILED_RESULT_PREFIX = "Error: "  # Templates have no other way to show `is_error`.


def _check_tool_type(tool_type: str) -> str:
    if tool_type == "function":
        raise ValueError("is that of OpenAI's tools: here a tool has a name and an input_schema, and needs no type")
    if tool_type != "custom":
        raise ValueError(asks_for(f"Anthropic's own tool {tool_type[:64]!r}"))
    return tool_type


class AnthropicToolFields(RequestFields):
    type: Annotated[str, AfterValidator(_check_tool_type)] = "custom"
    name: ToolName
    description: str = ""
    input_schema: ToolParameters
    strict: Flag = False
    defer_loading: Flag = False  # The model is shown it only where a message refers to it.

    @model_validator(mode="before")
    @classmethod
    def _refuse_misnamed_schema(cls, given: Any) -> Any:
        """A schema under OpenAI's or MCP's name would be passed over, and leave the tool with no arguments."""
        if isinstance(given, dict) and given.get("input_schema") is None:
            for name in ("parameters", "inputSchema"):
                if given.get(name):
                    raise FieldError(name, "must be named input_schema in this API")
        return given

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict, self.defer_loading)


class Conversation:
    """The messages and tools of one call. The tool named `forced_name` is shown even if it is deferred."""

    def __init__(
        self, system: Any, messages: Sequence[Any], tools: Sequence[AnthropicToolFields], forced_name: str | None
    ) -> None:
        declared = distinct_tools((f"tools[{index}].name", fields.tool()) for index, fields in enumerate(tools))
        self._tools = {tool.name: tool for tool in declared}
        self._offered_names = {tool.name for tool in declared if not tool.is_defined_in_message}
        self._shown_names = set(self._offered_names)
        self._definition_characters = 0
        with within_field("system"):
            read = [ChatMessage("system", self._read_system(system))]
        for index, message in enumerate(messages):
            with within_field(f"messages[{index}]"):
                read += self._read_message(message)
        self.messages = with_one_system_message(read)
        if not self.messages:
            raise FieldError("messages", "must hold a message")
        if forced_name in self._tools and forced_name not in self._shown_names:
            self._tools[forced_name] = replace(self._tools[forced_name], is_defined_in_message=False)
            self._offer(forced_name)

        self.tools = distinct_tools(("tools", tool) for name, tool in self._tools.items() if name in self._shown_names)
        # The tools that no message has withdrawn, or None if that is all of them.
        self.callable_names = None if self._offered_names == self._shown_names else tuple(sorted(self._offered_names))

    def _read_system(self, system: Any) -> str:
        texts = (self._read_text(block) for block in _blocks(system))
        without_header = (text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)
        return "\n".join(filter(None, without_header))

    def _read_message(self, message: Any) -> list[ChatMessage]:
        if not isinstance(message, dict):
            raise ValueError("must be an object")
        role = message.get("role")
        if role not in ("user", "assistant", "system"):
            raise FieldError("role", "must be user, assistant or system")
        with within_field("content"):
            blocks = _blocks(message.get("content"))
            if role == "assistant":
                return [self._read_answer(blocks)]
            # A result answers the turn before it, so it goes before any text, wherever it stands in its message.
            results = [self._read_result(block) for block in blocks if block.get("type") == "tool_result"]
            others = [block for block in blocks if block.get("type") != "tool_result"]
            content = self._read_content(others)
        return [*results, ChatMessage(role, content.text, images=content.images)] if others or not results else results

    def _read_content(self, blocks: list[dict[str, Any]]) -> MessageContent:
        return join_parts([read_image_part(block) or self._read_text(block) for block in blocks])

    def _read_answer(self, blocks: list[dict[str, Any]]) -> ChatMessage:
        texts = []
        reasonings = []
        calls = []
        for block in blocks:
            match block:
                case {"type": "thinking", "thinking": str(reasoning)}:
                    reasonings.append(reasoning or unpack_reasoning(block.get("signature")))
                case {"type": "redacted_thinking"}:  # It is encrypted, for the server that wrote it.
                    pass
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                    calls.append(ToolCall(name, arguments, call_id))
                case {"type": "tool_use"}:
                    raise ValueError("has a tool_use block that lacks an id, a name or an object as its input")
                case _:
                    texts.append(self._read_text(block))
        if len(calls) > MAX_CALLS:
            raise ValueError(f"may hold at most {MAX_CALLS} calls")
        reasoning = "\n".join(filter(None, reasonings))
        return ChatMessage("assistant", "\n".join(texts), reasoning=reasoning, tool_calls=tuple(calls))

    def _read_result(self, block: dict[str, Any]) -> ChatMessage:
        call_id = block.get("tool_use_id")
        if not isinstance(call_id, str):
            raise ValueError("has a tool_result block with no tool_use_id")
        content = block.get("content") or []
        if not isinstance(content, str | list):
            raise ValueError("has a tool_result block whose content is neither a string nor a list of blocks")
        result = self._read_content(_blocks(content))
        prefix = _FAILED_RESULT_PREFIX if block.get("is_error") else ""
        return ChatMessage("tool", prefix + result.text, tool_call_id=call_id, images=result.images)

    def _read_text(self, block: dict[str, Any]) -> str:
        """The text of any block that is neither reasoning, a call nor a result."""
        match block:
            case {"type": "text", "text": str(text)}:
                return text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _with_headings(block, text)
            case {"type": "document", "source": {"type": "content", "content": content}} | {
                "type": "search_result",
                "content": content,
            }:
                return _with_headings(block, "\n".join(map(self._read_text, _blocks(content))))
            case {"type": "document"}:
                raise ValueError(asks_for("a document that is not plain text"))
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                return self._offer(name)
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": dict(definition)}}:
                tool = replace(AnthropicToolFields.parse(definition).tool(), is_defined_in_message=True)
                self._tools[tool.name] = tool
                return self._offer(tool.name)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                self._offered_names.discard(name)
                return f"The tool {name} can no longer be called."
            case {"type": str(block_type)} if block_type != "text":
                raise ValueError(f"has a block of type {block_type[:64]!r}, which Treadle does not support here")
        raise ValueError('must hold blocks such as {"type": "text", "text": "Hello"}')

    def _offer(self, name: str) -> str:
        """Let the model call a tool from here on, and return the text that tells it so."""
        if name not in self._tools:
            return f"The tool {name} is not available."
        self._offered_names.add(name)
        self._shown_names.add(name)
        definition = self._tools[name].as_text()
        self._definition_characters += len(definition)
        if self._definition_characters > MAX_DEFINITION_CHARACTERS:
            raise ValueError(f"refers to tools whose definitions pass {MAX_DEFINITION_CHARACTERS} characters in all")
        return definition


def _blocks(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise ValueError("must be a string or a list of blocks")
    return content


def _with_headings(block: dict[str, Any], text: str) -> str:
    """A document's text, below whatever says where it is from."""
    headings = (block.get(key) for key in ("title", "source", "context"))
    return "\n".join([*(heading for heading in headings if isinstance(heading, str)), text])
