"""The model as the daemon knows it: its name, limits, tokenizer and chat templates, but no weights."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from treadle.daemon.preprocessing.rerank_formats import RerankFormat, rerank_format_of
from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.sampling_defaults import sampling_defaults
from treadle.workers.models.pooling import read_pooling
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.requests import Pooling
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.tokenizer import Tokenizer

ModelTask = Literal["generation", "embedding", "reranking"]


def task_of(file: ModelFile, spec: ModelSpec) -> ModelTask:
    """What a model is made for. One that is made to generate may give embeddings too."""
    pooling = read_pooling(file, spec)
    if pooling == "rank":
        return "reranking"
    return "generation" if pooling is None and _can_generate(file, spec) else "embedding"


def _can_generate(file: ModelFile, spec: ModelSpec) -> bool:
    has_output_head = file.flag(own_keys.HAS_OUTPUT_HEAD, True) and "cls.output.weight" not in file.tensors
    return has_output_head and not spec.is_encoder


@dataclass(frozen=True, slots=True)
class ServedModel:
    """What the daemon reads from a model's file."""

    names: tuple[str, ...]  # the model's name, and then its aliases
    path: Path
    file: ModelFile  # with its overrides
    spec: ModelSpec
    tokenizer: Tokenizer
    template: ChatTemplate | None
    request_tokens: int  # the context of one request
    longest_piece_bytes: int
    created: int  # Unix time
    tool_template: ChatTemplate | None  # the file's other template, for chats that offer tools
    sampling_defaults: dict[str, Any]  # the file's, by the name of their request field
    pooling: Pooling | None  # what the file says that the model is made for
    rerank_format: RerankFormat | None  # None if it cannot rerank
    can_generate: bool

    @classmethod
    def load(cls, file: ModelFile, spec: ModelSpec, names: tuple[str, ...], template_source: str | None = None) -> Self:
        """Read the file. A request has the model's whole context, until the workers say what they have room for."""
        tokenizer = Tokenizer.from_file(file)
        template = ChatTemplate.from_file(file, tokenizer, template_source)
        tool_source = "" if template_source else file.text("tokenizer.chat_template.tool_use", "")
        tool_template = ChatTemplate(tool_source, tokenizer) if tool_source.strip() else None
        pooling = read_pooling(file, spec)
        return cls(
            names=names,
            path=file.path,
            file=file,
            spec=spec,
            tokenizer=tokenizer,
            template=template or tool_template,
            request_tokens=spec.context_tokens,
            longest_piece_bytes=max(map(len, tokenizer.vocabulary.pieces)),
            created=int(time.time()),
            tool_template=tool_template,
            sampling_defaults=sampling_defaults(file),
            pooling=pooling,
            rerank_format=rerank_format_of(file, spec, tokenizer),
            can_generate=_can_generate(file, spec),
        )

    @property
    def name(self) -> str:
        """The name that replies carry."""
        return self.names[0]

    def token_bytes(self, token: int, shows_control: bool = True) -> bytes:
        """A token's text, which may be part of a character. A control token has none unless `shows_control`."""
        return self.tokenizer.vocabulary.piece(token, shows_control)

    def template_for(self, offers_tools: bool) -> ChatTemplate | None:
        """The template for a chat. A tool_use template is passed over if we cannot parse the calls that it teaches."""
        if offers_tools and self.tool_template and self.tool_template.tool_format:
            return self.tool_template
        return self.template

    def template_faults(self) -> list[str]:
        """Warnings from trying the template. They are not errors: a template may rightly refuse a one-message chat."""
        try:
            if self.template and "Hello" not in self.template.render([{"role": "user", "content": "Hello"}]):
                return ["WARNING: the chat template leaves out the user's message"]
        except InputError as error:
            return [f"WARNING: a chat of one message fails: {error}"]
        return []
