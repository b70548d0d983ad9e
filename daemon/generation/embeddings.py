"""Builds the `EngineRequest`s of an `EmbeddingRequest`, and reads the vectors out of their answers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.generation.limits import build_for_each_prompt
from treadle.daemon.generation.request import EmbeddingRequest
from treadle.daemon.generation.request_group import Answer, GenerationError
from treadle.daemon.preprocessing.prompts import encode_embedding_input
from treadle.workers.protocol.requests import EngineRequest, Pooling

# By the number of a GGUF file's pooling_type, in which 0 is none.
_FILE_POOLINGS: dict[int, Pooling] = {0: "mean", 1: "mean", 3: "last"}
_UNSUPPORTED_POOLINGS = {2: "cls", 4: "rank"}


def serves_embeddings(deployment: Deployment) -> bool:
    """Whether the model's file or the operator says that it makes embeddings."""
    defaults = deployment.defaults
    return bool(deployment.model.pooling_type or defaults.pooling or defaults.serves_embeddings)


def build_embedding_requests(
    source: EmbeddingRequest, deployment: Deployment, request_ids: Iterator[int]
) -> list[EngineRequest]:
    model = deployment.model
    pooling = source.pooling or deployment.defaults.pooling or _FILE_POOLINGS.get(model.pooling_type)
    if pooling is None:
        name = _UNSUPPORTED_POOLINGS.get(model.pooling_type, model.pooling_type)
        raise FieldError("pooling", f"must be given as mean or last, since Treadle does not support {name!r}")

    def build(field: str, parts: PromptParts) -> list[EngineRequest]:
        request = EngineRequest(
            id=next(request_ids),
            prompt=encode_embedding_input(field, parts, model, may_cut=source.may_cut),
            max_tokens=0,
            pooling=pooling,
            cache_prompt=source.cache.cache_prompt,
            cache_salt=source.cache.cache_salt,
        )
        return [request]

    return build_for_each_prompt("input", source.inputs, build)


def embedding_of(answer: Answer, dimensions: int | None = None) -> NDArray[np.float32]:
    """The first `dimensions` values of an answer's embedding, not normalised."""
    vector = np.frombuffer(answer.finish.embedding, "<f4")[:dimensions]
    if not np.isfinite(vector).all():
        raise GenerationError("there is no embedding, since the model's states are not finite")
    return vector
