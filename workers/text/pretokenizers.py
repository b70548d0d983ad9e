"""How each family of byte-level BPE models cuts text into words before merging.

A GGUF file holds only the family's name. The patterns are those that the models were trained with.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Pretokenizer:
    names: tuple[str, ...]  # values of tokenizer.ggml.pre
    patterns: tuple[str, ...]  # each cuts the pieces that the last one left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # where the file does not say


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3_WORDS = _WORD + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2_WORDS = _WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN_WORDS = "|".join([*_CASED, DIGIT, _SIGNS, _SPACES])
_GPT4O_WORDS = "|".join([*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", _SIGNS, _SPACES])

PRETOKENIZERS = (
    Pretokenizer(("gpt-2", "mpt", "olmo", "phi-2", "jais", "gigachat", "mellum", "trillion", "exaone4"), (GPT2_WORDS,)),
    Pretokenizer(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), (DIGIT, GPT2_WORDS)
    ),
    Pretokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"), (_LLAMA3_WORDS,), whole_words=True, adds_bos=True
    ),
    Pretokenizer(("smaug-bpe", "dbrx"), (_LLAMA3_WORDS,)),
    Pretokenizer(("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"), (_QWEN2_WORDS,)),
    Pretokenizer(("tekken",), (_TEKKEN_WORDS,), whole_words=True, adds_bos=True),
    Pretokenizer(("gpt-4o",), (_GPT4O_WORDS,)),
    Pretokenizer(("falcon",), (r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9][0-9][0-9]")),
    Pretokenizer(
        ("deepseek-coder",), ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
    ),
    # llama-server's guess for a file from before the key existed. Here it has to be asked for.
    Pretokenizer(("default",), (r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def find_pretokenizer(name: str) -> Pretokenizer | None:
    return next((each for each in PRETOKENIZERS if name in each.names), None)
