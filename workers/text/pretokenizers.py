"""How each family of byte-level BPE models cuts text into words before merging.

A GGUF file holds only the family's name. The patterns are those that the models were trained with.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Pretokenizer:
    """One family's rule for cutting text into words. No token spans two words."""

    names: tuple[str, ...]  # the values of tokenizer.ggml.pre that select it
    patterns: tuple[str, ...]  # regular expressions, each of which cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # for a file that does not say


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"  # a space or a sign that joins the word after it
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+", f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*")  # these cut camelCase
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"

_LLAMA3_WORDS = _WORD + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
_QWEN2_WORDS = _WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
_TEKKEN_WORDS = "|".join([*_CASED_WORDS, DIGIT, _PUNCTUATION, _WHITESPACE])
_GPT4O_WORDS = "|".join(
    [*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _PUNCTUATION, _WHITESPACE]
)

PRETOKENIZERS = (
    Pretokenizer(("gpt-2", "mpt", "olmo", "phi-2", "jais", "gigachat", "mellum", "trillion", "exaone4"), (GPT2_WORDS,)),
    Pretokenizer(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), (DIGIT, GPT2_WORDS)
    ),
    Pretokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"), (_LLAMA3_WORDS,), ignore_merges=True, adds_bos=True
    ),
    Pretokenizer(("smaug-bpe", "dbrx"), (_LLAMA3_WORDS,)),
    Pretokenizer(("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"), (_QWEN2_WORDS,)),
    Pretokenizer(("tekken",), (_TEKKEN_WORDS,), ignore_merges=True, adds_bos=True),
    Pretokenizer(("gpt-4o",), (_GPT4O_WORDS,)),
    Pretokenizer(("falcon",), (r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9][0-9][0-9]")),
    Pretokenizer(
        ("deepseek-coder",), ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
    ),
    # llama-server's default for a file from before the key existed. Here it has to be asked for.
    Pretokenizer(("default",), (r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def find_pretokenizer(name: str) -> Pretokenizer | None:
    """The pre-tokenizer that a value of tokenizer.ggml.pre selects, if it is a known one."""
    return next((pretokenizer for pretokenizer in PRETOKENIZERS if name in pretokenizer.names), None)
