"""Ends a code completion at a line that is indented too little, or at a line's end once its time is up."""

from treadle.workers.protocol.requests import EngineRequest


class LineLimits:
    """Passes one answer's text through, up to where `min_indent` or `max_generation_seconds` ends it."""

    def __init__(self, request: EngineRequest) -> None:
        self.is_reached = False  # once it is set, no more text comes out
        self._min_indent = request.min_indent
        self._max_seconds = request.max_generation_seconds
        self._indent: int | None = None  # of the present line, while that is not the first and has nothing else yet

    def push(self, text: str, seconds: float) -> str:
        """Add text that came `seconds` after the first token, and return what of it is kept."""
        if self.is_reached:
            return ""
        for index, character in enumerate(text if self._min_indent else ""):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                self.is_reached = True
                return text[:index]
            else:
                self._indent = 0 if character == "\n" else None
        self.is_reached = 0 < self._max_seconds < seconds and "\n" in text
        return text
