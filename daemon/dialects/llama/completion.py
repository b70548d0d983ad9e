"""llama-server's own completions."""

from typing import Any

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects import unsupported_routes as unserved
from treadle.daemon.dialects.llama import tokenize as tokens
from treadle.daemon.dialects.logprobs import token_entries
from treadle.daemon.dialects.usage import PACE_FIELDS, Pace, timings, wants_progress
from treadle.daemon.fields.model import REQUIRED, Field, Table, flag, integer, strings
from treadle.daemon.fields.sampling import describe_sampling
from treadle.daemon.generation.builder import GENERATION_FIELDS, generate
from treadle.daemon.generation.limits import build_batch, prompt_list
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.http.responses import dump_flat, sse
from treadle.daemon.preprocessing import prompts
from treadle.kernels.backend import pages_for
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import MAX_LOGPROBS, EngineRequest

STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit"}
MAX_RESPONSE_FIELDS = 256
MAX_SETTINGS_BYTES = 16 << 20  # each answer repeats them


def _alternatives(value: Any) -> int:
    """Clients also send a chat's true and false."""
    return int(value) if isinstance(value, bool) else integer(0, MAX_LOGPROBS)(value)


COMPLETION = Table(
    *GENERATION_FIELDS,
    Field("prompt", prompt_list, REQUIRED),
    Field("n_probs", _alternatives, 0, ("logprobs",)),
    Field("return_tokens", flag, False),
    Field("response_fields", strings(MAX_RESPONSE_FIELDS, 256), ()),
    *PACE_FIELDS,
)


class LlamaReply:
    def __init__(self, service: Deployment, values: Json) -> None:
        self._model = model = service.model
        self._values, self._pool_pages = values, pages_for(service.fleet.config.pool_tokens)
        self.requests = build_batch(
            service,
            values,
            lambda given, field: prompts.encode_prompt(given, model, field),
            values["n_probs"] or None,
            reports_progress=wants_progress(values),
        )
        prompt_count = len(values["prompt"])
        if prompt_count > 1 and len(dump_flat(settings(self.requests[0]))) * len(self.requests) > MAX_SETTINGS_BYTES:
            raise FieldError(
                "prompt", f"is a list whose answers would repeat over {MAX_SETTINGS_BYTES} bytes of settings"
            )
        self._prompt_texts = [model.tokenizer.decode(each.prompt) for each in self.requests[:: values["n"]]]
        self._paces = [Pace(each, values) for each in self.requests]
        self._sent_tokens = [0] * len(self.requests)

    def opening(self) -> str:
        return ""

    def piece(self, index: int, event: GenerationEvent) -> str:
        before = self._progress(index, event)
        if not (event.text or event.tokens):
            return before
        piece = self._piece(index, event) | self._paces[index].timings(event)
        return before + (sse(piece | self._chances(event)) if event.logprobs else f"data: {dump_flat(piece)}\n\n")

    def finish(self, answer: Answer) -> str:
        return self._progress(answer.index, answer.event) + sse(self._chosen(self._final(answer)))

    def closing(self, answers: list[Answer]) -> str:
        return ""

    def whole(self, answers: list[Answer]) -> Json | list[Json]:
        replies = [
            self._chosen(
                self._final(each)
                | {"content": each.event.text, "tokens": each.event.tokens if self._values["return_tokens"] else ()}
                | self._chances(each.event)
            )
            for each in answers
        ]
        return replies if len(replies) > 1 else replies[0]

    def _progress(self, index: int, event: GenerationEvent) -> str:
        progress = self._paces[index].progress(event)
        return sse(self._piece(index, GenerationEvent(event.request_id)) | progress) if progress else ""

    def _piece(self, index: int, event: GenerationEvent) -> Json:
        self._sent_tokens[index] += len(event.tokens)
        return {
            "index": index,
            "content": event.text,
            "tokens": event.tokens,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._sent_tokens[index],
            "tokens_evaluated": len(self.requests[index].prompt),
        }

    def _final(self, ended: Answer) -> Json:
        request, answer, ending = ended.request, ended.event, ended.finish
        room = request.max_new_tokens(request.sequence_limits(self._model.request_tokens, self._pool_pages))
        asked = {name: self._values[name] for name in ("stream", "timings_per_token")}
        return {
            "index": ended.index,
            "content": "",
            "tokens": (),
            "id_slot": ended.slot,
            "stop": True,
            "model": self._model.name,
            "tokens_predicted": len(answer.tokens),
            "tokens_evaluated": len(request.prompt),
            "generation_settings": settings(request) | asked,
            "prompt": self._prompt_texts[ended.index // self._values["n"]],
            "has_new_line": "\n" in answer.text,
            "truncated": ending.shifted or (ending.reason == "length" and len(answer.tokens) >= room),
            "stop_type": STOP_TYPES[ending.reason],
            "stopping_word": ending.detail if ending.reason == "stop" else "",
            "tokens_cached": len(request.prompt) + max(0, len(answer.tokens) - 1),  # the last is never computed
            "timings": timings(ended),
        }

    def _chances(self, event: GenerationEvent) -> Json:
        if self.requests[0].logprobs is None:
            return {}
        entries = token_entries(event, self._model.tokenizer.vocabulary, as_chances=self.requests[0].post_sampling)
        return {"completion_probabilities": entries}

    def _chosen(self, reply: Json) -> Json:
        """Only the `response_fields`, where a slash leads into an object. Those that do not exist are left out."""
        if not (names := self._values["response_fields"]):
            return reply
        inner = {
            f"{key}/{name}": value for key in ("generation_settings", "timings") for name, value in reply[key].items()
        }
        known = reply | inner
        return {name: known[name] for name in names if name in known}


def settings(request: EngineRequest) -> Json:
    return describe_sampling(request.sampling) | {
        "n_predict": request.max_tokens,
        "max_tokens": request.max_tokens,
        "n_keep": request.keep_tokens or 0,
        "n_discard": request.discard_tokens,
        "n_probs": request.logprobs or 0,
        "post_sampling_probs": request.post_sampling,
        "stop": request.stops,
    }


async def completion(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, COMPLETION, LlamaReply)


ROUTES = (("POST", "/completion", completion), ("POST", "/completions", completion), *tokens.ROUTES, *unserved.ROUTES)
