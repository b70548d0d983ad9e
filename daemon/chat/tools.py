"""The tools that a chat offers, and which of them the model may or must call."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.preprocessing.grammars import ArgumentSchema, InputGrammar
from treadle.workers.text.chat.tool_calls.spelling import TOOL_NAME_PATTERN

MAX_TOOLS = 512
MAX_PARAMETERS_CHARACTERS = 1 << 20  # of all the tools' schemas, as JSON


def checked_tool_name(name: str) -> str:
    """The name, if every format of tool calls can hold it."""
    if not re.fullmatch(TOOL_NAME_PATTERN, name):
        raise ValueError("must be from 1 to 128 ASCII letters, digits and the characters _ - . : /")
    return name


def checked_parameters(parameters: Json) -> Json:
    """The schema of a tool's arguments, which must be an object. An empty schema means that it takes none."""
    if parameters.get("type", "object") != "object":
        raise ValueError("must be a schema of type object")
    return parameters or {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model can call."""

    name: str
    description: str
    parameters: Json  # a JSON schema
    is_strict: bool
    # Agents load some tools in mid-chat. A message then defines the tool, since adding it to the list at the prompt's
    # start would make the whole prompt miss the prefix cache.
    is_defined_in_message: bool = False
    input_grammar: InputGrammar | None = None  # what its one string argument must match

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def as_text(self) -> str:
        """Its definition, for a message."""
        return f"<function>{json.dumps(self.for_template()['function'], ensure_ascii=False)}</function>"

    def argument_schema(self) -> ArgumentSchema:
        """What a call must match."""
        return ArgumentSchema(self.parameters | {"type": "object"}, self.is_strict, self.input_grammar)


def distinct_tools(tools: Iterable[tuple[str, Tool]]) -> tuple[Tool, ...]:
    """The tools, each once. One that is listed twice is no fault, but two different ones with one name are.

    Each tool comes with the field of its name, for that error.
    """
    by_name: dict[str, Tool] = {}
    for name_field, tool in tools:
        if by_name.setdefault(tool.name, tool) != tool:
            raise FieldError(name_field, f"repeats {tool.name!r} for another tool")
        if len(by_name) > MAX_TOOLS:
            raise FieldError("tools", f"may hold at most {MAX_TOOLS} items")
    schemas = [(tool.parameters, tool.input_grammar) for tool in by_name.values()]
    if len(json.dumps(schemas, ensure_ascii=False)) > MAX_PARAMETERS_CHARACTERS:
        raise FieldError("tools", f"may hold at most {MAX_PARAMETERS_CHARACTERS} characters of parameters")
    return tuple(by_name.values())


def tools_to_list(tools: Sequence[Tool]) -> Sequence[Tool]:
    """The tools that a template is given. It must get some, or it would not say how to call any."""
    return [tool for tool in tools if not tool.is_defined_in_message] or tools


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Which tools the model may call, and whether it must."""

    is_required: bool = False
    names: tuple[str, ...] | None = None  # None allows all
    is_single: bool = False  # exactly one call

    def callable_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        if unknown := set(self.names or ()) - {tool.name for tool in tools}:
            raise FieldError("tool_choice", f"names {min(unknown)[:128]!r}, which is not among the tools")
        allowed = [tool for tool in tools if self.names is None or tool.name in self.names]
        if self.is_required and not allowed:
            raise FieldError("tool_choice", "requires a call, but there are no tools")
        return allowed
