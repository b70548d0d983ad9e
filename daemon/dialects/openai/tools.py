"""Parses the `tools` and `tool_choice` of OpenAI's chats. The other chat APIs have parts of the same shape."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from treadle.daemon.chat.tools import MAX_TOOLS, Tool, ToolChoice, checked_parameters, checked_tool_name, distinct_tools
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag
from treadle.daemon.fields.unsupported import asks_for


def _check_function_type(tool_type: str) -> str:
    if tool_type != "function":
        raise ValueError(asks_for(f"a tool of type {tool_type[:64]!r}"))
    return tool_type


FunctionType = Annotated[str, AfterValidator(_check_function_type)]
ToolName = Annotated[str, AfterValidator(checked_tool_name)]
ToolParameters = Annotated[
    Json, AfterValidator(checked_parameters), Field(default_factory=lambda: checked_parameters({}))
]


class FunctionFields(RequestFields):
    name: ToolName
    description: str = ""
    parameters: ToolParameters
    strict: Flag = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class ToolFields(RequestFields):
    type: FunctionType = "function"
    function: FunctionFields


def listed_tools(listed: Sequence[ToolFields]) -> tuple[Tool, ...]:
    return distinct_tools((f"tools[{index}].function.name", tool.function.tool()) for index, tool in enumerate(listed))


def read_tool_choice(value: Any) -> ToolChoice:
    match value:
        case "auto" | "":
            return ToolChoice()
        case "none":
            return ToolChoice(names=())
        case "required" | "any":
            return ToolChoice(is_required=True)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(named)}}:
            if len(named) > MAX_TOOLS:
                raise ValueError(f"may name at most {MAX_TOOLS} tools")
            return ToolChoice(is_required=mode == "required", names=tuple(map(_chosen_name, named)))
    return ToolChoice(is_required=True, names=(_chosen_name(value),), is_single=True)


def _chosen_name(value: Any) -> str:
    match value:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError('must be none, auto, required, or like {"type": "function", "function": {"name": "get_time"}}')


# Front ends send any empty value for no tools.
ToolList = Annotated[
    list[ToolFields], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(lambda tools: tools or [])
]
ToolChoiceField = Annotated[ToolChoice, PlainValidator(read_tool_choice)]
