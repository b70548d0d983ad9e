"""The reranking routes, in the forms of Jina and llama-server, of Cohere, and of Text Embeddings Inference (TEI).

Jina's form and Cohere's first share their paths, so one reply has the members of both. As on llama-server, a body with
`texts` is TEI's.
"""

import math
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from treadle.daemon.dialects.prompt_endpoint import prompt_route
from treadle.daemon.dialects.shared_fields import CacheSalt
from treadle.daemon.fields.adapter_scales import ScalesById
from treadle.daemon.fields.errors import FieldError, UnsupportedError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.fields.prompts import MAX_ANSWERS
from treadle.daemon.fields.types import Flag, OptionalFlag, integer, read_integer
from treadle.daemon.fields.unsupported import UnsupportedField
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.embeddings import embeddings_of, serves_reranking
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.generation.request import CacheOptions, RerankRequest
from treadle.daemon.generation.request_group import Answer

NOT_A_RERANKER = "this model is not a reranker: serve a cross-encoder with its rank head, or Qwen3-Reranker"
MAY_BE_A_RERANKER = "this model's file does not say that it is a reranker: if it is, start the server with --reranking"
MAX_RANK_FIELDS = 64
RESULT_BYTES = 64  # about the size of one result in JSON, without its text


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class RerankFields(RequestFields):
    """The fields of all the forms, which do not clash."""

    unsupported = (
        UnsupportedField("max_chunks_per_doc", "a document in several chunks", read_integer, lambda count: count == 1),
        UnsupportedField("instruction", "an instruction other than the one in the model's template"),
        UnsupportedField("return_embeddings", "the documents' embeddings"),
        UnsupportedField("truncate_prompt_tokens", "a cut without `truncate` or `max_tokens_per_doc`"),
    )

    query: str
    documents: Annotated[list[Any] | None, Field(max_length=MAX_ANSWERS)] = None  # strings, or objects
    texts: Annotated[list[str] | None, Field(max_length=MAX_ANSWERS)] = None
    model: Any = None
    top_n: Annotated[int | None, integer(1), spelt("top_n", "top_k")] = None
    return_documents: Annotated[Flag, spelt("return_documents", "return_text")] = False
    rank_fields: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_RANK_FIELDS)] = ("text",)  # of an object
    raw_scores: OptionalFlag = None
    truncate: Annotated[Flag, spelt("truncate", "truncation")] = False
    truncation_direction: Annotated[Literal["left", "right"], BeforeValidator(_lower_case)] = "right"
    max_tokens_per_doc: Annotated[int | None, integer(1)] = None
    cache_prompt: Flag = True
    cache_salt: CacheSalt = ""
    lora: ScalesById = Field(default_factory=dict)

    @property
    def is_tei(self) -> bool:
        return self.texts is not None

    def request(self) -> RerankRequest:
        if (self.documents is None) == (self.texts is None):
            raise FieldError("documents", "or texts must be given, and not both")
        may_cut = self.truncate or self.max_tokens_per_doc is not None
        return RerankRequest(
            query=self.query,
            documents=self.texts or [self._text_of(index, item) for index, item in enumerate(self.documents or ())],
            documents_field="texts" if self.is_tei else "documents",
            cache=CacheOptions(self.cache_prompt, self.cache_salt),
            lora=self.lora,
            cut_side=self.truncation_direction if may_cut else None,
            max_document_tokens=self.max_tokens_per_doc,
        )

    def _text_of(self, index: int, document: Any) -> str:
        """A string, or the `rank_fields` of an object. Several of those are written as lines of `name: value`."""
        if isinstance(document, str):
            return document
        names = dict.fromkeys(self.rank_fields)
        if not isinstance(document, dict) or not all(isinstance(document.get(name), str) for name in names):
            raise FieldError(
                f"documents[{index}]", "must be a string, or an object with a string in each of rank_fields"
            )
        if len(names) == 1:
            return str(document[self.rank_fields[0]])
        return "\n".join(f"{name}: {document[name]}" for name in names)


class RerankCall:
    """The `PromptCall` of the reranking routes."""

    def __init__(self, body: Json, client: EngineClient, caller: Caller, always_normalises: bool = False) -> None:
        model = client.deployment.model
        if not serves_reranking(client.deployment):
            raise UnsupportedError(MAY_BE_A_RERANKER if model.rerank_format else NOT_A_RERANKER)
        fields = RerankFields.parse(body)
        request = fields.request()
        self.requests = client.prepare_reranking(request)
        # llama-server gives a cross-encoder's logit, and a decoder's probability. The others always give from 0 to 1.
        is_raw_by_default = model.spec.is_encoder and not (always_normalises or fields.is_tei)
        self._is_raw = is_raw_by_default if fields.raw_scores is None else fields.raw_scores
        self._fields = fields
        self._documents = request.documents
        self._call_id = caller.request_id
        self._model_name = model.name

    def reply(self, answers: list[Answer], seconds: float) -> object:
        logits = [rows.item() for rows in embeddings_of(answers)]
        best_first = sorted(range(len(logits)), key=lambda index: -logits[index])[: self._fields.top_n]
        scores = {index: logits[index] if self._is_raw else _sigmoid(logits[index]) for index in best_first}
        if self._fields.is_tei:
            return _tei_reply(self._fields, scores)
        tokens = sum(len(request.prompt) for request in self.requests)
        return _jina_reply(self._fields, scores, self._call_id, self._model_name, tokens)

    def reply_bytes(self, answers: list[Answer]) -> int:
        text_bytes = sum(map(len, self._documents)) if self._fields.return_documents else 0
        return RESULT_BYTES * len(self._documents) + text_bytes


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))


def _tei_reply(fields: RerankFields, scores: dict[int, float]) -> object:
    texts = fields.texts if fields.return_documents else None
    return (
        {"index": index, "score": score} | ({"text": texts[index]} if texts else {}) for index, score in scores.items()
    )


def _jina_reply(fields: RerankFields, scores: dict[int, float], call_id: str, model_name: str, tokens: int) -> Json:
    def result(index: int) -> Json:
        item: Json = {"index": index, "relevance_score": scores[index]}
        if fields.return_documents and fields.documents:
            document = fields.documents[index]
            item["document"] = {"text": document} if isinstance(document, str) else document
        return item

    return {
        "id": call_id,
        "model": model_name,
        "object": "list",
        "results": map(result, scores),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }


ROUTES = (
    *(
        prompt_route(path, RerankCall, RerankFields.spellings())
        for path in ("/rerank", "/reranking", "/v1/rerank", "/v1/reranking")
    ),
    prompt_route("/v2/rerank", partial(RerankCall, always_normalises=True), RerankFields.spellings()),
)
