"""Ollama's /api/embed, and /api/embeddings, which came before it."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from treadle.daemon.dialects.embeddings import EmbeddingFields, Embeddings, embedding_route
from treadle.daemon.dialects.ollama.fields import KeepAlive
from treadle.daemon.dialects.ollama.formatter import nanoseconds
from treadle.daemon.dialects.ollama.keep_alive import honouring_keep_alive
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import spelt
from treadle.daemon.fields.prompts import PromptParts, read_prompts
from treadle.daemon.fields.types import integer, read_text
from treadle.daemon.fields.unsupported import UnsupportedField


def _read_inputs(value: Any) -> list[PromptParts]:
    """No input asks only for the model."""
    return [] if value in ("", []) else read_prompts(value)


class _EmbedFields(EmbeddingFields):
    unsupported = (
        *EmbeddingFields.unsupported,
        UnsupportedField("prompt", "the input under another name than `input`"),
    )

    input: Annotated[list[PromptParts], PlainValidator(_read_inputs)] = Field(default_factory=list)
    keep_alive: KeepAlive = None
    options: Any = None  # They say how to load the model, which the server's flags have decided.


class _SingleEmbeddingFields(_EmbedFields):
    unsupported = (
        *EmbeddingFields.unsupported,
        UnsupportedField("input", "the input under another name than `prompt`"),
    )

    input: Annotated[list[PromptParts], PlainValidator(lambda text: _read_inputs(read_text(text))), spelt("prompt")] = (
        Field(default_factory=list)
    )
    embd_normalize: Annotated[int, integer(-1)] = -1


def _embed_reply(embedded: Embeddings) -> Json:
    return {
        "model": embedded.model_name,
        "embeddings": [vector for [vector] in embedded.vectors],
        "total_duration": nanoseconds(embedded.seconds),
        "load_duration": 0,
        "prompt_eval_count": embedded.tokens,
    }


def _single_reply(embedded: Embeddings) -> Json:
    return {"embedding": embedded.vectors[0][0] if embedded.vectors else []}


ROUTES = (
    honouring_keep_alive(embedding_route("/api/embed", _embed_reply, _EmbedFields)),
    honouring_keep_alive(embedding_route("/api/embeddings", _single_reply, _SingleEmbeddingFields)),
)
