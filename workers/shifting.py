"""Context shift: when a sequence fills its context, some of its middle is dropped and the rest moves down."""

from dataclasses import dataclass

from treadle.workers.protocol import Request

MAX_CONTEXTS = 8  # an answer that may shift still ends, at this many times the context


def least_free_tokens(limit: int) -> int:
    """What the kept tokens must leave of a context. With less, it would shift every few tokens."""
    return max(4, limit // 8)


@dataclass(frozen=True, slots=True)
class Shift:
    """The rule for one sequence."""

    limit: int  # the length at which it shifts
    keep: int
    discard: int

    @classmethod
    def of(cls, request: Request, prompt: tuple[int, ...], room: int, bos: int | None) -> "Shift":
        assert request.keep_tokens is not None
        limit, has_bos = len(prompt) + room, prompt[0] == bos
        keep = len(prompt) if request.keep_tokens < 0 else min(request.keep_tokens + has_bos, limit)
        movable = limit - keep - 1  # The newest token is not computed yet, and stays.
        return cls(limit, keep, min(request.discard_tokens or (limit - keep) // 2, movable))

    @property
    def is_workable(self) -> bool:
        return self.limit - self.keep >= least_free_tokens(self.limit)

    def replay(self, tokens: list[int]) -> None:
        """Drop what the shifts would have dropped by now."""
        if len(tokens) >= self.limit:
            del tokens[self.keep : self.keep + ((len(tokens) - self.limit) // self.discard + 1) * self.discard]
