"""Embeddings, in every dialect."""

import base64
from collections.abc import Callable, Iterator
from typing import Any, get_args

import numpy as np
from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.peer_fields import EMBEDDING_REFUSALS
from treadle.daemon.fields.model import REQUIRED, BadValueError, Field, Reader, Table, anything, integer
from treadle.daemon.generation.builder import CACHE_FIELDS, answer_all
from treadle.daemon.generation.limits import each_built, prompt_list
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError, GenerationError, error_response
from treadle.daemon.http.responses import dump, send_json
from treadle.daemon.preprocessing.prompts import Parts, encode_parts
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.kernels.backend import Floats
from treadle.workers.protocol.requests import EngineRequest, Pooling

FILE_POOLINGS = {0: "mean", 1: "mean", 2: "cls", 3: "last", 4: "rank"}  # by the file's pooling_type, in which 0 is none
LARGEST = 32760  # what llama-server scales the largest value to, for 16-bit integers
NUMBER_BYTES = 22  # about what one takes in JSON
NOT_AN_EMBEDDER = (
    "this model's file does not say that it makes embeddings: serve an embedding model, "
    "or start the server with --embeddings to pool this one's states all the same"
)

Vector = list[float] | str


def _one_of(*names: str) -> Reader:
    def read(value: Any) -> Any:
        if value not in names:
            raise BadValueError(f"must be {' or '.join(names)}")
        return value

    return read


EMBEDDING = Table(
    Field("input", prompt_list, REQUIRED, ("content",)),
    Field("model", anything),
    Field("pooling", _one_of(*get_args(Pooling))),
    Field("encoding_format", _one_of("float", "base64"), "float"),
    Field("dimensions", integer(1)),
    Field("embd_normalize", integer(-1), 2),
    *CACHE_FIELDS,
    *EMBEDDING_REFUSALS,
)


def _requests(service: Deployment, values: Json) -> list[EngineRequest]:
    model = service.model
    if (values["dimensions"] or 0) > model.spec.hidden_size:
        raise FieldError("dimensions", f"may be at most {model.spec.hidden_size}, the model's width")
    file_pooling: Any = FILE_POOLINGS.get(model.pooling_type, model.pooling_type)
    pooling = values["pooling"] or service.defaults.get("pooling") or file_pooling
    if pooling not in get_args(Pooling):
        raise FieldError("pooling", f"must be given as mean or last, since Treadle does not support {pooling!r}")

    def build(given: Parts, field: str) -> list[EngineRequest]:
        caching = {each.name: values[each.name] for each in CACHE_FIELDS}
        return [EngineRequest(next(service.request_ids), _encode(given, field, model), 0, pooling=pooling, **caching)]

    return each_built("input", values["input"], build)


def _encode(given: Parts, field: str, model: ServedModel) -> tuple[int, ...]:
    """It may fill the context, since nothing follows it."""
    if not any(part != "" for part in given):
        raise FieldError(field, "must not be empty")
    tokens, eos = encode_parts(field, given, model, True, True), model.tokenizer.added_eos
    # A model that pools the last token was trained with its EOS there.
    if isinstance(given[-1], str) and eos is not None and tokens[-1:] != [eos]:
        tokens.append(eos)
    if not 0 < len(tokens) <= model.request_tokens:
        raise FieldError(field, f"would take {len(tokens)} tokens, and the context holds 1 to {model.request_tokens}")
    return tuple(tokens)


def _vectors(values: Json, answers: list[Answer]) -> Iterator[Vector]:
    for each in answers:
        vector = np.frombuffer(each.finish.embedding, "<f4")[: values["dimensions"]]
        if not np.isfinite(vector).all():
            raise GenerationError("there is no embedding, since the model's states are not finite")
        vector = _normalised(vector, values["embd_normalize"])
        yield base64.b64encode(vector.tobytes()).decode() if values["encoding_format"] == "base64" else vector.tolist()


def _normalised(vector: Floats, power: int) -> Floats:
    if power < 0 or not vector.any():
        return vector
    scaled = vector.astype(np.float64) / np.abs(vector).max()  # so that no power overflows
    return np.asarray(scaled / np.linalg.norm(scaled, power) if power else scaled * LARGEST, "<f4")


def _openai_reply(model: ServedModel, vectors: Iterator[Vector], tokens: int) -> Json:
    data = (
        {"object": "embedding", "index": index, "embedding": each}
        | ({"encoding_format": "base64"} if isinstance(each, str) else {})
        for index, each in enumerate(vectors)
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model.name, "data": data, "usage": usage}


def _llama_reply(model: ServedModel, vectors: Iterator[Vector], tokens: int) -> Iterator[Json]:
    return ({"index": index, "embedding": [each]} for index, each in enumerate(vectors))


async def _embed(
    service: Deployment, http: web.Request, reply: Callable[[ServedModel, Iterator[Vector], int], object]
) -> web.StreamResponse:
    if not (service.model.pooling_type or service.defaults.get("pooling") or service.defaults.get("embeddings")):
        return error_response(501, NOT_AN_EMBEDDER, path=http.path, type="not_supported_error")
    values, requests = await service.prepare(http, EMBEDDING, lambda values: (values, _requests(service, values)))
    answers, model = await answer_all(service, http, requests), service.model
    body = reply(model, _vectors(values, answers), sum(len(each.prompt) for each in requests))
    size_bytes = len(answers) * model.spec.hidden_size * NUMBER_BYTES
    return await send_json(http, await service.off_loop(size_bytes, lambda: dump(body).encode()))


async def openai_embeddings(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await _embed(service, request, _openai_reply)


async def llama_embeddings(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await _embed(service, request, _llama_reply)


ROUTES = (
    ("POST", "/v1/embeddings", openai_embeddings),
    ("POST", "/api/extra/embeddings", openai_embeddings),  # KoboldCpp's
    ("POST", "/embedding", llama_embeddings),
    ("POST", "/embeddings", llama_embeddings),
)
