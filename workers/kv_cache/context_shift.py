"""Context shift: when a sequence fills its context, some of its middle is dropped and the rest moves down."""

from dataclasses import dataclass

from treadle.workers.protocol.requests import EngineRequest

MAX_CONTEXTS = 8  # an answer that may shift still ends, at this many times the context


@dataclass(frozen=True, slots=True)
class Shift:
    """The rule for one sequence."""

    limit: int  # the length at which it shifts
    keep: int
    discard: int

    def replay(self, tokens: list[int]) -> None:
        """Drop what the shifts would have dropped by now."""
        if len(tokens) >= self.limit:
            del tokens[self.keep : self.keep + ((len(tokens) - self.limit) // self.discard + 1) * self.discard]


def shifts_for(request: EngineRequest, limits: list[int], bos: int | None) -> list[Shift]:
    """One for each sequence. Raises ValueError if the kept tokens would leave too few to shift.

    Each shift costs a pass over the context and rounds the keys again, so none may be tiny. Nor does one take nearly
    all, since a banned phrase may yet be wound back into the newest tokens.
    """
    assert request.keep_tokens is not None
    shifts: list[Shift] = []
    for prompt, limit in zip(request.prompts, limits, strict=True):
        most = max(0, limit - max(4, limit // 8))
        keep = len(prompt) if request.keep_tokens < 0 else request.keep_tokens + (prompt[0] == bos)
        if shifts:  # Guidance would be gone with the negative prompt.
            keep = min(len(prompt), most)
        if keep > most or not most:
            raise ValueError(f"would keep {min(keep, limit)} tokens, and a context of {limit} can keep at most {most}")
        movable = limit - keep
        discard = min(max(request.discard_tokens or movable // 2, limit // 16, 1), movable * 3 // 4)
        shifts.append(Shift(limit, keep, discard))
    return shifts
