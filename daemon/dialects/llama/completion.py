"""llama-server's own /completion."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, PlainValidator

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.endpoint import generation_route
from treadle.daemon.dialects.llama.props import generation_settings
from treadle.daemon.dialects.logprobs import AlternativeCount, logprob_entries
from treadle.daemon.dialects.reply_formatter import ReplyFormatter
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.dialects.usage import ProgressFields, StreamProgress, timings
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.images import MEDIA_MARKER, read_images
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import spelt
from treadle.daemon.fields.prompts import read_prompts
from treadle.daemon.fields.types import Flag, strings
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request import TextPrompts, TextWithImages
from treadle.daemon.generation.request_group import NO_SLOT, Answer
from treadle.daemon.http.responses import dump_chunk, dump_plain, sse_event
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.events import GenerationEvent

STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit"}  # for each finish reason
MAX_RESPONSE_FIELDS = 256
MAX_SETTINGS_BYTES = 16 << 20  # of `generation_settings` in one reply, where each answer repeats them


def _flag_as_count(value: Any) -> Any:
    """Clients also send a chat's true and false for `logprobs`."""
    return int(value) if isinstance(value, bool) else value


class LlamaReplyFields(ProgressFields):
    """The fields that shape a reply of /completion or /infill."""

    n_probs: Annotated[AlternativeCount, BeforeValidator(_flag_as_count), spelt("n_probs", "logprobs")] = 0
    return_tokens: Flag = False
    response_fields: Annotated[tuple[str, ...], strings(MAX_RESPONSE_FIELDS, 256)] = ()


def _read_prompt(value: Any) -> TextPrompts | TextWithImages:
    if not (isinstance(value, dict) and value.get("multimodal_data")):
        return TextPrompts(read_prompts(value))
    images = read_images(value["multimodal_data"])
    text = value.get("prompt_string")
    if not isinstance(text, str) or text.count(MEDIA_MARKER) != len(images):
        raise ValueError(f"needs a prompt_string with one {MEDIA_MARKER} for each image in its multimodal_data")
    for image in images:
        text = text.replace(MEDIA_MARKER, image.marker, 1)
    return TextWithImages(text, images)


class LlamaFields(LlamaReplyFields):
    """The own fields of /completion."""

    prompt: Annotated[TextPrompts | TextWithImages, PlainValidator(_read_prompt)]


