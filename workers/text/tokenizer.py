"""Text to token ids and back."""

import re
from collections.abc import Iterable, Iterator, Sequence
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
)
from treadle.workers.text.vocabulary import UnknownTokenError, Vocabulary, is_sentencepiece, token_id

# Getting the GIL back can take a whole switch interval, which is longer than a short text takes to encode.
_LONG_CHARACTERS = 1024
# The library's working copy of a text is dozens of times its size, and is quickest while it fits the CPU's cache.
_CHUNK_CHARACTERS = 2048
# Every pre-tokenizer ends a word here, so the two sides give the same tokens apart as together.
_WORD_BREAK = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])")
_ASCII_SPACES = " \t\n\r\v\f"
_UNICODE_SPACES = (
    _ASCII_SPACES + "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
)


class Tokenizer:
    """Never changes once built, so any number of threads may use it."""

    def __init__(self, file: ModelFile) -> None:
        self.vocabulary = Vocabulary.from_file(file)
        controls = self.vocabulary.controls
        self._control_ids = {name: id for id, name in controls.items() if name}
        self.control_pattern = re.compile(f"({_any_of(sorted(self._control_ids)) or '(?!)'})")
        self._strips = token_strips(file, controls)
        # A checkpoint's tokens strip what transformers strips, and other files' what llama-server does.
        self._spaces = _UNICODE_SPACES if own_keys.TOKEN_STRIPS in file.metadata else _ASCII_SPACES
        self._can_chunk = False  # SentencePiece has no pre-tokenizer, so its tokens may span words
        self._written_pieces = list(self.vocabulary.pieces)  # with control tokens written out
        for id in controls:
            self._written_pieces[id] = self.vocabulary.piece(id, special=True)
        if is_sentencepiece(file):
            self._model, self._later_model = sentencepiece_models(file, controls, self._strips)
            adds_bos = True
        else:
            split = read_pretokenizer(file)
            self._model = self._later_model = byte_level_model(file, controls, self._strips, split)
            adds_bos = split.adds_bos
            literals = self._model.get_added_tokens_decoder().values()  # matched before the text is cut into words
            self._can_chunk = not any(
                literal.lstrip or literal.rstrip or re.search("[A-Za-z] ", literal.content) for literal in literals
            )
        # What `add_special` puts before and after a text.
        bos = token_id(file, own_keys.ADDED_BOS_ID, self.vocabulary.bos)
        eos = token_id(file, own_keys.ADDED_EOS_ID, self.vocabulary.eos)
        self.added_bos = bos if file.flag("tokenizer.ggml.add_bos_token", adds_bos) else None
        self.added_eos = eos if file.flag("tokenizer.ggml.add_eos_token", False) else None

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        return cls(file)

    @property
    def opening(self) -> tuple[int, ...]:
        """What `add_special` puts before a text."""
        return () if self.added_bos is None else (self.added_bos,)

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them. `parse_special` reads control tokens in the text."""
        ids = self.encode_parts(self.control_pattern.split(text) if parse_special else [text], add_special=add_special)
        if add_special and self.added_eos is not None and ids[-1:] != [self.added_eos]:
            ids.append(self.added_eos)
        return ids

    def encode_parts(self, parts: Sequence[str], *, add_special: bool) -> list[int]:
        """Encode plain texts that alternate with control tokens, as `control_pattern.split` gives them.

        `add_special` adds only BOS, since a chat's template decides how it ends.
        """
        ids: list[int] = []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self._control_ids[part])
            elif text := self._stripped(parts, index) if self._strips else part:
                ids += self._encode_plain(text, is_opening=index == 0)
        if add_special and self.added_bos is not None and ids[:1] != [self.added_bos]:
            ids.insert(0, self.added_bos)
        return ids

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The tokens' bytes joined, with nothing tidied. With `special`, control tokens are written out."""
        pieces = self._written_pieces if special else self.vocabulary.pieces
        size, text = len(pieces), bytearray()
        for id in ids:
            if not 0 <= id < size:
                raise UnknownTokenError(id, size)
            text += pieces[id]
        return text.decode("utf-8", "replace")

    def _stripped(self, parts: Sequence[str], index: int) -> str:
        """A plain part, without the white space that the control tokens on either side of it take."""
        text = parts[index]
        if index > 0 and self._strips.get(self._control_ids[parts[index - 1]], 0) & own_keys.STRIPS_RIGHT:
            text = text.lstrip(self._spaces)
        if index + 1 < len(parts) and self._strips.get(self._control_ids[parts[index + 1]], 0) & own_keys.STRIPS_LEFT:
            text = text.rstrip(self._spaces)
        return text

    def _encode_plain(self, text: str, is_opening: bool) -> list[int]:
        check_text(text)
        model = self._model if is_opening else self._later_model
        if len(text) < _LONG_CHARACTERS:
            return list(model.encode(text, add_special_tokens=False).ids)
        # Only the batch calls release the GIL. The command turns the library's thread pool off, so a batch stays on
        # this thread and waits for nobody.
        chunks = list(_chunks(text)) if self._can_chunk else [text]
        ids: list[int] = []
        for encoding in model.encode_batch_fast(chunks, add_special_tokens=False):
            ids += encoding.ids
        return ids


def _chunks(text: str) -> Iterator[str]:
    """Consecutive parts of a text, each cut at the first word break after `_CHUNK_CHARACTERS`."""
    start = 0
    while word_break := _WORD_BREAK.search(text, start + _CHUNK_CHARACTERS):
        yield text[start : word_break.start()]
        start = word_break.start()
    yield text[start:]


def check_text(text: str) -> None:
    """JSON can carry half of a surrogate pair, which is not text."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds the lone surrogate U+{ord(text[error.start]):04X}") from None


def _any_of(words: list[str], depth: int = 0) -> str:
    """A pattern for the longest of some sorted words, shaped as a trie so that a thousand cost little more than one."""
    if len(words) <= 1 or depth == 32:  # the pattern compiler recurses
        return "|".join(re.escape(word) for word in reversed(words))
    branches = []
    for _, group in groupby(words, key=lambda word: word[:1]):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071 (these are not paths)
        branches.append(f"{re.escape(shared)}(?:{_any_of([word[len(shared) :] for word in alike], depth + 1)})")
    return "|".join(reversed(branches))  # the empty word sorts first, and must be tried last
