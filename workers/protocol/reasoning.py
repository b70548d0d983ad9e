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


@dataclass(frozen=True, slots=True)
class ReasoningStyle:
    """How one family of models marks its reasoning."""

    opening: str
    closing: str
    # gpt-oss writes an answer as several messages, in the Harmony format. `closing` ends one and begins the next. Each
    # has a header, which is `opening` for reasoning and one of these for content.
    content_headers: tuple[str, ...] = ()
    stray_markup: tuple[str, ...] = ()  # may turn up within the content, and is no part of it
    # If a prompt ends with the first of these, the template has closed a turn and opened none. The second opens one.
    missing_turn_start: tuple[str, str] | None = None

    @property
    def tags(self) -> ReasoningTags:
        return self.opening, self.closing

    def ends_closed(self, prompt: str) -> bool:
        """Whether a prompt ends with reasoning that is over."""
        return prompt.rstrip().endswith(self.opening + self.closing if self.content_headers else self.closing)


HARMONY_TAGS: ReasoningTags = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_HEADER_START = "<|channel|>"
HARMONY_HEADER_END = "<|message|>"

REASONING_STYLES = {
    style.tags: style
    for style in (
        ReasoningStyle("<think>", "</think>"),
        ReasoningStyle("[THINK]", "[/THINK]"),
        ReasoningStyle(  # Gemma 4
            "<|channel>thought",
            "<channel|>",
            stray_markup=("<channel|>",),
            missing_turn_start=("<turn|>\n", "<|turn>model\n"),
        ),
        ReasoningStyle(
            *HARMONY_TAGS,
            content_headers=(
                "<|channel|>final<|message|>",
                "<|channel|>final <|constrain|>json<|message|>",
                "<|channel|>commentary<|message|>",
            ),
        ),
    )
}
REASONING_TAGS = tuple(REASONING_STYLES)


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """A limit on an answer's reasoning. When it is spent, the worker writes `closing_tokens` in the model's place."""

    tokens: int  # between the tags
    closing_tokens: tuple[int, ...]  # not empty. Their text holds the closing tag
    opening_tag: str
    endings: tuple[str, ...]  # the texts that end the reasoning
    is_open: bool  # whether the prompt ends within the reasoning. If not, the answer may start by opening it
