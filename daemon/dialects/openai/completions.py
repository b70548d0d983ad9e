"""OpenAI's text completions."""

from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.kobold.generate import STORY_FIELDS, kept_stop, stops
from treadle.daemon.dialects.logprobs import TokenColumns, token_entries
from treadle.daemon.dialects.openai.choices import SHARED_FIELDS, Kind, OpenAiReply
from treadle.daemon.dialects.usage import PACE_FIELDS, usage, wants_progress
from treadle.daemon.fields.model import REQUIRED, Field, Table, flag, integer
from treadle.daemon.generation.builder import generate
from treadle.daemon.generation.limits import build_batch, prompt_list
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.http.responses import dump, dump_flat
from treadle.daemon.preprocessing import prompts
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.truncation import encode_with_memory
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import MAX_LOGPROBS, EngineRequest


def _alternatives(value: Any) -> int | None:
    """Text completions count alternatives, but clients also send a chat's true and false."""
    if isinstance(value, bool):
        return 0 if value else None
    return integer(0, MAX_LOGPROBS)(value)


COMPLETION = Table(
    *SHARED_FIELDS,
    Field("prompt", prompt_list, REQUIRED),
    Field("logprobs", _alternatives),
    Field("n_probs", integer(0, MAX_LOGPROBS), 0),
    Field("echo", flag, False),
    *PACE_FIELDS,
    *STORY_FIELDS,
)
TEXT = Kind("cmpl", "text_completion", "text_completion", lambda text: {"text": text}, None, '"text":""')


class TextReply(OpenAiReply):
    def __init__(self, service: Deployment, values: Json) -> None:
        model, requests = service.model, _requests(service, values)
        super().__init__(TEXT, requests, model.name, service.system_fingerprint, self._logprobs_of, values)
        self._values, self._vocabulary = values, model.tokenizer.vocabulary
        self._echoes, self._columns = [], []
        for index, each in enumerate(requests):
            echo, hidden = _echo(each, values["prompt"][index // values["n"]], model) if values["echo"] else ("", 0)
            self._echoes.append(echo)
            self._columns.append(TokenColumns(self._vocabulary, each, hidden))
        self._ended: list[Answer] = []

    def opening(self) -> str:
        echoes = enumerate(self._echoes)
        return "".join(self._chunk(index, _text(echo)) for index, echo in echoes if echo)

    def piece(self, index: int, event: GenerationEvent) -> str:
        before, timings = self._progress(index, event), self._paces[index].timings(event)
        has_logprobs = event.logprobs or (event.progress and self.requests[index].scores_prompt)
        if not (event.text or has_logprobs):
            return before
        logprobs = dump(self._logprobs_of(index, event)) if has_logprobs else "null"
        return before + self._chunk(index, _text(event.text), logprobs, more=timings)

    def finish(self, answer: Answer) -> str:
        """With no token to generate, the last of a prompt's progress comes with the ending."""
        unsent = ""
        if (progress := answer.event.progress) and not answer.event.tokens:
            rest = replace(progress, logprobs=progress.logprobs[self._columns[answer.index].scored_tokens :])
            unsent = self.piece(answer.index, GenerationEvent(answer.request.id, progress=rest))
        if stop := kept_stop(self._values, answer.finish):
            unsent += self._chunk(answer.index, _text(stop))
        return unsent + super().finish(answer)

    def whole(self, answers: list[Answer]) -> Json:
        texts = (self._echoes[each.index] + each.event.text + kept_stop(self._values, each.finish) for each in answers)
        return super().whole(
            [replace(each, event=replace(each.event, text=text)) for each, text in zip(answers, texts, strict=True)]
        )

    def _last_words(self, answer: Answer) -> Json:
        """llama-server's clients get `usage` here without asking."""
        self._ended.append(answer)
        if self._include_usage or len(self._ended) < len(self.requests):
            return super()._last_words(answer)
        return super()._last_words(answer) | {"usage": usage(sorted(self._ended, key=lambda each: each.index))}

    def _logprobs_of(self, index: int, event: GenerationEvent) -> Json:
        """OpenAI's shape, and llama-server's beside it."""
        return self._columns[index].of(event) | {"content": token_entries(event, self._vocabulary)}


def _text(text: str) -> str:
    return f'"text":{dump_flat(text)}'


def _requests(service: Deployment, values: Json) -> list[EngineRequest]:
    if values["memory"] and len(values["prompt"]) > 1:
        raise FieldError("memory", "cannot be used with several prompts")
    values = values | {"stop": stops(values)}
    encode = partial(encode_with_memory, values, model=service.model)
    logprobs = values["logprobs"] or values["n_probs"] or values["logprobs"]  # 0 and None differ, and yield to a count
    scores = values["echo"] and logprobs is not None
    return build_batch(service, values, encode, logprobs, scores_prompt=scores, reports_progress=wants_progress(values))


def _echo(request: EngineRequest, given: prompts.Parts, model: ServedModel) -> tuple[str, int]:
    """The prompt's text, and how many characters before it are left out: the BOS and space that tokenising added."""
    text = model.tokenizer.decode(request.prompt)
    match given:
        case [str(words)] if text.endswith(words):
            return words, len(text) - len(words)
    return text, 0


async def completions(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, COMPLETION, TextReply)


ROUTES = (("POST", "/v1/completions", completions),)
