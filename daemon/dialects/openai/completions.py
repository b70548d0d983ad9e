"""OpenAI's text completions."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.endpoint import generation_route
from treadle.daemon.dialects.logprobs import AlternativeCount, LogprobColumns, logprob_entries
from treadle.daemon.dialects.openai.choices import TEXT_GAP, ChoicesEnvelope, OpenAiFields, finish_reason
from treadle.daemon.dialects.reply_formatter import ReplyFormatter, TextChunkTemplate
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.dialects.story_fields import StoryFields
from treadle.daemon.dialects.usage import StreamProgress, timings, usage
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.prompts import PromptList, PromptParts
from treadle.daemon.fields.types import Flag, reader
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request import TextPrompts
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import dump_json, dump_plain
from treadle.daemon.preprocessing.infill import InfillPrompt
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

_NO_TEXT = '"text":""'
_read_alternative_count = reader(AlternativeCount)


def _read_logprobs(value: Any) -> int | None:
    """A count of alternatives. Clients also send a chat's true and false."""
    if isinstance(value, bool):
        return 0 if value else None
    return int(_read_alternative_count(value))


class CompletionFields(StoryFields, OpenAiFields):
    """A text completion's own fields."""

    prompt: PromptList
    logprobs: Annotated[int | None, PlainValidator(_read_logprobs)] = None
    n_probs: AlternativeCount = 0
    echo: Flag = False
    suffix: str = ""

    def generation_prompt(self) -> TextPrompts | InfillPrompt:
        if not self.suffix:
            return TextPrompts(self.prompt, self.memory, self.max_context_length)
        if len(self.prompt) > 1 or self.echo or self.memory:
            raise FieldError("suffix", "cannot be used with several prompts, with echo or with memory")
        return InfillPrompt(self.prompt[0], [self.suffix])

    def alternative_count(self) -> int | None:
        """`GenerationRequest.logprobs`. A `logprobs` of 0 asks for no alternatives, and yields to `n_probs`."""
        return self.n_probs if self.n_probs and not self.logprobs else self.logprobs


class TextCompletion:
    """The `Dialect` of /v1/completions."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(CompletionFields)

    def __init__(self, body: Json, deployment: Deployment) -> None:
        shared = SharedFields.parse(body, CompletionFields)
        fields = CompletionFields.parse(body)
        logprobs = fields.alternative_count()
        request = shared.request(
            fields.generation_prompt(),
            logprobs=logprobs,
            scores_prompt=fields.echo and logprobs is not None,
            reports_progress=fields.needs_progress,
        )
        self.request = replace(request, stops=fields.with_line_stop(request.stops))
        self._fields = fields
        self._deployment = deployment

    def formatter(self, prepared: PreparedGeneration) -> "TextFormatter":
        return TextFormatter(self._deployment, prepared, self._fields)


class TextFormatter(ReplyFormatter):
    """The `ReplyFormatter` of /v1/completions."""

    def __init__(self, deployment: Deployment, prepared: PreparedGeneration, fields: CompletionFields) -> None:
        self._model = deployment.model
        self._fields = fields
        self._requests = prepared.requests
        self._envelope = ChoicesEnvelope(deployment, "cmpl", "text_completion", "text_completion")
        self._finished: list[Answer] = []
        # These go by the choice's index.
        self._progress = [StreamProgress(request, fields) for request in prepared.requests]
        self._echoes: list[str] = []
        self._columns: list[LogprobColumns] = []
        for index, request in enumerate(prepared.requests):
            given = fields.prompt[index // prepared.source.choices]
            echo, hidden_characters = _echo(request, given, self._model) if fields.echo else ("", 0)
            self._echoes.append(echo)
            self._columns.append(LogprobColumns(self._model, request, hidden_characters))

    def whole_reply(self, answers: list[Answer]) -> Json:
        choices = [
            {
                "index": answer.index,
                "text": self._echoes[answer.index] + answer.event.text + self._fields.kept_stop(answer.finish),
                "logprobs": None if answer.request.logprobs is None else self._logprobs(answer.index, answer.event),
                "finish_reason": finish_reason(answer.finish),
            }
            for answer in answers
        ]
        return self._envelope.whole(choices, answers, usage(answers))

    def stream_start(self) -> str:
        return "".join(self._envelope.chunk(index, _text(echo)) for index, echo in enumerate(self._echoes) if echo)

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        progress = self._progress[index].progress_members(event)
        timing = self._progress[index].timing_members(event)
        chunks = self._envelope.chunk(index, _NO_TEXT, extras=progress) if progress else ""
        has_logprobs = event.logprobs or (event.progress and self._requests[index].scores_prompt)
        if not (event.text or has_logprobs):
            return chunks
        logprobs = dump_json(self._logprobs(index, event)) if has_logprobs else "null"
        return chunks + self._envelope.chunk(index, _text(event.text), logprobs, extras=timing)

    def text_template(self, index: int) -> TextChunkTemplate | None:
        return None if self._progress[index].shows_timings else self._envelope.template(index, f'"text":{TEXT_GAP}')

    def stream_finish(self, answer: Answer) -> str:
        chunks = ""
        progress = answer.event.progress
        if progress and not answer.event.tokens:  # With no token to generate, the last progress comes with the finish.
            unsent = replace(progress, logprobs=progress.logprobs[self._columns[answer.index].scored_tokens :])
            chunks += self.stream_event(answer.index, GenerationEvent(answer.request.id, progress=unsent))
        if stop := self._fields.kept_stop(answer.finish):
            chunks += self._envelope.chunk(answer.index, _text(stop))

        extras = {"timings": timings(answer)}
        self._finished.append(answer)
        is_last = len(self._finished) == len(self._requests)
        if is_last and not self._fields.stream_options.include_usage:  # llama-server's clients expect it here unasked.
            extras["usage"] = usage(sorted(self._finished, key=lambda finished: finished.index))
        reason = dump_plain(finish_reason(answer.finish))
        return chunks + self._envelope.chunk(answer.index, _NO_TEXT, reason=reason, extras=extras)

    def stream_end(self, answers: list[Answer]) -> str:
        return self._envelope.stream_end(answers, usage(answers) if self._fields.stream_options.include_usage else None)

    def _logprobs(self, index: int, event: GenerationEvent) -> Json:
        """OpenAI's shape, and llama-server's beside it."""
        return self._columns[index].format(event) | {"content": logprob_entries(event, self._model)}


def _text(text: str) -> str:
    return f'"text":{dump_plain(text)}'


def _echo(request: EngineRequest, given: PromptParts, model: ServedModel) -> tuple[str, int]:
    """The prompt's text, and how many characters before it are left out: the BOS and space that tokenising added."""
    decoded = model.tokenizer.decode(request.prompt)
    match given:
        case [str(text)] if decoded.endswith(text):
            return text, len(decoded) - len(text)
    return decoded, 0


ROUTES = (generation_route("/v1/completions", TextCompletion),)
