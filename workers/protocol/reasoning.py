"""How a chat's reasoning is marked, which the daemon's parser and a worker's stop strings must agree on."""

from dataclasses import dataclass
from typing import Literal

# The tag that opens a model's reasoning, and the one that closes it.
ReasoningTags = tuple[str, str]

# Whether an answer starts within reasoning, which depends on how its prompt ends.
ReasoningStart = Literal[
    "never",  # the answer holds no reasoning
    "maybe",  # the model may write the opening tag
    "opened",  # the prompt ends with the opening tag
    "begun",  # the prompt ends some words into the reasoning
]

# gpt-oss writes its reasoning as a message of its own, in the Harmony format. Its closing tag opens the next message.
HARMONY_TAGS: ReasoningTags = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
GEMMA_TAGS: ReasoningTags = ("<|channel>thought", "<channel|>")

REASONING_TAGS: tuple[ReasoningTags, ...] = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    GEMMA_TAGS,
    HARMONY_TAGS,
)
# For models with these tags, the content always follows one of these texts.
CONTENT_PREFIXES: dict[ReasoningTags, tuple[str, ...]] = {
    HARMONY_TAGS: (
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    )
}
# And these texts, which such a model may write within its content, are no part of it.
STRAY_MARKUP: dict[ReasoningTags, tuple[str, ...]] = {GEMMA_TAGS: ("<channel|>",)}


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """A limit on an answer's reasoning. When it is spent, the worker writes `closing_tokens` in the model's place."""

    tokens: int  # between the tags
    closing_tokens: tuple[int, ...]  # not empty. Their text holds the closing tag
    tags: ReasoningTags
    is_open: bool  # whether the prompt ends within the reasoning. If not, the answer may start by opening it
    interruption: str = ""  # the marker of a tool call, if that too ends this model's reasoning
