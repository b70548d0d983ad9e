"""A chat's messages, and the form in which chat templates see them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Literal

from treadle.daemon.fields.images import AttachedImage
from treadle.daemon.fields.json_body import Json

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the assistant made earlier in the chat."""

    name: str
    arguments: Json | str  # text only if it is no JSON object, as when the call was cut short
    id: str = ""


@dataclass(frozen=True, slots=True)
class ChatMessage:
    role: Role
    content: str = ""
    name: str = ""  # of the speaker, or of the tool that gave this result
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # of the call that this is the result of
    images: tuple[AttachedImage, ...] = ()  # whose markers are in `content`


def with_one_system_message(messages: Sequence[ChatMessage]) -> tuple[ChatMessage, ...]:
    """An agent's messages, with those of the system that open them joined, and each later one as the user's text.

    Agents add system messages in mid-chat. A template would refuse those, or move them to the top, where each new one
    would make the whole prompt miss the prefix cache.
    """
    opening = list(takewhile(lambda message: message.role == "system", messages))
    opening_text = "\n\n".join(message.content for message in opening if message.content)
    opening_images = tuple(image for message in opening for image in message.images)
    result = [ChatMessage("system", opening_text, images=opening_images)] if opening_text else []
    for message in messages[len(opening) :]:
        if message.role != "system":
            result.append(message)
        elif message.content:
            result.append(replace(message, role="user"))
    return tuple(result)


def template_messages(messages: Sequence[ChatMessage]) -> list[Json]:
    """The messages in transformers' form. Every call has an id, and results follow in the order of their calls."""
    converted = (_template_message(message, index) for index, message in enumerate(messages))
    ordered: list[Json] = []
    for are_results, run in groupby(converted, lambda message: message["role"] == "tool"):
        if are_results:
            calls = ordered[-1].get("tool_calls", []) if ordered else []
            ordered += _matched_to_calls(list(run), calls)
        else:
            ordered += run
    return ordered


def _template_message(message: ChatMessage, index: int) -> Json:
    """One message. A key with an empty value is left out, since templates ask whether it is there."""
    calls = [
        {
            "id": call.id or f"c{index:04}n{number:03}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for number, call in enumerate(message.tool_calls)
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def _matched_to_calls(results: list[Json], calls: list[Json]) -> list[Json]:
    """Results with their calls' ids and names, in their calls' order, which is all that most templates show."""
    positions = {call["id"]: position for position, call in enumerate(calls)}
    answered = {result.get("tool_call_id") for result in results}
    unanswered = [call for call in calls if call["id"] not in answered]
    for result in results:
        id = result.get("tool_call_id", "")
        if unanswered and not id:  # Ollama's clients give only the tool's name, and some clients not even that.
            of_that_name = (call for call in unanswered if call["function"]["name"] == result.get("name"))
            call = next(of_that_name, unanswered[0])
            unanswered.remove(call)
            id = call["id"]
        result["tool_call_id"] = id
        if id in positions:
            result.setdefault("name", calls[positions[id]]["function"]["name"])
    return sorted(results, key=lambda result: positions.get(result["tool_call_id"], len(positions)))
