"""The generation routes, and pieces of request bodies that several sections use."""

from typing import Any

Body = dict[str, Any]

COMPLETION = "/completion"
TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
KOBOLD = "/api/v1/generate"
KOBOLD_STREAM = "/api/extra/generate/stream"

PROMPT = "The old lighthouse keeper and the cat and the dog and the cat"
USER_MESSAGE = {"role": "user", "content": "Name a fruit"}
SCHEMA = {
    "type": "object",
    "properties": {"fruit": {"enum": ["apple", "pear"]}, "ripe": {"type": "boolean"}},
    "required": ["fruit", "ripe"],
    "additionalProperties": False,
}
GRAMMAR = 'root ::= ("red" | "green" | "blue") (" " [a-z]{1,4}){2,3}'
REGEX = "[0-9]{2,4}-[a-f]{3}"
# Under a grammar, a random model writes white space without end. These biases make it finish. Byte b has the id 3 + b.
NO_WHITE_SPACE = [[3 + byte, -30] for byte in b" \t\r\n"]


def tool(name: str, **properties: Any) -> Body:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


TOOLS = [tool("get_time", zone={"enum": ["UTC", "Paris"]}), tool("switch", on={"type": "boolean"})]
TOOL_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "get_time", "arguments": '{"zone": "UTC"}'}}
TOOL_MESSAGES = [
    USER_MESSAGE,
    {"role": "assistant", "content": "", "reasoning_content": "Look", "tool_calls": [TOOL_CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "noon"},
]


def prompt_for(route: str) -> Body:
    """The least that a generation route needs."""
    return {"messages": [USER_MESSAGE]} if route == CHAT else {"prompt": PROMPT}
