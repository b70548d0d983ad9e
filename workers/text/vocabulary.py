"""What each token id means: its bytes, and whether it is a control token or ends a generation.

Workers need only this and not the tokenizer, so it does without the tokenizers library.
"""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, Self

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import InputError, ModelError


class TokenType(IntEnum):
    """The values of tokenizer.ggml.token_type."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # markup: adds nothing to generated text, and never comes from a user's words
    USER_DEFINED = 4  # plain text that is always one token, such as <think>
    UNUSED = 5
    BYTE = 6


# Files often name only one of the tokens that end a turn, and give the others a wrong type, so they are known by text.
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
        "<turn|>",
        "<|tool_response>",
        "<|return|>",
        "<|call|>",
        "<\uff5cend▁of▁sentence\uff5c>",
    }
)
_TURN_STARTS = frozenset(
    {"<|im_start|>", "<start_of_turn>", "<|start_header_id|>", "<|end_header_id|>"}
    | {"<|system|>", "<|user|>", "<|assistant|>", "<|im_sep|>"}
)
# These end a generation only where the file calls them control tokens: to Gemma and Qwen, </s> is an HTML tag.
_ENDS_IF_CONTROL = frozenset(
    {"</s>", "<eos>", "<EOT>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "[EOT]", "[EOS]"}
)
TokenizerKind = Literal["byte-level BPE", "SentencePiece", "WordPiece", "Unigram"]
_KINDS: dict[str, TokenizerKind] = {  # by tokenizer.ggml.model
    "gpt2": "byte-level BPE",
    "llama": "SentencePiece",
    "gemma4": "SentencePiece",
    "bert": "WordPiece",
    "t5": "Unigram",
}
SEPARATOR_KEY = "tokenizer.ggml.seperator_token_id"  # so spelt
_NO_TOKEN_IDS = (-1, 2**32 - 1)  # how some writers say "none"


class UnknownTokenError(InputError):
    """A token id that is outside the vocabulary."""

    def __init__(self, token_id: int, vocabulary_size: int) -> None:
        super().__init__(f"the token id {token_id} is outside the vocabulary of {vocabulary_size} tokens")
        self.token_id = token_id


@dataclass(frozen=True, slots=True, eq=False)
class Vocabulary:
    """A model's tokens, by id."""

    pieces: list[bytes] = field(repr=False)  # what each token adds to generated text: nothing, for a control token
    bos_id: int | None = None
    eos_id: int | None = None
    end_token_ids: frozenset[int] = frozenset()  # any of these ends a generation
    control_tokens: dict[int, str] = field(default_factory=dict, repr=False)  # the text of each control token

    @property
    def size(self) -> int:
        return len(self.pieces)

    def piece(self, token: int, special: bool) -> bytes:
        """One token's bytes. With `special`, a control token is written out."""
        if not 0 <= token < len(self.pieces):
            raise UnknownTokenError(token, self.size)
        if special and token in self.control_tokens:
            return self.control_tokens[token].encode()
        return self.pieces[token]

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        kind = tokenizer_kind(file)
        texts = file.texts("tokenizer.ggml.tokens")
        if not texts:
            raise ModelError(f"{file.path}: tokenizer.ggml.tokens is empty")
        token_types = read_token_types(file)
        bos_id, eos_id = _read_bos_and_eos(file, kind)
        # Converters have copied these two ids from a sibling model with more tokens, so an id out of range is ignored.
        eot_id = file.integer("tokenizer.ggml.eot_token_id", None)
        eom_id = file.integer("tokenizer.ggml.eom_token_id", None)
        end_ids = {token for token in (eos_id, eot_id, eom_id) if token is not None and 0 <= token < len(texts)}

        # Decode every token as ordinary text first, and then correct the few that are not.
        pieces = _byte_level_pieces(texts) if kind == "byte-level BPE" else _sentencepiece_pieces(texts)
        control_tokens = {}
        for token in _special_ids(texts, token_types, {*end_ids, bos_id}):
            text = texts[token]
            token_type = token_types[token]
            if text in _TURN_ENDS or (token_type == TokenType.CONTROL and text in _ENDS_IF_CONTROL):
                end_ids.add(token)
            if (
                token_type in (TokenType.CONTROL, TokenType.UNKNOWN)
                or token in end_ids
                or token == bos_id
                or text in _TURN_STARTS
            ):
                control_tokens[token] = text
                pieces[token] = b""
            elif token_type == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
                pieces[token] = bytes.fromhex(text[3:5])
            elif token_type == TokenType.UNUSED:
                pieces[token] = b""
            else:
                pieces[token] = text.encode()

        # These end a generation without becoming control tokens, so a prompt's text may still hold them.
        for key in (own_keys.END_TOKEN_IDS, "tokenizer.ggml.eos_token_ids"):  # The second is Ollama's.
            more_end_ids = file.numbers(key, None)
            if more_end_ids is not None:
                end_ids.update(int(token) for token in more_end_ids.tolist() if 0 <= token < len(texts))
        # In gpt-oss's format, which has these two, <|end|> closes one message of several.
        if {"<|return|>", "<|call|>"} <= {texts[token] for token in end_ids}:
            end_ids = {token for token in end_ids if texts[token] != "<|end|>"}
        return cls(pieces, bos_id, eos_id, frozenset(end_ids), control_tokens)


