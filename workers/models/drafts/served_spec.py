"""Reads a model together with whatever drafts for it, and checks that the two fit."""

from dataclasses import replace
from pathlib import Path

from treadle.workers.files.gguf.model_file import ModelFile, open_gguf
from treadle.workers.models.drafts.mtp_head import has_mtp_head, read_mtp_head
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.models.rope import RopeOptions
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError

MAX_VOCABULARY_DIFFERENCE = 128  # Sizes of one family pad their vocabularies differently.
FIRST_COMPARED_TOKEN = 5  # Fine-tunes often rename the special tokens before it.


def read_served_spec(file: ModelFile, rope: RopeOptions, request_tokens: int, drafts: DraftOptions | None) -> ModelSpec:
    """Return `ModelSpec.from_file`, with its `draft`. `drafts` is None if speculation is off. Raises ModelError.

    A draft that was asked for must be usable. A model's own head is left out if it is not, with a `draft_notice`.
    """
    spec = ModelSpec.from_file(file, rope, request_tokens)
    if drafts and drafts.path:
        if spec.is_encoder:
            raise ModelError(f"{file.path} is an encoder, which generates no tokens: it cannot have a draft model")
        draft = _read_draft_file(open_gguf(Path(drafts.path)), file, spec)
    elif drafts and drafts.uses_own_head and has_mtp_head(file):
        try:
            draft = read_mtp_head(file, spec)
        except ModelError as error:
            return replace(spec, draft_notice=f"the model's MTP head is not used: {error}")
    else:
        return spec
    if draft.is_mtp_head:
        spec = ModelSpec.from_file(file, rope, request_tokens, stores_hidden_states=True)
    return replace(spec, draft=draft)


def _read_draft_file(draft_file: ModelFile, file: ModelFile, spec: ModelSpec) -> ModelSpec:
    """A file with layers of its own is a draft model, even if it has an MTP head too."""
    is_head = has_mtp_head(draft_file) and not any(name.startswith("blk.0.") for name in draft_file.tensors)
    draft = read_mtp_head(draft_file, spec) if is_head else ModelSpec.from_file(draft_file)
    if draft.is_encoder:
        raise ModelError(f"{draft_file.path} is an encoder, which generates no tokens: it cannot be a draft model")
    if difference := _vocabulary_difference(draft_file, file):
        raise ModelError(
            f"{draft_file.path} cannot draft for {file.path.name}, since their vocabularies differ: {difference}"
        )
    return draft


def _vocabulary_difference(draft_file: ModelFile, file: ModelFile) -> str:
    """Describe the first difference that would make the draft's tokens mean something else, if there is one."""
    draft_tokens, tokens = (each.texts("tokenizer.ggml.tokens", ()) for each in (draft_file, file))
    if abs(len(draft_tokens) - len(tokens)) > MAX_VOCABULARY_DIFFERENCE:
        return f"the draft has {len(draft_tokens):,} tokens, and the model {len(tokens):,}"
    for token, (draft_text, text) in enumerate(zip(draft_tokens, tokens, strict=False)):
        if draft_text != text and token >= FIRST_COMPARED_TOKEN:
            return f"token {token} is {draft_text[:40]!r} in the draft, and {text[:40]!r} in the model"
    return ""
