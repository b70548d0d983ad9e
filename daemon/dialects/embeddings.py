"""The embedding routes of every dialect. They take the same fields, and differ only in the shape of the reply."""

import base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from treadle.daemon.dialects.peer_fields import UNSUPPORTED_EMBEDDING_FIELDS
from treadle.daemon.dialects.shared_fields import CacheSalt
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.fields.prompts import PromptList
from treadle.daemon.fields.types import Flag, integer
from treadle.daemon.generation.embeddings import embedding_of, serves_embeddings
from treadle.daemon.generation.request import CacheOptions, EmbeddingRequest
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.errors import error_response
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
# Makes a reply from the model's name, the vectors, and the number of tokens in the inputs.
ReplyMaker = Callable[[str, Iterator[EncodedVector], int], object]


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


async def _serve_embeddings(make_reply: ReplyMaker, request: web.Request) -> web.StreamResponse:
    client = engine_client_of(request)
    model = client.deployment.model
    if not serves_embeddings(client.deployment):
        return error_response(501, NOT_AN_EMBEDDER, path=request.path, type="not_supported_error")

    def prepare(body: Json) -> tuple[EmbeddingFields, list[EngineRequest]]:
        fields = EmbeddingFields.parse(body)
        if fields.dimensions and fields.dimensions > model.spec.hidden_size:
            raise FieldError("dimensions", f"may be at most {model.spec.hidden_size}, the model's width")
        cache = CacheOptions(fields.cache_prompt, fields.cache_salt)
        return fields, client.prepare_embeddings(EmbeddingRequest(fields.input, fields.pooling, cache))

    context = request[CONTEXT]
    with context.account.preparing_call():
        fields, requests = await parse_body(request, prepare)
    answers = await client.embed(requests, context.caller)
    vectors = (_encoded_vector(answer, fields) for answer in answers)
    reply = make_reply(model.name, vectors, sum(len(answer.request.prompt) for answer in answers))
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


def _openai_reply(model_name: str, vectors: Iterator[EncodedVector], tokens: int) -> Json:
    def item(index: int, vector: EncodedVector) -> Json:
        encoding = {"encoding_format": "base64"} if isinstance(vector, str) else {}
        return {"object": "embedding", "index": index, "embedding": vector} | encoding

    data = (item(index, vector) for index, vector in enumerate(vectors))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model_name, "data": data, "usage": usage}


def _llama_reply(model_name: str, vectors: Iterator[EncodedVector], tokens: int) -> Iterator[Json]:
    return ({"index": index, "embedding": [vector]} for index, vector in enumerate(vectors))


def _route(path: str, make_reply: ReplyMaker) -> Route:
    return Route("POST", path, partial(_serve_embeddings, make_reply), EmbeddingFields.spellings())


ROUTES = (
    _route("/v1/embeddings", _openai_reply),
    _route("/api/extra/embeddings", _openai_reply),  # KoboldCpp's
    _route("/embedding", _llama_reply),
    _route("/embeddings", _llama_reply),
)
