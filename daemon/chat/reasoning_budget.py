"""Turns a chat's thinking budget into what a worker needs to enforce it."""

from treadle.workers.protocol.reasoning import ReasoningBudget
from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.tokenizer import Tokenizer


def reasoning_budget(tokens: int, message: str, answer: AnswerFormat, tokenizer: Tokenizer) -> ReasoningBudget | None:
    """The budget, or None if the answer can hold no reasoning. `message` is the user's, and so stays plain text."""
    if answer.reasoning_start == "never":
        return None
    _, closing_tag = answer.reasoning_tags
    message_tokens = tokenizer.encode(message, add_special=False, parse_special=False) if message else []
    tag_tokens = tokenizer.encode(closing_tag, add_special=False, parse_special=True)
    is_open = answer.reasoning_start != "maybe"
    return ReasoningBudget(
        tokens, (*message_tokens, *tag_tokens), answer.style.opening, answer.reasoning_endings, is_open
    )
