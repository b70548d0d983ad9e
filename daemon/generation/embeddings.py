"""Builds the `EngineRequest`s of an `EmbeddingRequest` or a `RerankRequest`, and reads their answers.

A decoder gets a request for each input. An encoder gets many inputs in each request, which spares the router and the
frames their cost for each.
"""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.generation.limits import build_for_each
from treadle.daemon.generation.request import EmbeddingRequest, RerankRequest
from treadle.daemon.generation.request_group import Answer, GenerationError
from treadle.daemon.preprocessing.prompts import check_size, checked_prompt, encode_embedding_input
from treadle.daemon.preprocessing.rerank_formats import RerankInput
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.requests import EngineRequest, Pooling

# The tokens in one request to an encoder. A small call is cut finely, so that several workers can share it.
MIN_PACKED_TOKENS = 512
MAX_PACKED_TOKENS = 4096
# How many requests of one call an encoder's worker has at once. With one to spare, it never waits for the next.
PACKED_REQUESTS_PER_WORKER = 3
MAX_UNPOOLED_VALUES = 1 << 23  # in the reply to one call with the pooling "none"


class _Input(NamedTuple):
    tokens: tuple[int, ...]
    query_tokens: int = 0  # as in `EngineRequest.query_lengths`


def default_pooling(deployment: Deployment) -> Pooling | None:
    """What the operator, or else the model's file, says that the model is for. None is only for generating."""
    defaults, model = deployment.defaults, deployment.model
    pools_anyway = defaults.serves_embeddings or model.spec.is_encoder
    return defaults.pooling or model.pooling or ("mean" if pools_anyway else None)


def serves_embeddings(deployment: Deployment) -> bool:
    return default_pooling(deployment) not in (None, "rank")


def serves_reranking(deployment: Deployment) -> bool:
    model = deployment.model
    return model.rerank_format is not None and "rank" in (deployment.defaults.pooling, model.pooling)


def max_running_requests(deployment: Deployment) -> int:
    """How many of one call's requests may have a slot at once. It leaves at least a quarter to other calls."""
    most = max(1, deployment.pool.total_slots * 3 // 4)
    if deployment.model.spec.is_encoder:
        return min(most, PACKED_REQUESTS_PER_WORKER * max(1, len(deployment.pool.workers)))
    return most


def build_embedding_requests(
    source: EmbeddingRequest, deployment: Deployment, request_ids: Iterator[int]
) -> list[EngineRequest]:
    model = deployment.model
    pooling = source.pooling or default_pooling(deployment) or "mean"
    if pooling == "cls" and not model.spec.is_encoder:
        raise FieldError("pooling", "must be mean, last or none, since this model's first token sees no other")

    def encode(field: str, parts: PromptParts) -> _Input:
        return _Input(encode_embedding_input(field, parts, model, may_cut=source.may_cut))

    inputs = build_for_each("input", source.inputs, encode, lambda item: len(item.tokens))
    max_unpooled_tokens = MAX_UNPOOLED_VALUES // model.spec.hidden_size
    if pooling == "none" and sum(len(item.tokens) for item in inputs) > max_unpooled_tokens:
        raise FieldError("input", f"may take at most {max_unpooled_tokens} tokens in all, when the pooling is none")
    return _requests_for(inputs, pooling, source, deployment, request_ids)


def build_rerank_requests(
    source: RerankRequest, deployment: Deployment, request_ids: Iterator[int]
) -> list[EngineRequest]:
    model = deployment.model
    rerank_format = model.rerank_format
    assert rerank_format
    check_size("query", len(source.query), model)
    opening = rerank_format.encode_query(source.query)
    checked_prompt("query", rerank_format.join(opening, "").tokens, model)  # It must leave room for a document.

    def encode(field: str, document: str) -> _Input:
        check_size(field, len(document), model)
        joined = rerank_format.join(opening, document)
        tokens = checked_prompt(field, _cut_document(joined, source, model), model, is_answered=False)
        return _Input(tokens, joined.query_tokens)

    inputs = build_for_each(source.documents_field, source.documents, encode, lambda item: len(item.tokens))
    return _requests_for(inputs, "rank", source, deployment, request_ids)


def embeddings_of(answers: list[Answer]) -> Iterator[NDArray[np.float32]]:
    """Each input's result, not normalised: [1, width], or for the pooling "none" [tokens, width]."""
    for answer in answers:
        request = answer.request
        values = np.frombuffer(answer.finish.embedding, "<f4")
        if not np.isfinite(values).all():
            raise GenerationError("there is no embedding or score, since the model's states are not finite")
        lengths = request.input_lengths or (len(request.prompt),)
        row_counts = lengths if request.pooling == "none" else (1,) * len(lengths)
        rows = values.reshape(sum(row_counts), -1)
        for count, end in zip(row_counts, accumulate(row_counts), strict=True):
            yield rows[end - count : end]


def _cut_document(joined: RerankInput, source: RerankRequest, model: ServedModel) -> list[int]:
    """The input's tokens, less those of its document that the request lets go. The query is never cut."""
    start, end = joined.document.start, joined.document.stop
    document = joined.tokens[start:end][: source.max_document_tokens]
    room = model.request_tokens - (len(joined.tokens) - len(joined.document))
    if source.cut_side:
        document = document[:room] if source.cut_side == "right" else document[-room:]
    return joined.tokens[:start] + document + joined.tokens[end:]


def _requests_for(
    inputs: list[_Input],
    pooling: Pooling,
    source: EmbeddingRequest | RerankRequest,
    deployment: Deployment,
    request_ids: Iterator[int],
) -> list[EngineRequest]:
    adapters = deployment.adapters.for_request(source.lora)
    if not deployment.model.spec.is_encoder:
        return [
            EngineRequest(
                id=next(request_ids),
                prompt=item.tokens,
                max_tokens=0,
                pooling=pooling,
                cache_prompt=source.cache.cache_prompt,
                cache_salt=source.cache.cache_salt,
                adapters=adapters,
            )
            for item in inputs
        ]
    share_tokens = sum(len(item.tokens) for item in inputs) // max_running_requests(deployment)
    return [
        EngineRequest(
            id=next(request_ids),
            prompt=tuple(chain.from_iterable(item.tokens for item in pack)),
            max_tokens=0,
            pooling=pooling,
            cache_prompt=False,
            input_lengths=tuple(len(item.tokens) for item in pack),
            query_lengths=tuple(item.query_tokens for item in pack) if pack[0].query_tokens else (),
        )
        for pack in _packed(inputs, min(max(share_tokens, MIN_PACKED_TOKENS), MAX_PACKED_TOKENS))
    ]


def _packed(inputs: list[_Input], max_tokens: int) -> list[list[_Input]]:
    """Cut the inputs into runs of at most `max_tokens`. A longer input is a run by itself."""
    packs: list[list[_Input]] = []
    spare_tokens = 0
    for item in inputs:
        if len(item.tokens) > spare_tokens:
            packs.append([])
            spare_tokens = max_tokens
        packs[-1].append(item)
        spare_tokens -= len(item.tokens)
    return packs
