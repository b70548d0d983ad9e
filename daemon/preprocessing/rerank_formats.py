"""How a reranker wants a query and a document joined into one input.

Only the format's own markup becomes control tokens. A query or a document that spells one is plain text.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.rerank_template import QWEN3_TEMPLATE, TEMPLATE_KEY
from treadle.workers.text.tokenizer import Tokenizer

_PLACEHOLDER = re.compile(r"\{(query|document)\}")


class RerankInput(NamedTuple):
    """A query and one document, joined."""

    tokens: list[int]
    document: range  # the positions in `tokens` that may be cut
    query_tokens: int = 0  # If it is not 0, the tokens after this many have type 1.


@dataclass(frozen=True, slots=True)
class PairFormat:
    """A cross-encoder's: BERT's `[CLS] query [SEP] document [SEP]`, or RoBERTa's `<s> query </s></s> document </s>`."""

    tokenizer: Tokenizer
    has_token_types: bool  # The document's tokens have a type of their own.

    def encode_query(self, query: str) -> list[int]:
        """The tokens before the document's."""
        separators = 1 if self.tokenizer.kind == "WordPiece" else 2
        return [*self.tokenizer.prefix_tokens, *self.tokenizer.encode_plain(query, True), *self._ending * separators]

    def join(self, opening: list[int], document: str) -> RerankInput:
        tokens = opening + self.tokenizer.encode_plain(document, True)
        query_tokens = len(opening) if self.has_token_types else 0
        return RerankInput(tokens + self._ending, range(len(opening), len(tokens)), query_tokens)

    @property
    def _ending(self) -> list[int]:
        eos_id = self.tokenizer.vocabulary.eos_id
        return [] if eos_id is None else [eos_id]


@dataclass(frozen=True, slots=True)
class TemplateFormat:
    """A decoder's prompt, with `{query}` and then `{document}` in it."""

    tokenizer: Tokenizer
    before_query: list[str]  # plain texts that alternate with control tokens, as `encode_parts` takes them
    before_document: list[str]
    ending: list[int]

    def encode_query(self, query: str) -> list[int]:
        """The tokens before the document's. Spaces just before the document are left to be encoded with it."""
        parts = [*self.before_query[:-1], self.before_query[-1] + query + self.before_document[0]]
        parts += self.before_document[1:]
        parts[-1] = parts[-1].removesuffix(self._spaces)
        return self.tokenizer.encode_parts(parts, add_special=False)

    def join(self, opening: list[int], document: str) -> RerankInput:
        tokens = opening + self.tokenizer.encode_plain(self._spaces + document, False)
        return RerankInput(tokens + self.ending, range(len(opening), len(tokens)))

    @property
    def _spaces(self) -> str:
        text = self.before_document[-1]
        return text[len(text.rstrip(" ")) :]


RerankFormat = PairFormat | TemplateFormat


def rerank_format_of(file: ModelFile, spec: ModelSpec, tokenizer: Tokenizer) -> RerankFormat | None:
    """The model's format, or None if it cannot rerank."""
    if not spec.can_rank:
        return None
    if spec.is_encoder:
        return PairFormat(tokenizer, has_token_types=tokenizer.kind == "WordPiece" and spec.token_type_count > 1)
    pieces = _PLACEHOLDER.split(file.text(TEMPLATE_KEY, QWEN3_TEMPLATE))
    if pieces[1::2] != ["query", "document"]:
        raise ModelError(f"{file.path}: {TEMPLATE_KEY} must have {{query}} once, and then {{document}} once")
    before_query, before_document, after = map(tokenizer.control_pattern.split, pieces[::2])
    return TemplateFormat(tokenizer, before_query, before_document, tokenizer.encode_parts(after, add_special=False))
