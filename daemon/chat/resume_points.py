"""Finds where a chat's later requests will resume. A worker keeps recurrent states and windows for those places.

Only the chat template knows them. So each is found by rendering another chat, and seeing where the two part.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.chat.fitting import ChatInput
from treadle.workers.text.chat.template import ChatTemplate

_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}


def with_resume_points(
    request: EngineRequest, chat: ChatInput, template: ChatTemplate, encode: Callable[[ChatInput], Sequence[int]]
) -> EngineRequest:
    """The chat's request with its `system_tokens` and `history_tokens`. `encode` gives a chat's prompt."""
    history_tokens = 0
    if chat.add_generation_prompt:
        is_thinking = bool(chat.template_variables["enable_thinking"])
        unrepeated_tokens = max(1, _unrepeated_tokens(template, is_thinking))  # The last is always computed anew.
        history_tokens = max(0, len(request.prompt) - unrepeated_tokens)
    return replace(request, system_tokens=_system_tokens(request.prompt, chat, encode), history_tokens=history_tokens)


def _system_tokens(prompt: Sequence[int], chat: ChatInput, encode: Callable[[ChatInput], Sequence[int]]) -> int:
    """How many tokens another chat with the same system prompt and tools would share.

    Later turns skip the system prompt, but must name its end too, or its checkpoint would age while it is in use.
    """
    system_messages = list(takewhile(lambda message: message["role"] == "system", chat.messages))
    if not (system_messages or chat.tools):
        return 0
    try:
        return common_tokens(prompt, encode(replace(chat, messages=[*system_messages, _QUESTION])))
    except InputError:
        return 0


@lru_cache(16)
def _unrepeated_tokens(template: ChatTemplate, is_thinking: bool) -> int:
    """How many of a prompt's last tokens the next turn does not repeat, such as a tag that opens the reasoning."""
    try:
        first_turn = template.encode([_QUESTION], enable_thinking=is_thinking)
        second_turn = template.encode([_QUESTION, _ANSWER, _QUESTION], enable_thinking=is_thinking)
    except InputError:
        return 0
    return len(first_turn) - common_tokens(first_turn, second_turn)


def common_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    differences = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))
