"""Encodes text as token ids, and decodes whole lists of ids."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Self

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.tokenizer_models import (
    byte_level_model,
    read_pretokenizer,
    sentencepiece_models,
    token_strips,
    unigram_model,
    wordpiece_model,
)
from treadle.workers.text.vocabulary import UnknownTokenError, Vocabulary, is_gemma4, read_token_id, tokenizer_kind

# A shorter text is encoded without releasing the GIL. Getting it back can take a whole switch interval, which is longer
# than such a text takes to encode.
_LONG_TEXT_CHARACTERS = 1024
# A long text is encoded in chunks of about this size. The library's working copy of a text is dozens of times its size,
# and is quickest while it fits the CPU's cache.
_CHUNK_CHARACTERS = 2048
# A pre-tokenizer that `cuts_at_spaces` ends a word here, so the two sides give the same tokens apart as together.
_WORD_BREAK = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])")
_ASCII_WHITESPACE = " \t\n\r\v\f"
_UNICODE_WHITESPACE = (
    _ASCII_WHITESPACE + "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
)
_MATCH_NOTHING = "(?!)"
_MAX_TRIE_DEPTH = 32  # the pattern compiler recurses into each nested group


class Tokenizer:
    """A model's tokenizer. It never changes once built, so any number of threads may use it.

    Control tokens are found here, with `control_pattern`. The tokenizers library encodes the plain text between them.
    """

    def __init__(self, file: ModelFile) -> None:
        self.vocabulary = Vocabulary.from_file(file)
        control_tokens = self.vocabulary.control_tokens
        self._control_ids = {text: token for token, text in control_tokens.items() if text}
        self.control_pattern = re.compile(f"({_longest_match_pattern(sorted(self._control_ids)) or _MATCH_NOTHING})")
        self._pieces_with_controls = list(self.vocabulary.pieces)
        for token in control_tokens:
            self._pieces_with_controls[token] = self.vocabulary.piece(token, special=True)

        self._strips = token_strips(file, control_tokens)
        # A converted checkpoint's tokens strip what transformers strips, and other files' strip as in llama-server.
        self._whitespace = _UNICODE_WHITESPACE if own_keys.TOKEN_STRIPS in file.metadata else _ASCII_WHITESPACE

        self.kind = tokenizer_kind(file)
        adds_eos_by_default = False
        if self.kind in ("WordPiece", "Unigram"):
            build_model = wordpiece_model if self.kind == "WordPiece" else unigram_model
            self._start_model = self._after_control_model = build_model(file, control_tokens, self._strips)
            self._can_chunk = not self._start_model.get_added_tokens_decoder() and self.kind == "WordPiece"
            adds_bos_by_default = adds_eos_by_default = True  # Encoders need both, and some of their files do not say.
        elif self.kind == "SentencePiece":
            self._start_model, self._after_control_model = sentencepiece_models(file, control_tokens, self._strips)
            self._can_chunk = False  # SentencePiece has no pre-tokenizer, so its tokens may span words
            adds_bos_by_default = True
        else:
            pretokenizer = read_pretokenizer(file)
            self._start_model = byte_level_model(file, control_tokens, self._strips, pretokenizer)
            self._after_control_model = self._start_model
            # Added tokens are matched before the text is cut into words, so they may reach across a word break.
            added_tokens_span_words = any(
                added.lstrip or added.rstrip or re.search("[A-Za-z] ", added.content)
                for added in self._start_model.get_added_tokens_decoder().values()
            )
            self._can_chunk = pretokenizer.cuts_at_spaces and not added_tokens_span_words
            adds_bos_by_default = pretokenizer.adds_bos

        # The tokens that `add_special` puts before and after a text, if any.
        bos_id = read_token_id(file, own_keys.ADDED_BOS_ID, self.vocabulary.bos_id)
        eos_id = read_token_id(file, own_keys.ADDED_EOS_ID, self.vocabulary.eos_id)
        # Gemma 4 needs BOS, which some of its files turn off.
        adds_bos = is_gemma4(file) or file.flag("tokenizer.ggml.add_bos_token", adds_bos_by_default)
        self.added_bos_id = bos_id if adds_bos else None
        self.added_eos_id = eos_id if file.flag("tokenizer.ggml.add_eos_token", adds_eos_by_default) else None
        if self.kind == "WordPiece":  # llama.cpp's converter writes add_eos_token false, and adds [SEP] all the same.
            self.added_bos_id, self.added_eos_id = bos_id, eos_id

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        return cls(file)

    @property
    def prefix_tokens(self) -> tuple[int, ...]:
        """The tokens that `add_special` puts before a text: BOS, or none."""
        return () if self.added_bos_id is None else (self.added_bos_id,)

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """Encode a text.

        `add_special` adds BOS and EOS if the model wants them. `parse_special` lets the text spell control tokens.
        """
        parts = self.control_pattern.split(text) if parse_special else [text]
        ids = self.encode_parts(parts, add_special=add_special)
        if add_special:
            self.append_eos(ids)
        return ids

    def encode_parts(
        self,
        parts: Sequence[str],
        *,
        add_special: bool,
        encode_plain: Callable[[str, bool], Sequence[int]] | None = None,
    ) -> list[int]:
        """Encode plain texts that alternate with control tokens, as `control_pattern.split` gives them.

        `add_special` adds only BOS, since a chat's template decides how it ends. `encode_plain` stands in for the
        method of that name, so that a caller can cache its results.
        """
        encode_plain = encode_plain or self.encode_plain
        ids: list[int] = []
        for index, part in enumerate(parts):
            is_control = index % 2 == 1
            if is_control:
                ids.append(self._control_ids[part])
                continue
            text = self._strip_beside_controls(parts, index) if self._strips else part
            if text:
                ids += encode_plain(text, index == 0)
        if add_special:
            self.prepend_bos(ids)
        return ids

    def prepend_bos(self, ids: list[int]) -> None:
        """Put BOS before a text's ids, if the model wants it and it is not there."""
        if self.added_bos_id is not None and ids[:1] != [self.added_bos_id]:
            ids.insert(0, self.added_bos_id)

    def append_eos(self, ids: list[int]) -> None:
        """Put EOS after a text's ids, if the model wants it and it is not there."""
        if self.added_eos_id is not None and ids[-1:] != [self.added_eos_id]:
            ids.append(self.added_eos_id)

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """Join the tokens' bytes into text, with nothing tidied. With `special`, control tokens are written out."""
        pieces = self._pieces_with_controls if special else self.vocabulary.pieces
        vocabulary_size = len(pieces)
        data = bytearray()
        for token in ids:
            if not 0 <= token < vocabulary_size:
                raise UnknownTokenError(token, vocabulary_size)
            data += pieces[token]
        return data.decode("utf-8", "replace")

    def _strip_beside_controls(self, parts: Sequence[str], index: int) -> str:
        """The plain part at `index`, without the white space that the control tokens on either side of it absorb."""
        text = parts[index]
        if index > 0:
            token_before = self._control_ids[parts[index - 1]]
            if self._strips.get(token_before, 0) & own_keys.STRIPS_RIGHT:
                text = text.lstrip(self._whitespace)
        if index + 1 < len(parts):
            token_after = self._control_ids[parts[index + 1]]
            if self._strips.get(token_after, 0) & own_keys.STRIPS_LEFT:
                text = text.rstrip(self._whitespace)
        return text

    def encode_plain(self, text: str, is_at_start: bool) -> list[int]:
        """Encode a text in which nothing becomes a control token."""
        check_text(text)
        model = self._start_model if is_at_start else self._after_control_model
        if len(text) < _LONG_TEXT_CHARACTERS:
            return list(model.encode(text, add_special_tokens=False).ids)
        # Only the batch calls release the GIL. The `treadle` command turns the library's thread pool off, so a batch
        # stays on this thread and waits for nobody.
        chunks = list(_chunks(text)) if self._can_chunk else [text]
        ids: list[int] = []
        for encoding in model.encode_batch_fast(chunks, add_special_tokens=False):
            ids += encoding.ids
        return ids


