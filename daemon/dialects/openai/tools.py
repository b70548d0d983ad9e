"""Parses the `tools` and `tool_choice` of OpenAI's chats and responses."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from treadle.daemon.chat.tools import MAX_TOOLS, Tool, ToolChoice, checked_tool_name
from treadle.daemon.fields.constraints import MAX_GRAMMAR_CHARACTERS
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag
from treadle.daemon.fields.unsupported import asks_for


def _check_function_type(tool_type: str) -> str:
    if tool_type != "function":
        raise ValueError(asks_for(f"a tool of type {tool_type[:64]!r}"))
    return tool_type


def _check_object_schema(parameters: Json) -> Json:
    if parameters.get("type", "object") != "object":
        raise ValueError("must be a schema of type object")
    return parameters


FunctionType = Annotated[str, AfterValidator(_check_function_type)]


class _FunctionFields(RequestFields):
    name: Annotated[str, AfterValidator(checked_tool_name)]
    description: str = ""
    parameters: Annotated[Json, AfterValidator(_check_object_schema)] = Field(default_factory=dict)
    strict: Flag = False

    def tool(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(self.name, self.description, parameters, self.strict)


class ToolFields(RequestFields):
    type: FunctionType = "function"
    function: _FunctionFields

    def tool(self) -> Tool:
        return self.function.tool()


class _ToolType(RequestFields):
    type: FunctionType = "function"


class FlatToolFields(_FunctionFields, _ToolType):
    """A tool in the Responses API, where a function's fields stand beside its type. The type is checked first."""


def distinct_tools(listed: Sequence[ToolFields | FlatToolFields]) -> tuple[Tool, ...]:
    """The tools, each once. One that is listed twice is no fault, but two different ones with one name are."""
    tools: dict[str, Tool] = {}
    for index, fields in enumerate(listed):
        tool = fields.tool()
        if tools.setdefault(tool.name, tool) != tool:
            name_field = "function.name" if isinstance(fields, ToolFields) else "name"
            raise FieldError(f"tools[{index}].{name_field}", f"repeats {tool.name!r} for another tool")
    if len(json.dumps([tool.parameters for tool in tools.values()], ensure_ascii=False)) > MAX_GRAMMAR_CHARACTERS:
        raise FieldError("tools", f"may hold at most {MAX_GRAMMAR_CHARACTERS} characters of parameters")
    return tuple(tools.values())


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
