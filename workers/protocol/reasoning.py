"""How a chat's reasoning is marked, which the daemon's parser and a worker's stop strings must agree on."""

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

REASONING_TAGS: tuple[ReasoningTags, ...] = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
