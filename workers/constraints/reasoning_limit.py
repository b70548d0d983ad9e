"""Enforces a thinking budget: follows an answer's reasoning, and says which token must come next to close it."""

from codecs import utf_8_decode
from sys import maxsize
from typing import Literal, NamedTuple

from treadle.workers.protocol.reasoning import ReasoningBudget
from treadle.workers.text.vocabulary import Vocabulary

_MAX_CHARACTER_BYTES = 4


class _Progress(NamedTuple):
    """How far the reasoning has come after some tokens."""

    stage: Literal["before", "within", "after"]
    text: bytes = b""  # before the reasoning, the start of its opening tag. Within it, its last few bytes
    spent_tokens: int = 0
    forced_tokens: int = 0  # how many of the closing tokens have been written


class ReasoningLimit:
    """Watches one answer. It depends on the answer's tokens alone, so it is the same after a move to another worker."""

    def __init__(self, budget: ReasoningBudget, vocabulary: Vocabulary) -> None:
        self._budget = budget
        self._vocabulary = vocabulary
        self._opening_tag = budget.opening_tag.encode()
        self._endings = [ending.encode() for ending in budget.endings]
        self._history = [_Progress("within" if budget.is_open else "before")]  # at the start, and after each token

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens are sure not to be forced."""
        progress = self._history[-1]
        return maxsize if progress.stage == "after" else max(0, self._budget.tokens - progress.spent_tokens)

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if the budget is spent. A character that was begun may be finished first."""
        progress = self._history[-1]
        excess_tokens = progress.spent_tokens - self._budget.tokens
        if progress.stage != "within" or excess_tokens < 0:
            return None
        _, decoded_bytes = utf_8_decode(progress.text, "replace", False)
        may_finish_character = not progress.forced_tokens and excess_tokens < _MAX_CHARACTER_BYTES - 1
        if decoded_bytes < len(progress.text) and may_finish_character:
            return None
        return self._budget.closing_tokens[progress.forced_tokens]

    def advance(self, token: int) -> None:
        self._history.append(self._after(self._history[-1], token))

    def rewind(self, count: int) -> None:
        del self._history[-count:]

    def _after(self, progress: _Progress, token: int) -> _Progress:
        if progress.stage == "after":
            return progress
        text = progress.text + self._vocabulary.piece(token, special=True)
        if progress.stage == "before":
            text = text.lstrip()
            if text.startswith(self._opening_tag):
                return _Progress("within", text.removeprefix(self._opening_tag))
            return _Progress("before" if self._opening_tag.startswith(text) else "after", text)
        forced_tokens = progress.forced_tokens + 1 if token == self.forced_token else 0
        if any(ending in text for ending in self._endings) or forced_tokens == len(self._budget.closing_tokens):
            return _Progress("after")
        last_bytes = text[-max(*map(len, self._endings), _MAX_CHARACTER_BYTES) :]
        return _Progress("within", last_bytes, progress.spent_tokens + 1, forced_tokens)
