"""The embedding routes of every dialect. They share their fields, and differ in the shape of the reply."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from treadle.daemon.dialects.peer_fields import UNSUPPORTED_EMBEDDING_FIELDS
from treadle.daemon.dialects.prompt_endpoint import prompt_route
from treadle.daemon.dialects.shared_fields import CacheSalt
from treadle.daemon.fields.adapter_scales import ScalesById
from treadle.daemon.fields.errors import FieldError, UnsupportedError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.fields.prompts import PromptList
from treadle.daemon.fields.types import Flag, integer
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.embeddings import default_pooling, embeddings_of, serves_embeddings, serves_reranking
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.generation.request import CacheOptions, EmbeddingRequest
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import EncodedJson
from treadle.daemon.http.routes import Route

INT16_PEAK = 32760  # what llama-server scales the largest value to, for `embd_normalize` 0
NUMBER_BYTES = 22  # about the size of one number in JSON
NOT_AN_EMBEDDER = (
    "this model's file does not say that it makes embeddings: serve an embedding model, "
    "or start the server with --embeddings to pool this one's states all the same"
)
A_RERANKER = "this model is a reranker, which scores documents against a query: use /v1/rerank"


@dataclass(frozen=True, slots=True)
class Embeddings:
    """The result of one call."""

    model_name: str
    vectors: list[list[EncodedJson]]  # for each input: its one vector, or with the pooling "none" each token's
    is_base64: bool
    tokens: int  # of all the inputs
    seconds: float


ReplyMaker = Callable[[Embeddings], object]


class EmbeddingFields(RequestFields):
    unsupported = UNSUPPORTED_EMBEDDING_FIELDS
    can_list_tokens: ClassVar[bool] = False  # whether the reply has room for a vector of each token

    input: Annotated[PromptList, spelt("input", "content")]
    model: Any = None
    pooling: Literal["none", "mean", "cls", "last"] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int | None, integer(1)] = None
    embd_normalize: Annotated[int, integer(-1)] = 2  # the p of a p-norm; 0 scales to 16-bit integers, and -1 is none
    cache_prompt: Flag = True
    cache_salt: CacheSalt = ""
    lora: ScalesById = Field(default_factory=dict)
    truncate: Flag = False


class _LlamaFields(EmbeddingFields):
    can_list_tokens = True


def _openai_reply(embedded: Embeddings) -> Json:
    encoding = {"encoding_format": "base64"} if embedded.is_base64 else {}
    data = [
        {"object": "embedding", "index": index, "embedding": vector} | encoding
        for index, [vector] in enumerate(embedded.vectors)
    ]
    usage = {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}
    return {"object": "list", "model": embedded.model_name, "data": data, "usage": usage}


def _llama_reply(embedded: Embeddings) -> list[Json]:
    return [{"index": index, "embedding": vectors} for index, vectors in enumerate(embedded.vectors)]


class EmbeddingCall:
    """The `PromptCall` of the embedding routes. By default it has OpenAI's form."""

    def __init__(
        self,
        body: Json,
        client: EngineClient,
        caller: Caller,
        route_fields: type[EmbeddingFields] = EmbeddingFields,
        make_reply: ReplyMaker = _openai_reply,
    ) -> None:
        model = client.deployment.model
        if not serves_embeddings(client.deployment):
            raise UnsupportedError(A_RERANKER if serves_reranking(client.deployment) else NOT_AN_EMBEDDER)
        fields = route_fields.parse(body)
        if fields.dimensions and fields.dimensions > model.spec.hidden_size:
            raise FieldError("dimensions", f"may be at most {model.spec.hidden_size}, the model's width")
        if (fields.pooling or default_pooling(client.deployment)) == "none" and not fields.can_list_tokens:
            raise FieldError(
                "pooling", "cannot be none on this route, which has one vector for an input: use /embedding"
            )
        cache = CacheOptions(fields.cache_prompt, fields.cache_salt)
        self.requests = client.prepare_embeddings(
            EmbeddingRequest(fields.input, fields.pooling, cache, fields.truncate, fields.lora)
        )
        self._fields = fields
        self._model_name = model.name
        self._make_reply = make_reply

    def reply(self, answers: list[Answer], seconds: float) -> object:
        fields = self._fields
        is_pooled = all(request.pooling != "none" for request in self.requests)
        power = fields.embd_normalize if is_pooled or "embd_normalize" in fields.model_fields_set else -1
        is_base64 = fields.encoding_format == "base64"
        vectors = [
            [_encoded(_normalised(vector, power), is_base64) for vector in rows[:, : fields.dimensions]]
            for rows in embeddings_of(answers)
        ]
        tokens = sum(len(request.prompt) for request in self.requests)
        return self._make_reply(Embeddings(self._model_name, vectors, is_base64, tokens, seconds))

    def reply_bytes(self, answers: list[Answer]) -> int:
        return sum(len(answer.finish.embedding) for answer in answers) // np.float32().itemsize * NUMBER_BYTES


def _encoded(vector: NDArray[np.float32], is_base64: bool) -> EncodedJson:
    """A vector's JSON. msgspec writes numbers ten times as fast as the standard encoder."""
    value = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
    return EncodedJson(msgspec.json.encode(value).decode())


def _normalised(vector: NDArray[np.float32], power: int) -> NDArray[np.float32]:
    if power < 0 or not vector.any():
        return vector
    scaled = vector.astype(np.float64) / np.abs(vector).max()  # so that no power overflows
    return np.asarray(scaled * INT16_PEAK if power == 0 else scaled / np.linalg.norm(scaled, power), "<f4")


def embedding_route(path: str, make_reply: ReplyMaker, route_fields: type[EmbeddingFields] = EmbeddingFields) -> Route:
    parse = partial(EmbeddingCall, route_fields=route_fields, make_reply=make_reply)
    return prompt_route(path, parse, route_fields.spellings())


ROUTES = (
    embedding_route("/v1/embeddings", _openai_reply),
    embedding_route("/api/extra/embeddings", _openai_reply),  # KoboldCpp's
    embedding_route("/embedding", _llama_reply, _LlamaFields),
    embedding_route("/embeddings", _llama_reply, _LlamaFields),
)
