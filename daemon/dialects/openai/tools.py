"""The fields that offer a chat its tools."""

import json
import re
from dataclasses import dataclass
from typing import Any

from treadle.daemon.dialects.openai.messages import function_type, objects
from treadle.daemon.fields.constraints import MAX_GRAMMAR_CHARACTERS
from treadle.daemon.fields.model import REQUIRED, BadValueError, Field, Table, flag, mapping, text
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.workers.text.chat.tool_formats import NAME

MAX_TOOLS = 256
_OPENERS = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref"}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Json
    strict: bool

    @property
    def shown(self) -> Json:
        """As templates see it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @property
    def schema(self) -> Json:
        """A function takes no argument that it does not name, unless its schema speaks of others."""
        is_closed = "properties" in self.parameters and _OPENERS.isdisjoint(self.parameters)
        return self.parameters | {"type": "object"} | ({"additionalProperties": False} if is_closed else {})


@dataclass(frozen=True, slots=True)
class ToolChoice:
    required: bool = False
    names: tuple[str, ...] | None = None  # None allows all
    single: bool = False

    def among(self, tools: list[Tool]) -> list[Tool]:
        """Those that may be called."""
        if unknown := set(self.names or ()) - {tool.name for tool in tools}:
            raise FieldError("tool_choice", f"names {min(unknown)[:128]!r}, which is not among the tools")
        allowed = [tool for tool in tools if self.names is None or tool.name in self.names]
        if self.required and not allowed:
            raise FieldError("tool_choice", "requires a call, but there are no tools")
        return allowed


def _name(value: Any) -> str:
    if not re.fullmatch(NAME, text(value)):
        raise BadValueError("must be from 1 to 128 ASCII letters, digits and the characters _ - . : /")
    return str(value)


def _parameters(value: Any) -> Json:
    if mapping(value).get("type", "object") != "object":
        raise BadValueError("must be a schema of type object")
    return value or _NO_PARAMETERS


_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
TOOL = Table(Field("type", function_type), Field("function", mapping, REQUIRED))
FUNCTION = Table(
    Field("name", _name, REQUIRED),
    Field("description", text, ""),
    Field("parameters", _parameters, _NO_PARAMETERS),
    Field("strict", flag, False),
)


def _tools(value: Any) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for index, each in enumerate(objects(value or [], MAX_TOOLS)):
        tool = Tool(**FUNCTION.parse(TOOL.parse(each, f"tools[{index}].")["function"], f"tools[{index}].function."))
        if tools.setdefault(tool.name, tool) != tool:
            raise FieldError(f"tools[{index}].function.name", f"repeats {tool.name!r} for another tool")
    if len(json.dumps([tool.parameters for tool in tools.values()], ensure_ascii=False)) > MAX_GRAMMAR_CHARACTERS:
        raise BadValueError(f"may hold at most {MAX_GRAMMAR_CHARACTERS} characters of parameters")
    return list(tools.values())


def _tool_choice(value: Any) -> ToolChoice:
    match value:
        case "auto" | "":
            return ToolChoice()
        case "none":
            return ToolChoice(names=())
        case "required" | "any":
            return ToolChoice(required=True)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(named)}}:
            return ToolChoice(mode == "required", tuple(map(_chosen_name, objects(named, MAX_TOOLS))))
    return ToolChoice(True, (_chosen_name(value),), single=True)


def _chosen_name(value: Any) -> str:
    match value:
        case {"function": {"name": str(name)}}:
            return name
    raise BadValueError('must be none, auto, required, or like {"type": "function", "function": {"name": "get_time"}}')


TOOL_FIELDS = (
    Field("tools", _tools, []),
    Field("tool_choice", _tool_choice, ToolChoice()),
    Field("parallel_tool_calls", flag),
)