def tokenizer_kind(file: ModelFile) -> TokenizerKind:
    """How the file's tokenizer splits text. In every kind but byte-level BPE, a token's "▁" stands for a space."""
    name = file.text("tokenizer.ggml.model")
    if name not in _KINDS:
        known = ", ".join(f"{known_name!r} ({kind})" for known_name, kind in _KINDS.items())
        raise ModelError(f"{file.path}: tokenizer.ggml.model is {name[:80]!r}; only {known} are supported")
    return _KINDS[name]


def is_gemma4(file: ModelFile) -> bool:
    """Whether the file has Gemma 4's tokenizer: SentencePiece's tokens, with listed merges and no added space."""
    return file.text("tokenizer.ggml.model") == "gemma4"


def read_token_types(file: ModelFile) -> list[int]:
    """The `TokenType` of each token, as a plain integer. In a file that gives none, all are normal."""
    num_tokens = len(file.texts("tokenizer.ggml.tokens"))
    token_types = file.numbers("tokenizer.ggml.token_type", None)
    if token_types is None:
        return [TokenType.NORMAL] * num_tokens
    if len(token_types) != num_tokens:
        raise ModelError(
            f"{file.path}: tokenizer.ggml.token_type has {len(token_types)} entries for {num_tokens} tokens"
        )
    return list(token_types.tolist())


def read_token_id(file: ModelFile, key: str, default: int | None) -> int | None:
    """The token that a key names, if it names one."""
    token = file.integer(key, default)
    if token is None or token in _NO_TOKEN_IDS:
        return None
    if not 0 <= token < len(file.texts("tokenizer.ggml.tokens")):
        raise ModelError(f"{file.path}: {key} is {token}, which is outside the vocabulary")
    return token


def looks_like_phi3(file: ModelFile) -> bool:
    """Whether the file has Phi-3's tokenizer, whose tokens absorb the white space after them, but no key to say so."""
    if own_keys.TOKEN_STRIPS in file.metadata or file.metadata.get("tokenizer.ggml.model") != "llama":
        return False
    # Phi-3 is also published rearranged as a llama, and then only its name tells.
    names = f"{file.metadata.get('general.architecture')} {file.metadata.get('general.name')}"
    return bool(re.search("phi-?3", names, re.IGNORECASE))


def byte_alphabet() -> str:
    """The letter that stands for each byte in byte-level BPE: itself where visible, else the next from U+0100."""
    substitutes = map(chr, range(256, 512))
    letters = map(chr, range(256))
    return "".join(letter if letter.isprintable() and letter != " " else next(substitutes) for letter in letters)


def _read_bos_and_eos(file: ModelFile, kind: TokenizerKind) -> tuple[int | None, int | None]:
    """The two ids, if the file has them. In WordPiece they are those of [CLS] and [SEP]."""
    bos_key, eos_key = "tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"
    if kind == "WordPiece":
        ids = {text: token for token, text in enumerate(file.texts("tokenizer.ggml.tokens")) if text[:1] == "["}
        cls_id = read_token_id(file, "tokenizer.ggml.cls_token_id", read_token_id(file, bos_key, ids.get("[CLS]")))
        sep_id = read_token_id(file, SEPARATOR_KEY, read_token_id(file, eos_key, ids.get("[SEP]")))
        return cls_id, sep_id
    default_bos, default_eos = {"SentencePiece": (1, 2), "Unigram": (0, 2)}.get(kind, (None, None))
    return read_token_id(file, bos_key, default_bos), read_token_id(file, eos_key, default_eos)


def _special_ids(texts: list[str], token_types: list[int], named_ids: Container[int | None]) -> list[int]:
    """The few tokens that are not ordinary text: by their type, by their text, or because the file names them."""
    normal = TokenType.NORMAL  # looked up once, for speed
    turn_markup = _TURN_ENDS | _TURN_STARTS
    return [
        token
        for token, text in enumerate(texts)
        if token_types[token] != normal or text in turn_markup or token in named_ids
    ]


def _sentencepiece_pieces(texts: list[str]) -> list[bytes]:
    """The bytes of each SentencePiece token, in whose text "▁" stands for a space."""
    return [text.replace("▁", " ").encode() for text in texts]


def _byte_level_pieces(texts: list[str]) -> list[bytes]:
    """The bytes of each byte-level BPE token, whose text is written in `byte_alphabet`."""
    byte_of_letter = {ord(letter): byte for byte, letter in enumerate(byte_alphabet())}

    def decode(text: str) -> bytes:
        # Most tokens are ASCII but for the letter that stands for a space, and `translate` is slow.
        with_spaces = text.replace("Ġ", " ")
        if with_spaces.isascii():
            return with_spaces.encode()
        try:
            return text.translate(byte_of_letter).encode("latin-1")
        except UnicodeEncodeError:  # added after training, as plain text
            return text.encode()

    return list(map(decode, texts))
