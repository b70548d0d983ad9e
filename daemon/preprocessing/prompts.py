"""Prompts and messages to tokens that fit the context."""

import json
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from treadle.daemon.fields.model import BadValueError
from treadle.daemon.http.errors import FieldError
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.text.chat.fitting import ChatInput, fit
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.chat.tool_formats import ToolFormat
from treadle.workers.text.vocabulary import UnknownTokenError

MAX_CHARACTERS = 1 << 20  # tokenising takes over a hundred bytes of memory for each
CHARACTERS_PER_TOKEN = 16  # far more than in any real text: a large context raises the limit by this rate

Parts = list[str | int]


def parts(value: Any) -> Parts:
    """Text, or a list of token ids that may have text among them."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not set(map(type, value)) <= {str, int}:
        raise BadValueError("must be a string or a list of token ids")
    return value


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
            raise _unknown_token(field, part, model)
    return tokens


def decode_tokens(field: str, ids: list[int], model: ServedModel) -> str:
    try:
        return model.tokenizer.decode(ids)
    except UnknownTokenError as error:
        raise _unknown_token(field, error.token_id, model) from None


def encode_prompt(given: Parts, model: ServedModel, field: str = "prompt") -> tuple[int, ...]:
    _refuse_hopeless(field, _characters(given), model)
    return _fitting(field, encode_parts(field, given, model, add_special=True, parse_special=True), model)


def template_of(model: ServedModel, chat: ChatInput) -> ChatTemplate:
    template = model.template_for(offers_tools=bool(chat.tools))
    if template is None:
        raise FieldError(
            "messages",
            "cannot be used, since this model has no chat template: start the server with --chat-template NAME or "
            "--chat-template-file PATH",
        )
    return template


def render_chat(chat: ChatInput, model: ServedModel) -> str:
    template = template_of(model, chat)
    _refuse_unwieldy("messages", _chat_characters(chat), model)
    fitted, _ = fit(chat, template)
    return template.render(fitted.messages, **fitted.options)


def encode_chat(
    chat: ChatInput, model: ServedModel, field: str = "messages"
) -> tuple[tuple[int, ...], ToolFormat | None]:
    """The prompt, and the format in which it asks for calls, if it offers tools."""
    template = template_of(model, chat)
    _refuse_hopeless(field, sum(len(message["content"]) for message in chat.messages), model)
    _refuse_unwieldy(field, _chat_characters(chat), model)
    fitted, form = fit(chat, template)
    return _fitting(field, template.encode(fitted.messages, **fitted.options), model), form


def encode_negative(
    negative: str, prompt: tuple[int, ...], chat: ChatInput | None, model: ServedModel
) -> tuple[int, ...]:
    """In a chat it takes the system messages' place. Elsewhere it is a whole prompt, and if empty, the prompt's end."""
    if chat is None:
        return encode_prompt([negative], model, "negative_prompt") if negative else prompt[-1:]
    others = dropwhile(lambda message: message["role"] == "system", chat.messages)
    opposite = replace(chat, messages=[{"role": "system", "content": negative}, *others])
    return encode_chat(opposite, model, "negative_prompt")[0]


def _unknown_token(field: str, token_id: int, model: ServedModel) -> FieldError:
    return FieldError(field, f"names token {token_id}, and ids run from 0 to {model.tokenizer.vocabulary.size - 1}")


def _chat_characters(chat: ChatInput) -> int:
    rest = [[value for key, value in each.items() if key not in ("role", "content")] for each in chat.messages]
    others = json.dumps([chat.tools, chat.variables, *filter(None, rest)], ensure_ascii=False)
    return len(others) + sum(len(message["content"]) for message in chat.messages)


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
        raise _too_long(field, least, model, "at least ")


def _fitting(field: str, tokens: list[int], model: ServedModel) -> tuple[int, ...]:
    if not tokens:
        raise FieldError(field, "must not be empty")
    if len(tokens) >= model.request_tokens:
        raise _too_long(field, len(tokens), model)
    return tuple(tokens)


def _too_long(field: str, count: int, model: ServedModel, bound: str = "") -> FieldError:
    """With llama-server's type and counts, by which clients know to shorten a conversation."""
    context = model.request_tokens
    complaint = f"would take {bound}{count} tokens, which leaves no room for an answer in a context of {context}"
    return FieldError(field, complaint, type="exceed_context_size_error", n_prompt_tokens=count, n_ctx=context)
