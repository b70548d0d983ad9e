"""Builds the tokenizers library's model, which turns plain text into ids, from a GGUF file's vocabulary.

Control tokens are left out of the model, so no text can merge into one.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.pretokenizers import PRETOKENIZERS, Pretokenizer, find_pretokenizer
from treadle.workers.text.vocabulary import TokenType, is_gemma4, looks_like_phi3, read_token_types

# A longer token gets no merges. Splitting a token every way takes time that grows with the square of its length.
_MAX_MERGED_CHARACTERS = 256
# The model's name for the unknown token. No text can spell it, since spaces have become "▁" before any merging.
_UNKNOWN_TOKEN = " unknown"
_PHI3_NON_STRIPPING_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


class SentencePieceEncoders(NamedTuple):
    """A SentencePiece vocabulary's two models, which may differ in whether they put a space in front of a text."""

    at_start: tokenizers.Tokenizer
    after_control: tokenizers.Tokenizer  # for text that follows a control token


class _PlainTokens(NamedTuple):
    """The tokens that plain text may become."""

    ids: dict[str, int]
    added: list[AddedToken]  # those among them that are matched literally, before any merging


def read_pretokenizer(file: ModelFile) -> Pretokenizer:
    """The pre-tokenizer that a byte-level BPE file names."""
    name = file.text("tokenizer.ggml.pre", "")
    if pretokenizer := find_pretokenizer(name):
        return pretokenizer
    known_names = ", ".join(known.names[0] for known in PRETOKENIZERS)
    fault = f"is {name[:80]!r}, which is unknown" if name else "is missing, so how to split text is unknown"
    raise ModelError(
        f"{file.path}: tokenizer.ggml.pre {fault}; "
        f"choose the model's family among {known_names} with --override-kv tokenizer.ggml.pre=str:NAME"
    )


def token_strips(file: ModelFile, control_tokens: Mapping[int, str]) -> dict[int, int]:
    """The tokens that absorb the white space beside them, each with its `STRIPS_LEFT` and `STRIPS_RIGHT` bits."""
    stated = file.numbers(own_keys.TOKEN_STRIPS, None)
    if stated is not None:
        return {token: int(sides) for token, sides in enumerate(stated.tolist()) if sides}
    if not looks_like_phi3(file):
        return {}
    markup = [token for token, text in control_tokens.items() if text not in _PHI3_NON_STRIPPING_TOKENS]
    user_defined = [
        token
        for token, token_type in enumerate(read_token_types(file))
        if token_type == TokenType.USER_DEFINED and token not in control_tokens
    ]
    return dict.fromkeys(markup + user_defined, own_keys.STRIPS_RIGHT)


def byte_level_model(
    file: ModelFile, control_tokens: Container[int], strips: Mapping[int, int], pretokenizer: Pretokenizer
) -> tokenizers.Tokenizer:
    """The model for a byte-level BPE vocabulary, such as GPT-2's or Llama 3's."""
    plain = _plain_tokens(file, control_tokens, strips)
    if pretokenizer.ranks_by_id and "tokenizer.ggml.merges" not in file.metadata:
        merges = _merges_in_order(list(plain.ids), plain.ids, read_token_types(file))
    else:
        merges = _listed_merges(file.texts("tokenizer.ggml.merges"), plain.ids)
    ignore_merges = file.flag(own_keys.IGNORE_MERGES, pretokenizer.ignore_merges)
    model = tokenizers.Tokenizer(models.BPE(plain.ids, merges, ignore_merges=ignore_merges))
    if file.flag(own_keys.NFC, False):
        model.normalizer = normalizers.NFC()
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pretokenizer.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    model.add_tokens(plain.added)
    return model


