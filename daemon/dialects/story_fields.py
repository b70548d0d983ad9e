"""KoboldCpp's fields for writing stories, which its clients send to its own routes and to /v1/completions."""

from typing import Annotated

from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag, integer
from treadle.workers.protocol.events import Finish


class StoryFields(RequestFields):
    memory: str = ""  # text that stays in front of a prompt that is truncated
    max_context_length: Annotated[int, integer()] = 0
    trim_stop: Flag = True
    singleline: Flag = False

    def with_line_stop(self, stops: tuple[str, ...]) -> tuple[str, ...]:
        """The stop strings, with a newline among them for `singleline`."""
        return (*stops, "\n") if self.singleline and "\n" not in stops else stops

    def kept_stop(self, finish: Finish) -> str:
        """The stop string that ended an answer, if `trim_stop` says to leave it in the text."""
        return finish.detail if finish.reason == "stop" and not self.trim_stop else ""
