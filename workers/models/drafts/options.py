"""The flags about drafts, as a worker gets them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DraftOptions:
    """Where drafts may come from, if speculation is on."""

    path: str = ""  # of a draft model or of an MTP head, in GGUF. It takes the place of the model's own head
    uses_own_head: bool = True  # the MTP head inside the model's file, if there is one
    uses_ngrams: bool = True
    max_tokens: int | None = None  # in one draft; None is as many as the engine allows
    key_type: str = "f16"  # of the draft's KV cache
    value_type: str = "f16"
