"""A GGUF vocabulary as the tokenizers library's model, which turns plain text into ids.

Control tokens are left out of it, so no text can merge into one.
"""

from collections.abc import Container, Mapping

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.pretokenizers import PRETOKENIZERS, Pretokenizer, find_pretokenizer
from treadle.workers.text.vocabulary import Kind, looks_like_phi3, token_kinds

# Splitting a token every way takes time that grows with the square of its length.
_MAX_MERGED_CHARACTERS = 256


def read_pretokenizer(file: ModelFile) -> Pretokenizer:
    name = file.text("tokenizer.ggml.pre", "")
    if found := find_pretokenizer(name):
        return found
    known = ", ".join(each.names[0] for each in PRETOKENIZERS)
    fault = f"is {name[:80]!r}, which is unknown" if name else "is missing, so how to split text is unknown"
    raise ModelError(
        f"{file.path}: tokenizer.ggml.pre {fault}; "
        f"choose the model's family among {known} with --override-kv tokenizer.ggml.pre=str:NAME"
    )


def token_strips(file: ModelFile, controls: Mapping[int, str]) -> dict[int, int]:
    """The tokens that take the white space beside them, each with the bits of `own_keys.TOKEN_STRIPS`."""
    if (stated := file.numbers(own_keys.TOKEN_STRIPS, None)) is not None:
        return {id: int(sides) for id, sides in enumerate(stated.tolist()) if sides}
    if not looks_like_phi3(file):
        return {}
    markup = [id for id, name in controls.items() if name not in ("<unk>", "<s>", "<|endoftext|>")]
    user_defined = [id for id, kind in enumerate(token_kinds(file)) if kind == Kind.USER_DEFINED and id not in controls]
    return dict.fromkeys(markup + user_defined, own_keys.STRIPS_RIGHT)


def byte_level_model(
    file: ModelFile, controls: Container[int], strips: Mapping[int, int], split: Pretokenizer
) -> tokenizers.Tokenizer:
    ids, literals = _plain_tokens(file, controls, strips)
    merges = _listed_merges(file.texts("tokenizer.ggml.merges"), ids)
    whole_words = file.flag(own_keys.IGNORE_MERGES, split.whole_words)
    model = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=whole_words))
    if file.flag(own_keys.NFC, False):
        model.normalizer = normalizers.NFC()
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    model.add_tokens(literals)
    return model


def sentencepiece_models(
    file: ModelFile, controls: Container[int], strips: Mapping[int, int]
) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
    """One for the start of a text, and one for what follows a control token, which may get no space in front."""
    ids, literals = _plain_tokens(file, controls, strips)
    kinds = token_kinds(file)
    listed = file.texts(own_keys.MERGES, None)
    merges = _merges_by_score(file, ids, kinds) if listed is None else _listed_merges(listed, ids)
    unknown = None
    if Kind.UNKNOWN in kinds:  # for characters that have no byte tokens to fall back on
        unknown = " unknown"  # text never holds a space by the time it is merged
        ids[unknown] = kinds.index(Kind.UNKNOWN)
    merger = models.BPE(ids, merges, unk_token=unknown, byte_fallback=True)
    adds_space = file.flag("tokenizer.ggml.add_space_prefix", True)

    def build(scheme: str | None) -> tokenizers.Tokenizer:
        model = tokenizers.Tokenizer(merger)
        steps: list[normalizers.Normalizer] = [normalizers.NFC()] if file.flag(own_keys.NFC, False) else []
        if scheme:  # Unlike SentencePiece itself, Metaspace adds no space to a text that starts with one.
            split = file.flag(own_keys.METASPACE_SPLIT, False)
            model.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme if adds_space else "never", split)
        elif adds_space:
            steps.append(normalizers.Prepend("▁"))
        model.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        model.add_tokens(literals)
        return model

    scheme = file.text(own_keys.METASPACE_SCHEME, None)
    if scheme not in (None, "first", "always", "never"):
        raise ModelError(f"{file.path}: {own_keys.METASPACE_SCHEME} should be first, always or never")
    opening = build(scheme)
    return opening, build("never") if scheme == "first" else opening


def _listed_merges(listed: list[str], ids: Container[str]) -> list[tuple[str, str]]:
    merges = []
    for merge in listed:
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _merges_by_score(file: ModelFile, ids: dict[str, int], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores best, which is BPE with every such pair as a merge."""
    stored = file.numbers("tokenizer.ggml.scores", None)
    scores = [0.0] * len(kinds) if stored is None else stored.tolist()
    if len(scores) != len(kinds):
        raise ModelError(f"{file.path}: tokenizer.ggml.scores has {len(scores)} entries for {len(kinds)} tokens")
    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda each: -scores[ids[each]])
        if kinds[ids[token]] == Kind.NORMAL and len(token) <= _MAX_MERGED_CHARACTERS
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _plain_tokens(
    file: ModelFile, controls: Container[int], strips: Mapping[int, int]
) -> tuple[dict[str, int], list[AddedToken]]:
    """The ids that text may become, and those among them that are matched literally before any merging."""
    ids, literals = {}, []
    unused, user_defined = Kind.UNUSED, Kind.USER_DEFINED  # looking these up for each token would double the time
    for id, (token, kind) in enumerate(zip(file.texts("tokenizer.ggml.tokens"), token_kinds(file), strict=True)):
        if token and id not in controls and kind != unused:
            ids[token] = id
            if kind == user_defined:
                sides = strips.get(id, 0)
                lstrip, rstrip = bool(sides & own_keys.STRIPS_LEFT), bool(sides & own_keys.STRIPS_RIGHT)
                literals.append(AddedToken(token, normalized=False, lstrip=lstrip, rstrip=rstrip))
    return ids, literals
