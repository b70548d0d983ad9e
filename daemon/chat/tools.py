"""The tools that a chat offers, and which of them the model may or must call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.preprocessing.grammars import ArgumentSchema
from treadle.workers.text.chat.tool_formats import TOOL_NAME_PATTERN

MAX_TOOLS = 256


def checked_tool_name(name: str) -> str:
    """The name, if every format of tool calls can hold it."""
    if not re.fullmatch(TOOL_NAME_PATTERN, name):
        raise ValueError("must be from 1 to 128 ASCII letters, digits and the characters _ - . : /")
    return name


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model can call."""

    name: str
    description: str
    parameters: Json  # a JSON schema
    is_strict: bool

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def argument_schema(self) -> ArgumentSchema:
        """What a call must match."""
        return ArgumentSchema(self.parameters | {"type": "object"}, self.is_strict)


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
