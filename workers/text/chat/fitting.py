"""Fits a chat to a template, so that no message, tool or call is left out of the prompt.

Published templates refuse or skip what they were not written for. So a chat is rendered with a mark for each of its
texts, and rearranged, from the least change to the most, until every mark comes out.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import Any

from treadle.workers.protocol.errors import InputError
from treadle.workers.sandbox.parent import RunawayError
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.chat.tool_formats import FORMATS, ID, ToolFormat

Json = dict[str, Any]

_MARK = re.compile(r"@\d+@")
# It shows no example of a call: a small model copies an example's values into its own arguments.
_TOOLS_NOTE = """# Tools

You can call these functions:
<tools>
{}
</tools>

To call one, write a JSON object with the keys "name" and "arguments" between <tool_call> and </tool_call>.
Its result comes back inside <tool_response> tags."""


@dataclass(frozen=True, slots=True)
class ChatInput:
    """Messages and tools in transformers' form. Content is always a string, and every call has an id."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)
    opens_turn: bool = True
    continues: bool = False  # the prompt ends within the last message

    @property
    def options(self) -> Json:
        """For a `ChatTemplate`."""
        own = {"add_generation_prompt": self.opens_turn, "continue_final_message": self.continues}
        return self.variables | own | {"tools": self.tools or None}


def fit(chat: ChatInput, template: ChatTemplate) -> tuple[ChatInput, ToolFormat | None]:
    """The chat as the template takes it, and the format in which its tools are then called."""
    outline, marks = _outline(chat)
    failure = None
    for form, prepare in _styles(chat, template):
        for arrange in (list, _one_system, _no_system if form else _system_in_first_turn):
            tried = prepare(outline)
            try:
                shown = set(_MARK.findall(template.render(arrange(tried.messages), **tried.options)))
            except RunawayError:
                raise
            except InputError as error:
                failure = failure or error
                continue
            if missing := [place for mark, place in marks.items() if mark not in shown]:
                failure = failure or InputError(f"the chat template leaves out {missing[0]}")
                continue
            fitted = prepare(chat)
            return replace(fitted, messages=arrange(fitted.messages)), form if chat.tools else None
    assert failure
    raise failure


def _outline(chat: ChatInput) -> tuple[ChatInput, dict[str, str]]:
    """The chat with marks for its texts, and the place of each mark."""
    marks: dict[str, str] = {}
    numbers = count()

    def mark(place: str) -> str:
        marks[made := f"@{next(numbers)}@"] = place
        return made

    def function(holder: Json, place: str, **rest: Any) -> Json:
        return holder | {"function": {"name": mark(place), **rest}}

    messages = []
    for index, message in enumerate(chat.messages):
        place = f"messages[{index}]"
        message = message | {"content": message["content"] and mark(place)}
        if "tool_calls" in message:
            message["tool_calls"] = [function(call, place, arguments={}) for call in message["tool_calls"]]
        messages.append(message)
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [function(tool, f"tools[{index}]", **blank) for index, tool in enumerate(chat.tools)]
    return replace(chat, messages=messages, tools=tools, continues=False), marks


def _styles(
    chat: ChatInput, template: ChatTemplate
) -> Iterator[tuple[ToolFormat | None, Callable[[ChatInput], ChatInput]]]:
    if not chat.tools and not any(each["role"] == "tool" or "tool_calls" in each for each in chat.messages):
        yield None, lambda chat: chat
        return
    if form := template.tool_format:
        yield form, lambda chat: replace(chat, messages=_native(chat.messages, form))
    yield FORMATS["hermes"], _spelled_out


def _native(messages: list[Json], form: ToolFormat) -> list[Json]:
    if form.short_ids:
        messages = [_with_short_ids(each) for each in messages]
    return messages if form.joint else list(_one_call_a_turn(messages))


def _with_short_ids(message: Json) -> Json:
    def short(id: str) -> str:
        return id if re.fullmatch(ID, id) else hashlib.sha256(id.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Words get a turn of their own, and each call comes just before its result."""
    waiting: list[Json] = []
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result and not (waiting and waiting[0]["tool_calls"][0]["id"] == message["tool_call_id"]):
            is_result = False
        yield from waiting[:1] if is_result else waiting
        waiting = waiting[1:] if is_result else []
        if calls := message.get("tool_calls"):
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        if message["content"] or not calls:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
    yield from waiting


def _spelled_out(chat: ChatInput) -> ChatInput:
    """Tools, calls and results as the text of plain messages, in the Hermes format."""
    messages: list[Json] = []
    for index, message in enumerate(chat.messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if index and chat.messages[index - 1]["role"] == "tool":
                result = f"{messages.pop()['content']}\n{result}"
            messages.append({"role": "user", "content": result})
        else:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
            plain = {key: value for key, value in message.items() if key != "tool_calls"}
            messages.append(plain | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if chat.tools:
        note = {"role": "system", "content": _TOOLS_NOTE.format("\n".join(map(_json, chat.tools)))}
        leading = _leading_system(messages)
        messages = _merged([*leading, note]) + messages[len(leading) :]
    return replace(chat, messages=messages, tools=[])


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _leading_system(messages: list[Json]) -> list[Json]:
    return list(takewhile(lambda each: each["role"] == "system", messages))


def _one_system(messages: list[Json]) -> list[Json]:
    leading = _leading_system(messages)
    return _merged(leading) + _no_system(messages[len(leading) :], opened=bool(leading))


def _no_system(messages: list[Json], opened: bool = False) -> list[Json]:
    """Turns that alternate, and unless something has `opened` the chat, begin with the user's."""
    turns = _merged([each | {"role": "user"} if each["role"] == "system" else each for each in messages])
    return turns if opened or turns[0]["role"] == "user" else [{"role": "user", "content": ""}, *turns]


def _system_in_first_turn(messages: list[Json]) -> list[Json]:
    """`_no_system` for a chat without tools. As on llama-server, one newline joins the system's text to the user's."""
    leading = _leading_system(messages)
    rest = messages[len(leading) :]
    if leading and rest and rest[0]["role"] == "user":
        texts = _merged(leading)[0]["content"], rest[0]["content"]
        messages = [rest[0] | {"content": "\n".join(filter(None, texts))}, *rest[1:]]
    return _no_system(messages)


def _merged(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        if runs and runs[-1][-1]["role"] == message["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])} for run in runs]
