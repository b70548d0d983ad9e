"""Reads the tools of the Responses API. A model sees each of them as a function.

A `custom` tool, which takes free text, becomes a function with one string argument. A `tool_search` that the client
runs becomes a function of that name. The tools of a `namespace` get its name before their own. A hosted tool, such as
`web_search`, is not offered at all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from treadle.daemon.chat.tools import MAX_TOOLS, Tool, ToolChoice, checked_tool_name, distinct_tools
from treadle.daemon.dialects.openai.tools import FunctionFields, ToolName, read_tool_choice
from treadle.daemon.fields.constraints import MAX_GRAMMAR_CHARACTERS
from treadle.daemon.fields.errors import FieldError, within_field
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.unsupported import asks_for
from treadle.daemon.preprocessing.grammars import INPUT_ARGUMENT, InputGrammar

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]

TOOL_SEARCH = "tool_search"
# How the types of hosted tools begin. Some end in a date.
_HOSTED_TYPES = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
)


class _InputFormat(RequestFields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)] = ""


class _CustomToolFields(RequestFields):
    name: ToolName
    description: str = ""
    format: _InputFormat = Field(default_factory=_InputFormat)

    def tool(self) -> Tool:
        grammar = InputGrammar(self.format.syntax, self.format.definition) if self.format.type == "grammar" else None
        about_input = "The whole input, as plain text."
        if grammar:
            about_input += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
        properties = {INPUT_ARGUMENT: {"type": "string", "description": about_input}}
        parameters = {"type": "object", "properties": properties, "required": [INPUT_ARGUMENT]}
        return Tool(self.name, self.description, parameters, is_strict=True, input_grammar=grammar)


class _NamespaceFields(RequestFields):
    name: ToolName
    description: str = ""
    tools: Annotated[list[Any], Field(max_length=MAX_TOOLS)]


@dataclass(frozen=True, slots=True)
class ResponseTool:
    """A tool as the model sees it, and how a call of it is reported."""

    tool: Tool
    call_type: CallType
    name: str  # without its namespace
    namespace: str = ""
    is_deferred: bool = False  # The client wants it shown only once a search has found it.


def function_name(name: str, namespace: str = "") -> str:
    """The name by which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def is_hosted(definition: Any) -> bool:
    """Whether a tool is one that OpenAI's own servers would run."""
    match definition:
        case {"type": "tool_search"}:
            return bool(definition.get("execution") != "client")
        case {"type": str(tool_type)}:
            return tool_type.startswith(_HOSTED_TYPES)
    return False


def read_tools(field: str, definitions: Any) -> list[ResponseTool]:
    """The tools in a list of definitions, but for the hosted ones."""
    if not isinstance(definitions, list) or len(definitions) > MAX_TOOLS:
        raise FieldError(field, f"must be a list of at most {MAX_TOOLS} tools")
    tools: list[ResponseTool] = []
    for index, definition in enumerate(definitions):
        with within_field(f"{field}[{index}]"):
            tools += _read_definition(definition)
        if len(tools) > MAX_TOOLS:
            raise FieldError(field, f"may hold at most {MAX_TOOLS} tools")
    return tools


def offered_tools(listed: Sequence[ResponseTool], loaded: Sequence[ResponseTool]) -> dict[str, ResponseTool]:
    """The tools that the model is shown, by function name. `loaded` are those that items of the input define.

    A deferred tool waits for a search to find it. If the client cannot search, it is listed like any other.
    """
    can_search = any(offered.call_type == "tool_search_call" for offered in listed)
    shown = [offered for offered in listed if not (can_search and offered.is_deferred)]
    distinct_tools(("tools", offered.tool) for offered in shown)  # refuses two tools of one name
    tools = {offered.tool.name: offered for offered in shown}
    listed_names = set(tools)
    for offered in loaded:
        if offered.tool.name not in listed_names:  # Of several definitions in the input, the last counts.
            tools[offered.tool.name] = replace(offered, tool=replace(offered.tool, is_defined_in_message=True))
    return tools


def read_response_tool_choice(value: Any) -> ToolChoice:
    """Read `tool_choice` as a chat's is read, once its tools have a chat's shape."""
    match value:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_as_function(tool) for tool in tools if not is_hosted(tool)]}
            value = {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": str(tool_type)} if is_hosted(value):
            raise ValueError(asks_for(f"the hosted tool {tool_type[:64]!r}"))
        case dict():
            value = _as_function(value)
    return read_tool_choice(value)


def _as_function(choice: Any) -> Any:
    match choice:
        case {"name": str(name), "namespace": str(namespace)}:
            return {"function": {"name": function_name(name, namespace)}}
        case {"name": name}:
            return {"function": {"name": name}}
    return choice


def _read_definition(definition: Any) -> Iterator[ResponseTool]:
    if not isinstance(definition, dict):
        raise ValueError("must be an object")
    if is_hosted(definition):
        return
    is_deferred = bool(definition.get("defer_loading"))
    match definition.get("type") or "function":
        case "function":
            tool = FunctionFields.parse(definition).tool()
            yield ResponseTool(tool, "function_call", tool.name, is_deferred=is_deferred)
        case "custom":
            tool = _CustomToolFields.parse(definition).tool()
            yield ResponseTool(tool, "custom_tool_call", tool.name, is_deferred=is_deferred)
        case "tool_search":
            yield ResponseTool(FunctionFields.parse(definition | {"name": TOOL_SEARCH}).tool(), "tool_search_call", "")
        case "namespace":
            yield from _read_namespace(_NamespaceFields.parse(definition))
        case tool_type:
            raise FieldError("type", asks_for(f"a tool of type {str(tool_type)[:64]!r}"))


def _read_namespace(namespace: _NamespaceFields) -> Iterator[ResponseTool]:
    """Its tools. The first carries the namespace's description, which can be too long to repeat."""
    for index, member in enumerate(read_tools("tools", namespace.tools)):
        if member.namespace:
            raise FieldError("tools", "may not hold another namespace")
        descriptions = [namespace.description if index == 0 else "", member.tool.description]
        name = checked_tool_name(function_name(member.name, namespace.name))
        tool = replace(member.tool, name=name, description="\n\n".join(filter(None, descriptions)))
        yield replace(member, tool=tool, namespace=namespace.name)


def describe_tools(definitions: Sequence[Json]) -> tuple[Json, ...]:
    """A reply's `tools`: the definitions as they came, but for the hosted ones, which the model was not offered."""
    return tuple({"type": "function"} | definition for definition in definitions if not is_hosted(definition))