class LlamaCompletion:
    """The `Dialect` of /completion."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(LlamaFields)

    def __init__(self, body: Json, deployment: Deployment) -> None:
        shared = SharedFields.parse(body, LlamaFields)
        fields = LlamaFields.parse(body)
        self.request = shared.request(
            fields.prompt, logprobs=fields.n_probs or None, reports_progress=fields.needs_progress
        )
        self._fields = fields
        self._deployment = deployment

    def formatter(self, prepared: PreparedGeneration) -> "LlamaFormatter":
        return LlamaFormatter(self._deployment, prepared, self._fields)


class LlamaFormatter(ReplyFormatter):
    """The `ReplyFormatter` of /completion."""

    def __init__(self, deployment: Deployment, prepared: PreparedGeneration, fields: LlamaReplyFields) -> None:
        _check_settings_size(prepared)
        self._deployment = deployment
        self._source = prepared.source
        self._requests = prepared.requests
        self._is_prompt_cut = prepared.is_prompt_cut
        self._fields = fields
        first_choices = prepared.requests[:: prepared.source.choices]
        self._prompt_texts = [deployment.model.tokenizer.decode(request.prompt) for request in first_choices]
        # These go by the request's index.
        self._progress = [StreamProgress(request, fields) for request in prepared.requests]
        self._sent_tokens = [0] * len(prepared.requests)

    def whole_reply(self, answers: list[Answer]) -> Json | list[Json]:
        replies = []
        for answer in answers:
            text = {"content": answer.event.text, "tokens": answer.event.tokens if self._fields.return_tokens else ()}
            replies.append(self._selected(self._summary(answer) | text | self._probabilities(answer.event)))
        return replies if len(replies) > 1 else replies[0]

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        progress = self._progress_event(index, event)
        if not (event.text or event.tokens):
            return progress
        if not event.logprobs:
            return f"{progress}data: {dump_chunk(self._timed_chunk(index, event))}\n\n"  # `sse_event` in one call
        chunks = (
            self._timed_chunk(index, single) | self._probabilities(single)
            for single in _one_token_each(event, self._deployment.model)
        )
        return progress + "".join(map(sse_event, chunks))

    def stream_finish(self, answer: Answer) -> str:
        return self._progress_event(answer.index, answer.event) + sse_event(self._selected(self._summary(answer)))

    def _progress_event(self, index: int, event: GenerationEvent) -> str:
        progress = self._progress[index].progress_members(event)
        return sse_event(self._chunk(index, GenerationEvent(event.request_id)) | progress) if progress else ""

    def _timed_chunk(self, index: int, event: GenerationEvent) -> Json:
        return self._chunk(index, event) | self._progress[index].timing_members(event)

    def _chunk(self, index: int, event: GenerationEvent) -> Json:
        self._sent_tokens[index] += len(event.tokens)
        return {
            "index": index,
            "content": event.text,
            "tokens": event.tokens,
            "stop": False,
            "id_slot": NO_SLOT,
            "tokens_predicted": self._sent_tokens[index],
            "tokens_evaluated": len(self._requests[index].prompt),
        }

    def _summary(self, answer: Answer) -> Json:
        """The members of a finished answer's reply, with its text and tokens left empty."""
        request, finish = answer.request, answer.finish
        generated_tokens = len(answer.event.tokens)
        filled_context = finish.reason == "length" and self._deployment.fills_context(request, generated_tokens)
        stream_settings = {"stream": self._source.stream, "timings_per_token": self._fields.timings_per_token}
        return {
            "index": answer.index,
            "content": "",
            "tokens": (),
            "id_slot": answer.slot_id if self._source.cache.slot_id is None else self._source.cache.slot_id,
            "stop": True,
            "model": self._deployment.model.name,
            "tokens_predicted": generated_tokens,
            "tokens_evaluated": len(request.prompt),
            "generation_settings": generation_settings(request) | stream_settings,
            "prompt": self._prompt_texts[answer.index // self._source.choices],
            "has_new_line": "\n" in answer.event.text,
            "truncated": finish.shifted or filled_context or self._is_prompt_cut,
            "stop_type": STOP_TYPES[finish.reason],
            "stopping_word": finish.detail if finish.reason == "stop" else "",
            "tokens_cached": len(request.prompt) + max(0, generated_tokens - 1),  # The last is never computed.
            "timings": timings(answer),
        }

    def _probabilities(self, event: GenerationEvent) -> Json:
        if self._source.logprobs is None:
            return {}
        entries = logprob_entries(event, self._deployment.model, as_probabilities=self._source.post_sampling_logprobs)
        return {"completion_probabilities": entries}

    def _selected(self, reply: Json) -> Json:
        """Only the `response_fields`, where a slash leads into an object. Those that do not exist are left out."""
        if not self._fields.response_fields:
            return reply
        available = dict(reply)
        for key in ("generation_settings", "timings"):
            available |= {f"{key}/{name}": value for name, value in reply[key].items()}
        return {name: available[name] for name in self._fields.response_fields if name in available}


def _check_settings_size(prepared: PreparedGeneration) -> None:
    """Refuse a call whose answers would repeat too many bytes of `generation_settings`."""
    requests = prepared.requests
    if len(requests) > 1 and len(dump_plain(generation_settings(requests[0]))) * len(requests) > MAX_SETTINGS_BYTES:
        field = "prompt" if len(requests) > prepared.source.choices else "n"
        raise FieldError(field, f"asks for answers that would repeat over {MAX_SETTINGS_BYTES} bytes of settings")


def _one_token_each(event: GenerationEvent, model: ServedModel) -> Iterator[GenerationEvent]:
    """Split an event into one event a token, since llama-server's clients read only a chunk's first probabilities.

    Each token takes its own text, if that is next to be sent. The last takes whatever is left.
    """
    text_left = event.text
    last_position = len(event.tokens) - 1
    for position, (token, logprobs) in enumerate(zip(event.tokens, event.logprobs, strict=True)):
        text = model.token_bytes(token).decode(errors="replace")
        if position == last_position:
            text = text_left
        elif not text_left.startswith(text):
            text = ""
        text_left = text_left.removeprefix(text)
        yield GenerationEvent(event.request_id, text=text, tokens=(token,), logprobs=(logprobs,))


ROUTES = (generation_route("/completion", LlamaCompletion), generation_route("/completions", LlamaCompletion))
