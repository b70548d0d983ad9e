"""What OpenAI's chats and text completions share: their common fields, and a reply made of choices."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.daemon.dialects.usage import Pace, timings, usage
from treadle.daemon.fields.model import Field, Table, flag, mapping
from treadle.daemon.generation.builder import GENERATION_FIELDS
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import Json
from treadle.daemon.http.responses import dump_flat, sse
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

STREAM_OPTIONS = Table(Field("include_usage", flag, False))


def _include_usage(value: Any) -> bool:
    return bool(STREAM_OPTIONS.parse(mapping(value), "stream_options.")["include_usage"])


SHARED_FIELDS = (*GENERATION_FIELDS, Field("stream_options", _include_usage, False))


@dataclass(frozen=True, slots=True)
class Kind:
    """Where a chat's replies differ from a text completion's."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_text: Callable[[str], Json]
    opening: str | None
    closing: str


class OpenAiReply:
    def __init__(
        self,
        kind: Kind,
        requests: list[EngineRequest],
        model: str,
        system_fingerprint: str,
        logprobs: Callable[[int, GenerationEvent], Json],
        values: Json,
    ) -> None:
        self.requests = requests
        self._kind = kind
        self._logprobs = logprobs
        self._include_usage = values["stream_options"]
        self._paces = [Pace(each, values) for each in requests]
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": system_fingerprint,
        }
        self._chunk_start = f'data: {dump_flat(self._head)[:-1]},"choices":[{{"index":'

    def opening(self) -> str:
        opening = self._kind.opening
        return "".join(self._chunk(each.choice, opening) for each in self.requests) if opening else ""

    def finish(self, answer: Answer) -> str:
        reason = dump_flat(finish_reason(answer.finish))
        return self._chunk(answer.index, self._kind.closing, reason=reason, more=self._last_words(answer))

    def closing(self, answers: list[Answer]) -> str:
        costs = sse(self._head | {"choices": []} | self._costs(answers)) if self._include_usage else ""
        return costs + "data: [DONE]\n\n"

    def whole(self, answers: list[Answer]) -> Json:
        choices = [
            {
                "index": index,
                **self._kind.whole_text(answer.event.text),
                "logprobs": None if answer.request.logprobs is None else self._logprobs(index, answer.event),
                "finish_reason": finish_reason(answer.finish),
            }
            for index, answer in enumerate(answers)
        ]
        return self._head | {"object": self._kind.whole_object, "choices": choices} | self._costs(answers)

    def _costs(self, answers: list[Answer]) -> Json:
        return {"usage": usage(answers), "timings": timings(answers[0])}

    def _progress(self, index: int, event: GenerationEvent) -> str:
        progress = self._paces[index].progress(event)
        return self._chunk(index, self._kind.closing, more=progress) if progress else ""

    def _last_words(self, answer: Answer) -> Json:
        """What comes beside a choice's `finish_reason`."""
        return {"timings": timings(answer)}

    def _chunk(
        self, choice: int, members: str, logprobs: str = "null", reason: str = "null", more: Json | None = None
    ) -> str:
        """`members` go in the choice, and `more` beside the list of choices."""
        end = f",{dump_flat(more)[1:]}" if more else "}"
        return f'{self._chunk_start}{choice},{members},"logprobs":{logprobs},"finish_reason":{reason}}}]{end}\n\n'


def finish_reason(ending: Finish) -> str:
    return "length" if ending.reason == "length" else "stop"