def check_text(text: str) -> None:
    """Refuse a string that is not valid Unicode. JSON can carry half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds the lone surrogate U+{ord(text[error.start]):04X}") from None


def _chunks(text: str) -> Iterator[str]:
    """Consecutive parts of a text, each cut at the first word break after `_CHUNK_CHARACTERS`."""
    start = 0
    while word_break := _WORD_BREAK.search(text, start + _CHUNK_CHARACTERS):
        yield text[start : word_break.start()]
        start = word_break.start()
    yield text[start:]


def _longest_match_pattern(sorted_words: list[str], depth: int = 0) -> str:
    """A regular expression that matches the longest of some words.

    It is shaped as a trie, so that a thousand words cost little more than one. Alternatives are listed in reverse,
    since a word sorts before its own extensions and must be tried after them.
    """
    if len(sorted_words) <= 1 or depth == _MAX_TRIE_DEPTH:
        return "|".join(re.escape(word) for word in reversed(sorted_words))
    branches = []
    for _, same_initial in groupby(sorted_words, key=lambda word: word[:1]):
        words = list(same_initial)
        prefix = commonprefix(words)  # noqa: RUF071 (these are not paths)
        endings = _longest_match_pattern([word.removeprefix(prefix) for word in words], depth + 1)
        branches.append(f"{re.escape(prefix)}(?:{endings})")
    return "|".join(reversed(branches))
