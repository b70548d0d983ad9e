"""What OpenAI's chats and text completions share: their stream options, and the envelope around a reply's choices."""

import secrets
import time

from pydantic import Field

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.reply_formatter import TextChunkTemplate
from treadle.daemon.dialects.usage import ProgressFields, timings
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import dump_plain, sse_event
from treadle.workers.protocol.events import Finish

TEXT_GAP = "\0"  # JSON never holds this character unescaped.


class _StreamOptions(RequestFields):
    include_usage: Flag = False


class OpenAiFields(ProgressFields):
    """The fields of both routes, beyond those of every dialect."""

    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)


def finish_reason(finish: Finish) -> str:
    return "length" if finish.reason == "length" else "stop"


class ChoicesEnvelope:
    """Wraps one reply's choices in its id, model and usage, whole or as the chunks of a stream."""

    def __init__(self, deployment: Deployment, id_prefix: str, whole_object: str, chunk_object: str) -> None:
        self._whole_object = whole_object
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": chunk_object,
            "created": int(time.time()),
            "model": deployment.model.name,
            "system_fingerprint": deployment.system_fingerprint,
        }
        # Every token makes a chunk, so the JSON that they share is encoded once.
        open_head = dump_plain(self._head).removesuffix("}")
        self._chunk_start = f'data: {open_head},"choices":[{{"index":'

    def whole(self, choices: list[Json], answers: list[Answer], usage: Json) -> Json:
        body = {"object": self._whole_object, "choices": choices, "usage": usage, "timings": timings(answers[0])}
        return self._head | body

    def chunk(
        self, index: int, members: str, logprobs: str = "null", reason: str = "null", extras: Json | None = None
    ) -> str:
        """A chunk for one choice. The three strings are JSON already, and `extras` go beside the list of choices."""
        end = "," + dump_plain(extras).removeprefix("{") if extras else "}"
        return f'{self._chunk_start}{index},{members},"logprobs":{logprobs},"finish_reason":{reason}}}]{end}\n\n'

    def template(self, index: int, members: str) -> TextChunkTemplate:
        """The `chunk` with these members, in which `TEXT_GAP` stands for a text."""
        return TextChunkTemplate(*self.chunk(index, members).split(TEXT_GAP))

    def stream_end(self, answers: list[Answer], usage: Json | None) -> str:
        """The chunk with the usage, if the client asked for one, and the end marker."""
        done = "data: [DONE]\n\n"
        if usage is None:
            return done
        return sse_event(self._head | {"choices": [], "usage": usage, "timings": timings(answers[0])}) + done
