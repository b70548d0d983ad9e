"""The ways to rewrite a chat's messages for a template that cannot take them as they are. fitting.py chooses one.

None of these functions changes its arguments.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from treadle.workers.text.chat.tool_calls.formats import ToolFormat
from treadle.workers.text.chat.tool_calls.spelling import CALL_ID_PATTERN

# A message and a tool's definition, in transformers' form.
MessageDict = dict[str, Any]
ToolDict = dict[str, Any]

# It shows no example of a call: a small model copies an example's values into its own arguments.
_TOOLS_SYSTEM_PROMPT = """# Tools

You can call these functions:
<tools>
{}
</tools>

To call one, write a JSON object with the keys "name" and "arguments" between <tool_call> and </tool_call>.
Its result comes back inside <tool_response> tags."""


def keep_roles(messages: list[MessageDict]) -> list[MessageDict]:
    """The rewrite that changes nothing."""
    return list(messages)


def merge_system_messages(messages: list[MessageDict]) -> list[MessageDict]:
    """Leave one system message at most, at the start, and then turns that alternate.

    Later system messages become the user's.
    """
    system_messages, rest = _split_leading_system(messages)
    if not system_messages:
        return system_as_user(rest)
    return _merge_consecutive(system_messages) + _alternating_turns(rest)


def system_as_user(messages: list[MessageDict]) -> list[MessageDict]:
    """Leave no system message, but turns that alternate and begin with the user's."""
    turns = _alternating_turns(messages)
    if turns[0]["role"] == "user":
        return turns
    return [{"role": "user", "content": ""}, *turns]


def fold_system_into_first_turn(messages: list[MessageDict]) -> list[MessageDict]:
    """`system_as_user` for a chat without tools. As on llama-server, one newline follows the system's text."""
    system_messages, rest = _split_leading_system(messages)
    if system_messages and rest and rest[0]["role"] == "user":
        system_text = _merge_consecutive(system_messages)[0]["content"]
        first_turn = rest[0] | {"content": _join_non_empty("\n", [system_text, rest[0]["content"]])}
        messages = [first_turn, *rest[1:]]
    return system_as_user(messages)


def adapt_calls(messages: list[MessageDict], tool_format: ToolFormat) -> list[MessageDict]:
    """Keep the tool calls as calls, within the limits of the template's own format."""
    if tool_format.needs_short_ids:
        messages = [_with_short_ids(message) for message in messages]
    if tool_format.notation:
        messages = [_with_object_arguments(message) for message in messages]
    if tool_format.has_harmony_template:
        messages = [_with_thinking(message) for message in messages]
    if tool_format.separator is not None:
        return messages
    return list(_one_call_per_turn(messages))


def adapt_tools(tools: list[ToolDict], tool_format: ToolFormat) -> list[ToolDict]:
    """The tools as the template can show them. Harmony's fails on a choice whose default is not a string."""
    if not tool_format.has_harmony_template:
        return tools

    def with_text_default(schema: Any) -> Any:
        match schema:
            case {"enum": _, "default": default} | {"oneOf": _, "default": default} if not isinstance(default, str):
                return schema | {"default": json.dumps(default, ensure_ascii=False)}
        return schema

    def adapted(tool: ToolDict) -> ToolDict:
        match tool["function"]:
            case {"parameters": {"properties": dict(properties)} as parameters}:
                shown = {name: with_text_default(schema) for name, schema in properties.items()}
                return tool | {"function": tool["function"] | {"parameters": {**parameters, "properties": shown}}}
        return tool

    return list(map(adapted, tools))


def tools_as_text(messages: list[MessageDict], tools: list[ToolDict]) -> list[MessageDict]:
    """Write tools, calls and results as the text of plain messages, in the Hermes format."""
    plain: list[MessageDict] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous_role == "tool":  # Consecutive results share a turn.
                plain[-1]["content"] += f"\n{result}"
            else:
                plain.append({"role": "user", "content": result})
        else:
            calls = [
                f"<tool_call>\n{_to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())
            ]
            plain.append(_without_calls(message) | {"content": _join_non_empty("\n", [message["content"], *calls])})
        previous_role = message["role"]
    if not tools:
        return plain
    definitions = "\n".join(map(_to_json, tools))
    tools_message = {"role": "system", "content": _TOOLS_SYSTEM_PROMPT.format(definitions)}
    system_messages, rest = _split_leading_system(plain)
    return _merge_consecutive([*system_messages, tools_message]) + rest


def _with_object_arguments(message: MessageDict) -> MessageDict:
    """A template that writes each argument apart cannot take the text of a call that was cut short."""
    if not any(isinstance(call["function"]["arguments"], str) for call in message.get("tool_calls", ())):
        return message

    def with_object(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        return function | {"arguments": {"unfinished": arguments} if isinstance(arguments, str) else arguments}

    calls = [call | {"function": with_object(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _with_thinking(message: MessageDict) -> MessageDict:
    """Harmony's template reads reasoning from `thinking`, and counts any text beside a call as reasoning too."""
    if "tool_calls" not in message:
        return message
    thinking = _join_non_empty("\n\n", [message.get("reasoning_content", ""), message["content"]])
    return message | {"content": "", "thinking": thinking} if thinking else message


def _with_short_ids(message: MessageDict) -> MessageDict:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short_id(message["tool_call_id"])}
    return message


def _short_id(call_id: str) -> str:
    """An id of nine letters and digits. It depends only on the given id, so a call and its result still agree."""
    if re.fullmatch(CALL_ID_PATTERN, call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _one_call_per_turn(messages: list[MessageDict]) -> Iterator[MessageDict]:
    """Give a message's text and each of its calls a turn of their own, with each call just before its result."""
    pending_calls: list[MessageDict] = []  # turns of one call each, which wait for their results
    for message in messages:
        next_call_id = pending_calls[0]["tool_calls"][0]["id"] if pending_calls else None
        if pending_calls and message["role"] == "tool" and message["tool_call_id"] == next_call_id:
            yield pending_calls.pop(0)
        else:
            yield from pending_calls
            pending_calls = []
        calls = message.get("tool_calls")
        if calls:
            pending_calls = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            if not message["content"]:  # The first call then keeps the message's reasoning.
                pending_calls[0] = message | pending_calls[0]
        if message["content"] or not calls:
            yield _without_calls(message)
    yield from pending_calls


def _split_leading_system(messages: list[MessageDict]) -> tuple[list[MessageDict], list[MessageDict]]:
    """The system messages at the start, and the rest."""
    system_messages = list(takewhile(lambda message: message["role"] == "system", messages))
    return system_messages, messages[len(system_messages) :]


def _alternating_turns(messages: list[MessageDict]) -> list[MessageDict]:
    """The messages with the system's given to the user, and then merged."""
    as_user = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
    return _merge_consecutive(as_user)


def _merge_consecutive(messages: list[MessageDict]) -> list[MessageDict]:
    """Join each run of one role's messages into one message, which has the other fields of the run's last."""
    runs: list[list[MessageDict]] = []
    for message in messages:
        if runs and _can_merge(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": _join_non_empty("\n\n", [message["content"] for message in run])} for run in runs]


def _can_merge(earlier: MessageDict, later: MessageDict) -> bool:
    """Whether two neighbours can become one message, without losing a tool call or a result's id."""
    return earlier["role"] == later["role"] and later["role"] != "tool" and "tool_calls" not in earlier


def _without_calls(message: MessageDict) -> MessageDict:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _join_non_empty(separator: str, texts: list[str]) -> str:
    return separator.join(text for text in texts if text)


def _to_json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)
