"""Builds the prompt for infill, or fill in the middle (FIM): the model writes what goes between prefix and suffix."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.preprocessing.prompts import check_size, checked_prompt, encode_parts
from treadle.daemon.preprocessing.served_model import ServedModel

NO_INFILL_TOKENS = (
    "this model has no tokens for infill (tokenizer.ggml.fim_pre_token_id, fim_suf_token_id and fim_mid_token_id): "
    "serve a code model that was trained to fill in the middle"
)

# Each marker's keys in a file, and then its spellings in the vocabularies of files that have no such key.
_KEYS = {
    "prefix": ("fim_pre", "prefix"),
    "suffix": ("fim_suf", "suffix"),
    "middle": ("fim_mid", "middle"),
    "repository": ("fim_rep",),
    "separator": ("fim_sep",),
    "padding": ("fim_pad",),
}
_SPELLINGS = {
    "prefix": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "▁<PRE>", "<PRE>"),
    "suffix": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "▁<SUF>", "<SUF>"),
    "middle": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "▁<MID>", "<MID>"),
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<REPO>"),
    "separator": ("<|file_sep|>",),
    "padding": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>"),
}

# Editors send neither name. These are llama-server's, so that both give a model the same prompt.
_REPOSITORY_LINE = "myproject\n"
_FILE_LINE = "filename\n"
_CHUNK_DIVIDER = "\n\n--- snippet ---\n\n"  # for a model with no separator token
_CUT_STEPS = 16  # A prefix is cut in steps of this share of the room, so that typing seldom moves its start.


class ContextChunk(NamedTuple):
    """A piece of another file, or of a far part of this one."""

    file_name: str
    text: str


@dataclass(frozen=True, slots=True)
class InfillPrompt:
    """The text around a cursor. None of it becomes a control token."""

    prefix: PromptParts
    suffix: PromptParts
    # An editor's context, oldest first. If it is given, even empty, the prompt is laid out as a repository, and is cut
    # to fit. Otherwise a prompt that does not fit is refused.
    chunks: tuple[ContextChunk, ...] | None = None


@dataclass(frozen=True, slots=True)
class InfillTokens:
    """The ids of a model's markers for infill."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None = None
    separator: int | None = None
    padding: int | None = None

    @classmethod
    def of(cls, model: ServedModel) -> Self | None:
        """The model's markers, or None if it lacks one of the first three."""
        texts = model.file.texts("tokenizer.ggml.tokens")
        wanted = {spelling for spellings in _SPELLINGS.values() for spelling in spellings}
        id_by_spelling = {text: token for token, text in enumerate(texts) if text in wanted}
        found = {}
        for marker, keys in _KEYS.items():
            candidates = [model.file.integer(f"tokenizer.ggml.{key}_token_id", -1) for key in keys]
            candidates += [id_by_spelling.get(spelling, -1) for spelling in _SPELLINGS[marker]]
            if valid := [token for token in candidates if 0 <= token < len(texts)]:
                found[marker] = valid[0]
        return cls(**found) if found.keys() >= {"prefix", "suffix", "middle"} else None

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The markers that end an answer, as the model's own end tokens do."""
        return tuple(token for token in (self.repository, self.separator, self.padding) if token is not None)


def encode_infill(
    infill: InfillPrompt, markers: InfillTokens, model: ServedModel, room: int, is_suffix_first: bool
) -> tuple[tuple[int, ...], bool]:
    """The prompt's tokens, and whether it was cut to fit in `room` tokens.

    The context chunks come first, since they change least often. So while somebody types, they and the start of the
    prefix stay in the prefix cache.
    """

    def encode(field: str, parts: PromptParts) -> list[int]:
        return encode_parts(field, parts, model, add_special=False, parse_special=False)

    def marked_line(marker: int | None, line: str) -> list[int]:
        return [] if marker is None else [marker, *encode("input_extra", [line])]

    def encode_chunk(chunk: ContextChunk) -> list[int]:
        heading = marked_line(markers.separator, f"{chunk.file_name}\n") or encode("input_extra", [_CHUNK_DIVIDER])
        return heading + encode("input_extra", [chunk.text])

    is_from_editor = infill.chunks is not None
    prefix = encode("input_prefix" if is_from_editor else "prompt", infill.prefix)
    suffix = encode("input_suffix" if is_from_editor else "suffix", infill.suffix)
    context: list[int] = []
    is_cut = False
    if infill.chunks is not None:
        check_size("input_extra", sum(len(name) + len(text) for name, text in infill.chunks), model)
        opening = marked_line(markers.repository, _REPOSITORY_LINE)
        closing = marked_line(markers.separator, _FILE_LINE)
        markup_tokens = len(
            [*opening, *closing, *model.tokenizer.prefix_tokens, markers.prefix, markers.suffix, markers.middle]
        )
        chunks = list(map(encode_chunk, infill.chunks))
        is_cut = _cut_to_fit(chunks, prefix, suffix, max(0, room - markup_tokens))
        context = [*opening, *(token for chunk in chunks for token in chunk), *closing]

    sides = [[markers.prefix, *prefix], [markers.suffix, *suffix]]
    first, second = reversed(sides) if is_suffix_first else sides
    tokens = [*context, *model.tokenizer.prefix_tokens, *first, *second, markers.middle]
    return checked_prompt("prompt", tokens, model), is_cut


def _cut_to_fit(chunks: list[list[int]], prefix: list[int], suffix: list[int], room: int) -> bool:
    """Drop what is farthest from the cursor until the rest fits in `room` tokens, and return whether any was dropped.

    The suffix may keep a quarter of the room, and the prefix half of it and whatever else is free. Chunks are dropped
    whole, the oldest first. Every bound moves in steps, so that one more typed token seldom changes the prompt's start.
    """
    chunk_tokens = sum(map(len, chunks))
    if chunk_tokens + len(prefix) + len(suffix) <= room:
        return False
    step = max(1, room // _CUT_STEPS)

    def rounded_up(tokens: int) -> int:
        return -(-tokens // step) * step

    del suffix[room // 4 :]
    shared_room = room - min(rounded_up(len(suffix)), room // 4)
    while chunks and chunk_tokens > shared_room - min(rounded_up(len(prefix)), room // 2):
        chunk_tokens -= len(chunks.pop(0))
    excess_tokens = len(prefix) - (shared_room - chunk_tokens)
    del prefix[: rounded_up(max(0, excess_tokens))]
    return True
