"""Builds the tokenizers library's model, which turns plain text into ids, from a GGUF file's vocabulary.

Control tokens are left out of the model, so no text can merge into one.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.pretokenizers import PRETOKENIZERS, Pretokenizer, find_pretokenizer
from treadle.workers.text.vocabulary import TokenType, is_gemma4, looks_like_phi3, read_token_id, read_token_types

# A longer token gets no merges. Splitting a token every way takes time that grows with the square of its length.
_MAX_MERGED_CHARACTERS = 256
# The model's name for the unknown token. No text can spell it, since spaces have become "▁" before any merging.
_UNKNOWN_TOKEN = " unknown"
_UNKNOWN_KEY = "tokenizer.ggml.unknown_token_id"
_MAX_WORD_CHARACTERS = 100  # WordPiece takes a longer word as unknown, as in BERT.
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


def wordpiece_model(file: ModelFile, control_tokens: Container[int], strips: Mapping[int, int]) -> tokenizers.Tokenizer:
    """The model for a WordPiece vocabulary, such as BERT's.

    The file marks a token that starts a word with "▁". The library marks the others instead, with "##".
    """
    plain = _plain_tokens(file, control_tokens, strips)
    ids = {text[1:] if text.startswith("▁") else f"##{text}": token for text, token in plain.ids.items()}
    ids[_UNKNOWN_TOKEN] = _unknown_id(file, "[UNK]")
    wordpiece = models.WordPiece(ids, unk_token=_UNKNOWN_TOKEN, max_input_chars_per_word=_MAX_WORD_CHARACTERS)
    model = tokenizers.Tokenizer(wordpiece)
    lowercases = file.flag("tokenizer.ggml.normalizer.lowercase", True)
    model.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=file.flag(own_keys.ISOLATES_HAN, True),
        strip_accents=file.flag("tokenizer.ggml.normalizer.strip_accents", lowercases),
        lowercase=lowercases,
    )
    model.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    added_texts = (added.content[1:] for added in plain.added if added.content.startswith("▁"))
    model.add_tokens([AddedToken(text, normalized=True) for text in added_texts])
    return model


def unigram_model(file: ModelFile, control_tokens: Container[int], strips: Mapping[int, int]) -> tokenizers.Tokenizer:
    """The model for a Unigram vocabulary, such as XLM-RoBERTa's."""
    plain = _plain_tokens(file, control_tokens, strips)
    scores = _read_scores(file)
    if not np.isfinite(scores).all():
        raise ModelError(f"{file.path}: tokenizer.ggml.scores holds a number that is not finite")
    # A token's place in the list is its id. So the others stay, under names with a space, which no text can spell.
    entries = [(f" {token}", 0.0) for token in range(len(scores))]
    for text, token in plain.ids.items():
        entries[token] = text, scores[token]
    model = tokenizers.Tokenizer(models.Unigram(entries, _unknown_id(file, "<unk>"), byte_fallback=False))
    charsmap = file.numbers("tokenizer.ggml.precompiled_charsmap", None)
    if charsmap is not None and charsmap.size:
        try:
            model.normalizer = normalizers.Precompiled(charsmap.tobytes())
            model.normalizer.normalize_str("".join(map(chr, range(1, 0x800))))
        except BaseException as error:  # The library panics at some, and a panic is no `Exception`.
            raise ModelError(f"{file.path}: tokenizer.ggml.precompiled_charsmap is damaged") from error
    prepend_scheme = "always" if file.flag("tokenizer.ggml.add_space_prefix", True) else "never"
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Metaspace("▁", prepend_scheme)]
    if file.flag("tokenizer.ggml.remove_extra_whitespaces", False):
        if prepend_scheme == "always":
            steps.insert(0, pre_tokenizers.WhitespaceSplit())
        else:
            squeeze = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
            model.normalizer = normalizers.Sequence([*filter(None, [model.normalizer]), *squeeze])
    model.pre_tokenizer = pre_tokenizers.Sequence(steps)
    model.add_tokens(plain.added)
    return model


def _unknown_id(file: ModelFile, usual_text: str) -> int:
    """The token that stands for text which the vocabulary cannot spell."""
    texts = file.texts("tokenizer.ggml.tokens")
    token = texts.index(usual_text) if usual_text in texts else read_token_id(file, _UNKNOWN_KEY, None)
    if token is None:
        raise ModelError(f"{file.path} lacks the key {_UNKNOWN_KEY}")
    return token


def _read_scores(file: ModelFile) -> list[float]:
    token_count = len(file.texts("tokenizer.ggml.tokens"))
    stored = file.numbers("tokenizer.ggml.scores", None)
    scores: list[float] = [0.0] * token_count if stored is None else stored.tolist()
    if len(scores) != token_count:
        raise ModelError(f"{file.path}: tokenizer.ggml.scores has {len(scores)} entries for {token_count} tokens")
    return scores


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
    scores = _read_scores(file)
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
