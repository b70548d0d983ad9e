"""The embedding routes of every dialect. They share their fields, and differ in the shape of the reply."""

import base64
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from treadle.daemon.dialects.peer_fields import UNSUPPORTED_EMBEDDING_FIELDS
from treadle.daemon.dialects.shared_fields import CacheSalt
from treadle.daemon.fields.errors import FieldError, UnsupportedError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.fields.prompts import PromptList
from treadle.daemon.fields.types import Flag, integer
from treadle.daemon.generation.embeddings import embedding_of, serves_embeddings
from treadle.daemon.generation.request import CacheOptions, EmbeddingRequest
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.request_context import CONTEXT, engine_client_of, run_job
from treadle.daemon.http.responses import dump_json, send_json
from treadle.daemon.http.routes import Route
from treadle.workers.protocol.requests import EngineRequest, Pooling

INT16_PEAK = 32760  # what llama-server scales the largest value to, for `embd_normalize` 0
NUMBER_BYTES = 22  # about the size of one number in JSON
NOT_AN_EMBEDDER = (
    "this model's file does not say that it makes embeddings: serve an embedding model, "
    "or start the server with --embeddings to pool this one's states all the same"
)

EncodedVector = list[float] | str


@dataclass(frozen=True, slots=True)
class Embeddings:
    """The result of one call."""

    model_name: str
    vectors: Iterator[EncodedVector]
    tokens: int  # of all the inputs
    seconds: float


ReplyMaker = Callable[[Embeddings], object]


class EmbeddingFields(RequestFields):
    unsupported = UNSUPPORTED_EMBEDDING_FIELDS

    input: Annotated[PromptList, spelt("input", "content")]
    model: Any = None
    pooling: Pooling | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int | None, integer(1)] = None
    embd_normalize: Annotated[int, integer(-1)] = 2  # the p of a p-norm; 0 scales to 16-bit integers, and -1 is none
    cache_prompt: Flag = True
    cache_salt: CacheSalt = ""
    truncate: Flag = False


async def _serve_embeddings(
    route_fields: type[EmbeddingFields], make_reply: ReplyMaker, request: web.Request
) -> web.StreamResponse:
    client = engine_client_of(request)
    model = client.deployment.model
    if not serves_embeddings(client.deployment):
        raise UnsupportedError(NOT_AN_EMBEDDER)

    def prepare(body: Json) -> tuple[EmbeddingFields, list[EngineRequest]]:
        fields = route_fields.parse(body)
        if fields.dimensions and fields.dimensions > model.spec.hidden_size:
            raise FieldError("dimensions", f"may be at most {model.spec.hidden_size}, the model's width")
        cache = CacheOptions(fields.cache_prompt, fields.cache_salt)
        return fields, client.prepare_embeddings(EmbeddingRequest(fields.input, fields.pooling, cache, fields.truncate))

    context = request[CONTEXT]
    with context.account.preparing_call():
        fields, requests = await parse_body(request, prepare)
    answers = await client.embed(requests, context.caller)
    vectors = (_encoded_vector(answer, fields) for answer in answers)
    tokens = sum(len(answer.request.prompt) for answer in answers)
    reply = make_reply(Embeddings(model.name, vectors, tokens, time.monotonic() - context.started_at))
    size_bytes = len(answers) * model.spec.hidden_size * NUMBER_BYTES
    return await send_json(request, await run_job(request, size_bytes, lambda: dump_json(reply).encode()))


def _encoded_vector(answer: Answer, fields: EmbeddingFields) -> EncodedVector:
    vector = _normalised(embedding_of(answer, fields.dimensions), fields.embd_normalize)
    if fields.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    numbers: list[float] = vector.tolist()
    return numbers


def _normalised(vector: NDArray[np.float32], power: int) -> NDArray[np.float32]:
    if power < 0 or not vector.any():
        return vector
    scaled = vector.astype(np.float64) / np.abs(vector).max()  # so that no power overflows
    return np.asarray(scaled * INT16_PEAK if power == 0 else scaled / np.linalg.norm(scaled, power), "<f4")


def _openai_reply(embedded: Embeddings) -> Json:
    def item(index: int, vector: EncodedVector) -> Json:
        encoding = {"encoding_format": "base64"} if isinstance(vector, str) else {}
        return {"object": "embedding", "index": index, "embedding": vector} | encoding

    data = (item(index, vector) for index, vector in enumerate(embedded.vectors))
    usage = {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}
    return {"object": "list", "model": embedded.model_name, "data": data, "usage": usage}


def _llama_reply(embedded: Embeddings) -> Iterator[Json]:
    return ({"index": index, "embedding": [vector]} for index, vector in enumerate(embedded.vectors))


def embedding_route(path: str, make_reply: ReplyMaker, route_fields: type[EmbeddingFields] = EmbeddingFields) -> Route:
    return Route("POST", path, partial(_serve_embeddings, route_fields, make_reply), route_fields.spellings())


ROUTES = (
    embedding_route("/v1/embeddings", _openai_reply),
    embedding_route("/api/extra/embeddings", _openai_reply),  # KoboldCpp's
    embedding_route("/embedding", _llama_reply),
    embedding_route("/embeddings", _llama_reply),
)