def sentencepiece_models(
    file: ModelFile, control_tokens: Container[int], strips: Mapping[int, int]
) -> SentencePieceEncoders:
    """The models for a SentencePiece vocabulary, such as Llama 2's or Gemma's."""
    plain = _plain_tokens(file, control_tokens, strips)
    bpe = _sentencepiece_bpe(file, plain.ids)
    adds_space = file.flag("tokenizer.ggml.add_space_prefix", not is_gemma4(file))

    def build(prepend_scheme: str | None) -> tokenizers.Tokenizer:
        model = tokenizers.Tokenizer(bpe)
        steps: list[normalizers.Normalizer] = [normalizers.NFC()] if file.flag(own_keys.NFC, False) else []
        if prepend_scheme:  # Unlike SentencePiece itself, Metaspace adds no space to a text that starts with one.
            split = file.flag(own_keys.METASPACE_SPLIT, False)
            model.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme if adds_space else "never", split)
        elif adds_space:
            steps.append(normalizers.Prepend("▁"))
        model.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        model.add_tokens(plain.added)
        return model

    prepend_scheme = file.text(own_keys.METASPACE_SCHEME, None)
    if prepend_scheme not in (None, "first", "always", "never"):
        raise ModelError(f"{file.path}: {own_keys.METASPACE_SCHEME} should be first, always or never")
    at_start = build(prepend_scheme)
    after_control = build("never") if prepend_scheme == "first" else at_start
    return SentencePieceEncoders(at_start, after_control)


def _sentencepiece_bpe(file: ModelFile, ids: dict[str, int]) -> models.BPE:
    """The merging step of a SentencePiece vocabulary. It adds the unknown token to `ids`."""
    token_types = read_token_types(file)
    listed = file.texts("tokenizer.ggml.merges") if is_gemma4(file) else file.texts(own_keys.MERGES, None)
    merges = _merges_by_score(file, ids, token_types) if listed is None else _listed_merges(listed, ids)
    unknown_token = None
    if TokenType.UNKNOWN in token_types:  # for characters that have no byte tokens to fall back on
        unknown_token = _UNKNOWN_TOKEN
        ids[unknown_token] = token_types.index(TokenType.UNKNOWN)
    return models.BPE(ids, merges, unk_token=unknown_token, byte_fallback=True)


def _listed_merges(listed: list[str], plain_tokens: Container[str]) -> list[tuple[str, str]]:
    """A file's merges, each written "left right", but for those that involve a token that is not plain."""
    merges = []
    for merge in listed:
        left, _, right = merge.partition(" ")
        if left in plain_tokens and right in plain_tokens and left + right in plain_tokens:
            merges.append((left, right))
    return merges


def _merges_by_score(file: ModelFile, ids: dict[str, int], token_types: list[int]) -> list[tuple[str, str]]:
    """The merges that a SentencePiece vocabulary's scores imply.

    SentencePiece joins the pair whose result scores best, which is BPE with every such pair as a merge.
    """
    stored = file.numbers("tokenizer.ggml.scores", None)
    scores = [0.0] * len(token_types) if stored is None else stored.tolist()
    if len(scores) != len(token_types):
        raise ModelError(f"{file.path}: tokenizer.ggml.scores has {len(scores)} entries for {len(token_types)} tokens")
    return _merges_in_order(sorted(ids, key=lambda text: -scores[ids[text]]), ids, token_types)


def _merges_in_order(best_first: list[str], ids: dict[str, int], token_types: list[int]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, in the order of the third."""
    return [
        (text[:cut], text[cut:])
        for text in best_first
        if token_types[ids[text]] == TokenType.NORMAL and len(text) <= _MAX_MERGED_CHARACTERS
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in ids and text[cut:] in ids
    ]


def _plain_tokens(file: ModelFile, control_tokens: Container[int], strips: Mapping[int, int]) -> _PlainTokens:
    ids = {}
    added = []
    # Looking these two up for each token would double the time.
    unused = TokenType.UNUSED
    user_defined = TokenType.USER_DEFINED
    texts = file.texts("tokenizer.ggml.tokens")
    for token, (text, token_type) in enumerate(zip(texts, read_token_types(file), strict=True)):
        if not text or token in control_tokens or token_type == unused:
            continue
        ids[text] = token
        if token_type == user_defined:
            sides = strips.get(token, 0)
            lstrip = bool(sides & own_keys.STRIPS_LEFT)
            rstrip = bool(sides & own_keys.STRIPS_RIGHT)
            added.append(AddedToken(text, normalized=False, lstrip=lstrip, rstrip=rstrip))
    return _PlainTokens(ids, added)
