"""Reads content that comes as a list of typed parts, such as `{"type": "text", "text": "Hello"}`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from treadle.daemon.fields.images import AttachedImage, read_image_part

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "redacted_thinking")


@dataclass(frozen=True, slots=True)
class MessageContent:
    """What a message says, and the reasoning that led to it."""

    text: str  # with each image's marker in its place
    reasoning: str = ""
    images: tuple[AttachedImage, ...] = ()


def join_parts(parts: Sequence[str | AttachedImage]) -> MessageContent:
    """Neighbouring texts become lines. Nothing is put beside an image, as in the models' own templates."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    texts = (
        ("\n" if is_text else "").join(part if isinstance(part, str) else part.marker for part in run)
        for is_text, run in runs
    )
    return MessageContent("".join(texts), images=tuple(part for part in parts if isinstance(part, AttachedImage)))


def read_content(value: Any) -> MessageContent:
    """A string, or a list of parts."""
    if isinstance(value, str):
        return MessageContent(value)
    if not isinstance(value, list):
        raise ValueError("must be a string or a list of parts")
    parts = []
    reasonings = []
    for part in value:
        if isinstance(part, dict) and part.get("type") in _REASONING_TYPES:
            reasonings.append(_read_reasoning_part(part))
        else:
            parts.append(read_image_part(part) or read_text_part(part))
    return replace(join_parts(parts), reasoning="\n".join(filter(None, reasonings)))


def read_text_part(part: Any) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in _TEXT_TYPES:
            raise ValueError(f"has a part of type {kind[:64]!r}, which Treadle does not support")
    raise ValueError('must hold parts such as {"type": "text", "text": "Hello"}')


def _read_reasoning_part(part: dict[str, Any]) -> str:
    match part:
        case {"type": "redacted_thinking"}:  # It is encrypted, for the server that wrote it.
            return ""
        case {"thinking": str(text)} | {"reasoning": str(text)} | {"text": str(text)}:
            return text
        case {"thinking": list(parts)}:  # as Mistral's API writes it
            return "".join(map(read_text_part, parts))
    raise ValueError('must hold reasoning in parts such as {"type": "thinking", "thinking": "Six and one."}')
