"""A GGUF vocabulary as the tokenizers library's model, which turns plain text into ids.

Control tokens are left out of it, so no text can merge into one.
"""

import logging
from collections.abc import Container

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from treadle.workers.errors import ModelError
from treadle.workers.model.gguf_file import ModelFile
from treadle.workers.text.pretokenizers import PRETOKENIZERS, Pretokenizer, find_pretokenizer
from treadle.workers.text.vocabulary import Kind, token_kinds

# Splitting a token every way takes time that grows with the square of its length.
_MAX_MERGED_CHARACTERS = 256


def read_pretokenizer(file: ModelFile) -> Pretokenizer:
    name = file.text("tokenizer.ggml.pre", "")
    if not name:
        logging.getLogger(__name__).warning(
            "%s lacks tokenizer.ggml.pre, so a generic split is used, which can worsen answers", file.path
        )
    if found := find_pretokenizer(name or "default"):
        return found
    known = ", ".join(each.names[0] for each in PRETOKENIZERS)
    raise ModelError(
        f"{file.path}: tokenizer.ggml.pre is {name[:80]!r}, which is unknown; "
        f"choose among {known} with --override-kv tokenizer.ggml.pre=str:NAME"
    )


def byte_level_model(file: ModelFile, controls: Container[int], split: Pretokenizer) -> tokenizers.Tokenizer:
    ids, literals = _plain_tokens(file, controls)
    merges = []
    for merge in file.texts("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    model = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=split.whole_words))
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    model.add_tokens(literals)
    return model


def sentencepiece_model(file: ModelFile, controls: Container[int], swallow_spaces: bool) -> tokenizers.Tokenizer:
    """SentencePiece joins the pair whose result scores best, which is BPE with every such pair as a merge.

    With `swallow_spaces`, a user-defined token takes the white space that follows it.
    """
    ids, literals = _plain_tokens(file, controls, swallow_spaces)
    kinds = token_kinds(file)
    stored = file.numbers("tokenizer.ggml.scores", None)
    scores = [0.0] * len(kinds) if stored is None else stored.tolist()
    if len(scores) != len(kinds):
        raise ModelError(f"{file.path}: tokenizer.ggml.scores has {len(scores)} entries for {len(kinds)} tokens")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda each: -scores[ids[each]])
        if kinds[ids[token]] == Kind.NORMAL and len(token) <= _MAX_MERGED_CHARACTERS
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = None
    if Kind.UNKNOWN in kinds:  # for characters that have no byte tokens to fall back on
        unknown = " unknown"  # text never holds a space by the time it is merged
        ids[unknown] = kinds.index(Kind.UNKNOWN)
    model = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if file.flag("tokenizer.ggml.add_space_prefix", True) else []
    model.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    model.add_tokens(literals)
    return model


def _plain_tokens(
    file: ModelFile, controls: Container[int], swallow_spaces: bool = False
) -> tuple[dict[str, int], list[AddedToken]]:
    """The ids that text may become, and those among them that are matched literally before any merging."""
    ids, literals = {}, []
    unused, user_defined = Kind.UNUSED, Kind.USER_DEFINED  # looking these up for each token would double the time
    for id, (token, kind) in enumerate(zip(file.texts("tokenizer.ggml.tokens"), token_kinds(file), strict=True)):
        if token and id not in controls and kind != unused:
            ids[token] = id
            if kind == user_defined:
                literals.append(AddedToken(token, normalized=False, rstrip=swallow_spaces))
    return ids, literals
