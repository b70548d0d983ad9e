"""llama-server's /infill, which editors call to complete code at the cursor. It replies as /completion does."""

from typing import Annotated, ClassVar

from pydantic import Field

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.endpoint import generation_route
from treadle.daemon.dialects.llama.completion import LlamaFormatter, LlamaReplyFields
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.fields.errors import UnsupportedError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.prompts import OnePrompt
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.preprocessing.infill import NO_INFILL_TOKENS, ContextChunk, InfillPrompt

MAX_CHUNKS = 1024


class _ChunkFields(RequestFields):
    filename: str = "tmp"
    text: str


class InfillFields(LlamaReplyFields):
    """The own fields of /infill."""

    input_prefix: OnePrompt
    input_suffix: OnePrompt
    input_extra: Annotated[tuple[_ChunkFields, ...], Field(max_length=MAX_CHUNKS, fail_fast=True)] = ()
    prompt: OnePrompt = Field(default_factory=list)  # the cursor's line, up to the cursor


class LlamaInfill:
    """The `Dialect` of /infill."""

    field_names: ClassVar[frozenset[str]] = SharedFields.names_with(InfillFields)

    def __init__(self, body: Json, deployment: Deployment) -> None:
        if deployment.infill_tokens is None:
            raise UnsupportedError(NO_INFILL_TOKENS)
        shared = SharedFields.parse(body, InfillFields)
        fields = InfillFields.parse(body)
        chunks = tuple(ContextChunk(chunk.filename, chunk.text) for chunk in fields.input_extra)
        prompt = InfillPrompt([*fields.input_prefix, *fields.prompt], fields.input_suffix, chunks)
        self.request = shared.request(prompt, logprobs=fields.n_probs or None, reports_progress=fields.needs_progress)
        self._fields = fields
        self._deployment = deployment

    def formatter(self, prepared: PreparedGeneration) -> LlamaFormatter:
        return LlamaFormatter(self._deployment, prepared, self._fields)


ROUTES = (generation_route("/infill", LlamaInfill),)
