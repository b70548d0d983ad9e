"""What each token id means. Workers need only this, so it does without the tokenizers library."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Self

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import InputError, ModelError


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # markup: adds nothing to generated text, and never comes from a user's words
    USER_DEFINED = 4  # plain text that is always one token, such as <think>
    UNUSED = 5
    BYTE = 6


# Files often name only one of the tokens that end a turn, and often mistype the others, so they are known by name.
_TURN_ENDS = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|EOT|>",
        "<|END_OF_TURN_TOKEN|>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<\uff5cend▁of▁sentence\uff5c>",
    }
)
_TURN_STARTS = frozenset(
    {"<|im_start|>", "<start_of_turn>", "<|start_header_id|>", "<|end_header_id|>"}
    | {"<|system|>", "<|user|>", "<|assistant|>", "<|im_sep|>"}
)
# These end a generation only where the file calls them control tokens: to Gemma and Qwen, </s> is an HTML tag.
_ENDS_IF_CONTROL = frozenset({"</s>", "<eos>", "<EOT>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"})


class UnknownTokenError(InputError):
    """A token id that is outside the vocabulary."""

    def __init__(self, token_id: int, vocabulary_size: int) -> None:
        super().__init__(f"the token id {token_id} is outside the vocabulary of {vocabulary_size} tokens")
        self.token_id = token_id


@dataclass(frozen=True, slots=True, eq=False)
class Vocabulary:
    pieces: list[bytes] = field(repr=False)  # what each id adds to generated text
    bos: int | None = None
    eos: int | None = None
    end_tokens: frozenset[int] = frozenset()
    controls: dict[int, str] = field(default_factory=dict, repr=False)  # how control tokens are written

    @property
    def size(self) -> int:
        return len(self.pieces)

    def piece(self, id: int, special: bool) -> bytes:
        """One token's bytes. With `special`, a control token is written out."""
        if not 0 <= id < len(self.pieces):
            raise UnknownTokenError(id, self.size)
        return self.controls[id].encode() if special and id in self.controls else self.pieces[id]

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        sentencepiece = is_sentencepiece(file)
        tokens = file.texts("tokenizer.ggml.tokens")
        if not tokens:
            raise ModelError(f"{file.path}: tokenizer.ggml.tokens is empty")
        kinds = token_kinds(file)
        bos = token_id(file, "tokenizer.ggml.bos_token_id", 1 if sentencepiece else None)
        eos = token_id(file, "tokenizer.ggml.eos_token_id", 2 if sentencepiece else None)
        # Converters have copied these two from a sibling model with more tokens, so a stray one is passed over.
        others = (file.integer(f"tokenizer.ggml.{role}_token_id", None) for role in ("eot", "eom"))
        ends = {id for id in (eos, *others) if id is not None and 0 <= id < len(tokens)}

        alphabet = {ord(letter): byte for byte, letter in enumerate(byte_alphabet())}
        spell = _sentencepiece_bytes if sentencepiece else partial(_spelled_bytes, alphabet)
        pieces, controls = list(map(spell, tokens)), {}
        for id in _unusual_ids(tokens, kinds, {*ends, bos}):
            token, kind = tokens[id], kinds[id]
            if token in _TURN_ENDS or (kind == Kind.CONTROL and token in _ENDS_IF_CONTROL):
                ends.add(id)
            if kind in (Kind.CONTROL, Kind.UNKNOWN) or id in ends or id == bos or token in _TURN_STARTS:
                controls[id] = token
                pieces[id] = b""
            elif kind == Kind.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
                pieces[id] = bytes.fromhex(token[3:5])
            else:
                pieces[id] = b"" if kind == Kind.UNUSED else token.encode()
        # These end a generation without becoming markup, so a prompt's text may still hold them.
        if (listed := file.numbers(own_keys.END_TOKEN_IDS, None)) is not None:
            ends.update(int(id) for id in listed.tolist() if 0 <= id < len(tokens))
        return cls(pieces, bos, eos, frozenset(ends), controls)


def is_sentencepiece(file: ModelFile) -> bool:
    """Which of the two supported families the file's tokenizer is in. The other is byte-level BPE."""
    family = file.text("tokenizer.ggml.model")
    if family not in ("llama", "gpt2"):
        raise ModelError(
            f"{file.path}: tokenizer.ggml.model is {family[:80]!r}; only 'gpt2' (byte-level BPE) and 'llama' "
            "(SentencePiece) are supported"
        )
    return family == "llama"


def token_kinds(file: ModelFile) -> list[int]:
    count = len(file.texts("tokenizer.ggml.tokens"))
    kinds = file.numbers("tokenizer.ggml.token_type", None)
    if kinds is None:
        return [Kind.NORMAL] * count
    if len(kinds) != count:
        raise ModelError(f"{file.path}: tokenizer.ggml.token_type has {len(kinds)} entries for {count} tokens")
    return list(kinds.tolist())


def looks_like_phi3(file: ModelFile) -> bool:
    """Whether it has Phi-3's tokenizer, whose tokens take the white space after them, and has no key that says so."""
    if own_keys.TOKEN_STRIPS in file.metadata or file.metadata.get("tokenizer.ggml.model") != "llama":
        return False
    # Phi-3 is also published rearranged as a llama, and then only its name tells.
    names = f"{file.metadata.get('general.architecture')} {file.metadata.get('general.name')}"
    return bool(re.search("phi-?3", names, re.IGNORECASE))


def byte_alphabet() -> str:
    """The letter that stands for each byte in byte-level BPE: itself where visible, else the next from U+0100."""
    spare = iter(range(256, 512))
    return "".join(chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256))


def _unusual_ids(tokens: list[str], kinds: list[int], named_ids: Container[int | None]) -> list[int]:
    """The few ids that are not ordinary text: by their kind, by their name, or because the file names them."""
    normal, markup = Kind.NORMAL, _TURN_ENDS | _TURN_STARTS
    return [id for id, token in enumerate(tokens) if kinds[id] != normal or token in markup or id in named_ids]


def _sentencepiece_bytes(token: str) -> bytes:
    return token.replace("▁", " ").encode()


def _spelled_bytes(alphabet: dict[int, int], token: str) -> bytes:
    # Most tokens are ASCII but for the letter that stands for a space, and `translate` is slow.
    spaced = token.replace("Ġ", " ")
    if spaced.isascii():
        return spaced.encode()
    try:
        return token.translate(alphabet).encode("latin-1")
    except UnicodeEncodeError:  # added after training, as plain text
        return token.encode()


def token_id(file: ModelFile, key: str, default: int | None) -> int | None:
    """The token that a key names, if it names one."""
    id = file.integer(key, default)
    if id is None or id in (-1, 2**32 - 1):  # how some writers say "none"
        return None
    if not 0 <= id < len(file.texts("tokenizer.ggml.tokens")):
        raise ModelError(f"{file.path}: {key} is {id}, which is outside the vocabulary")
    return id
