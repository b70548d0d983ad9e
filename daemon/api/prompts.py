"""Prompts and messages to tokens that fit the context."""

from itertools import dropwhile
from typing import Any

from treadle.daemon.api.body import Json
from treadle.daemon.api.errors import FieldError
from treadle.daemon.api.fields import REQUIRED, BadValueError, Field, Table, text
from treadle.daemon.api.lacking import lacking
from treadle.daemon.served import ServedModel

MAX_MESSAGES = 4096
MAX_CHARACTERS = 1 << 20  # tokenising takes over a hundred bytes of memory for each
CHARACTERS_PER_TOKEN = 16  # far more than in any real text: a large context raises the limit by this rate
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

Parts = list[str | int]


def parts(value: Any) -> Parts:
    """Text, or a list of token ids that may have text among them."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not all(type(each) in (str, int) for each in value):
        raise BadValueError("must be a string or a list of token ids")
    return value


def one_prompt(value: Any) -> Parts:
    """To both peers, a list without a token id in it is a batch of prompts."""
    if isinstance(value, list) and value and all(isinstance(each, str | list) for each in value):
        if len(value) > 1:
            raise BadValueError("asks for several prompts at once, which Treadle does not support")
        value = value[0]
    return parts(value)


def encode_parts(field: str, given: Parts, model: ServedModel, add_special: bool, parse_special: bool) -> list[int]:
    """BOS is added only where the parts open with text."""
    _refuse_unwieldy(field, _characters(given), model)
    tokens: list[int] = []
    size = model.tokenizer.vocabulary.size
    for index, part in enumerate(given):
        if isinstance(part, str):
            tokens += model.tokenizer.encode(part, add_special=add_special and not index, parse_special=parse_special)
        elif 0 <= part < size:
            tokens.append(part)
        else:
            raise FieldError(field, f"names token {part}, and ids run from 0 to {size - 1}")
    return tokens


def encode_prompt(given: Parts, model: ServedModel, field: str = "prompt") -> tuple[int, ...]:
    _refuse_hopeless(field, _characters(given), model)
    return _fitting(field, encode_parts(field, given, model, add_special=True, parse_special=True), model)


def _role(value: Any) -> str:
    if value in ("tool", "function"):
        raise BadValueError("asks for tool calls, which Treadle does not support")
    if text(value) not in ROLES:
        raise BadValueError(f"must be one of {', '.join(ROLES)}")
    return ROLES[value]


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise BadValueError("must be a string or a list of parts")
    texts = []
    for part in value:
        match part:
            case {"type": "text", "text": str(words)}:
                texts.append(words)
            case {"type": str(kind)} if kind != "text":
                raise BadValueError(f"has a part of type {kind[:64]!r}, which Treadle does not support")
            case _:
                raise BadValueError('must hold parts such as {"type": "text", "text": "Hello"}')
    return "\n".join(texts)


MESSAGE = Table(
    Field("role", _role, REQUIRED),
    Field("content", _content),
    lacking("tool_calls", "tool calls"),
    lacking("function_call", "tool calls"),
)


def messages(value: Any) -> list[Json]:
    """Messages in the one form that templates see."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadValueError("must be a list of objects")
    if not 1 <= len(value) <= MAX_MESSAGES:
        raise BadValueError(f"must hold from 1 to {MAX_MESSAGES} messages")
    found = []
    for index, each in enumerate(value):
        message = MESSAGE.parse(each, f"messages[{index}].")
        if message["content"] is None and message["role"] != "assistant":
            raise FieldError(f"messages[{index}].content", "is required")
        found.append({"role": message["role"], "content": message["content"] or ""})
    return found


def encode_messages(given: list[Json], model: ServedModel, field: str = "messages") -> tuple[int, ...]:
    if model.template is None:
        raise FieldError(field, "cannot be used, since this model has no chat template: use /v1/completions")
    characters = sum(len(message["content"]) for message in given)
    _refuse_hopeless(field, characters, model)
    _refuse_unwieldy(field, characters, model)
    return _fitting(field, model.template.encode(given), model)


def encode_negative(
    negative: str, prompt: tuple[int, ...], chat: list[Json] | None, model: ServedModel
) -> tuple[int, ...]:
    """In a chat it takes the system messages' place. Elsewhere it is a whole prompt, and if empty, the prompt's end."""
    if chat is None:
        return encode_prompt([negative], model, "negative_prompt") if negative else prompt[-1:]
    others = dropwhile(lambda message: message["role"] == "system", chat)
    return encode_messages([{"role": "system", "content": negative}, *others], model, "negative_prompt")


def _characters(given: Parts) -> int:
    return sum(len(part) for part in given if isinstance(part, str))


def _refuse_unwieldy(field: str, characters: int, model: ServedModel) -> None:
    most = max(MAX_CHARACTERS, CHARACTERS_PER_TOKEN * model.request_tokens)
    if characters > most:
        raise FieldError(field, f"may hold at most {most} characters, not {characters}")


def _refuse_hopeless(field: str, characters: int, model: ServedModel) -> None:
    """Spares the seconds that it would take to tokenise megabytes, only to refuse them."""
    least = characters // model.longest_piece_bytes
    if least >= model.request_tokens:
        raise _too_long(field, f"at least {least}", model)


def _fitting(field: str, tokens: list[int], model: ServedModel) -> tuple[int, ...]:
    if not tokens:
        raise FieldError(field, "must not be empty")
    if len(tokens) >= model.request_tokens:
        raise _too_long(field, str(len(tokens)), model)
    return tuple(tokens)


def _too_long(field: str, count: str, model: ServedModel) -> FieldError:
    return FieldError(
        field, f"would take {count} tokens, which leaves no room for an answer in a context of {model.request_tokens}"
    )
