"""How each family of byte-level BPE models cuts text into words before merging.

A GGUF file holds only the family's name. The patterns are those that the models were trained with.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Pretokenizer:
    """One family's rule for cutting text into words. No token spans two words."""

    names: tuple[str, ...]  # the values of tokenizer.ggml.pre that select it
    patterns: tuple[str, ...]  # regular expressions, applied in turn, each to the pieces that are left so far
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # whether a text gets BOS, if the file does not say
    cuts_at_spaces: bool = True  # a space between two ASCII letters always starts a new word
    ranks_by_id: bool = False  # its files may list no merges, since tokens merge in the order of their ids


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
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_THREE_DIGITS = r"\p{N}{1,3}"

_LLAMA3_WORDS = "|".join([_WORD, _THREE_DIGITS, _SIGNS, _WHITESPACE])
_QWEN2_WORDS = "|".join([_WORD, DIGIT, _SIGNS, _WHITESPACE])
_QWEN35_WORDS = "|".join(
    [_CONTRACTION, _WORD_PREFIX + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _WHITESPACE]
)
_SEED_WORDS = "|".join([_WORD, DIGIT, r" ?[^\s\p{L}\p{N}]+", _WHITESPACE])
_UFAKZEKA_WORDS = "|".join([_WORD_PREFIX + r"\p{L}+", DIGIT, _SIGNS, _WHITESPACE])
_BLOOM_WORDS = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_EXAONE_PHRASE = _WORD_PREFIX + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"  # words, with the single spaces between them
_EXAONE_PHRASES = "|".join([_CONTRACTION, _EXAONE_PHRASE, DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]?", _WHITESPACE])

_CASED_CONTRACTED_WORDS = "|".join(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS)
_TEKKEN_WORDS = "|".join([*_CASED_WORDS, DIGIT, _PUNCTUATION, _WHITESPACE])
_GPT4O_WORDS = "|".join([_CASED_CONTRACTED_WORDS, _THREE_DIGITS, _PUNCTUATION, _WHITESPACE])
_YOUTU_WORDS = "|".join([_CASED_CONTRACTED_WORDS, DIGIT, _PUNCTUATION, _WHITESPACE])
_CASED_WORDS_BUT_HAN = _CASED_CONTRACTED_WORDS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
_KIMI_WORDS = "|".join([r"\p{Han}+", _CASED_WORDS_BUT_HAN, _THREE_DIGITS, _SIGNS, _WHITESPACE])

_SIGN_AND_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK3_WORDS = "|".join([_SIGN_AND_WORD, r" ?[\p{P}\p{S}]+[\r\n]*", _WHITESPACE])
_SPARK_WORDS = "|".join([_SIGN_AND_WORD, r" ?[\p{P}\p{S}]+", r"[\r\n]|\s+(?!\S)|\s+"])

# As they are published, the next patterns take time that grows with the square of a run of spaces or digits. These
# make the same cuts, but look ahead only from the start of a run.
_TRAILING_WHITESPACE = r"(?<!\s)\s++\z"
_JAIS2_WHITESPACE = "|".join(
    [r"(?<![^\S\r\n])\s*[\r\n]+", *(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s"]
)
_LEADING_DIGITS = r"\A\p{N}{1,2}(?=(?:\p{N}{3})*+\z)"  # what is left of a number after its groups of three
_THOUSANDS = (r"\p{N}+", _LEADING_DIGITS, _THREE_DIGITS)  # 1234567 is 1, 234 and 567
_NUMBER_THAT_ENDS_A_WORD = r"(?<!\d)\d++\b"

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_SIGNS = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_ASIAN_SCRIPTS = (
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff"
)
_CJK_PUNCTUATION = "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
_YOUTU_SCRIPTS = "|".join(["[\uac00-\ud7a3\u3131-\u318e]+", _CJK_PUNCTUATION, "[\u3105-\u312f]+", _HAN_AND_KANA])

PRETOKENIZERS = (
    Pretokenizer(
        (
            *("gpt-2", "mpt", "olmo", "phi-2", "jais", "gigachat", "mellum", "trillion", "exaone4", "a.x-4.0"),
            *("granite-docling", "modern-bert", "roberta-bpe"),
            *("jina-es", "jina-de", "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code"),
        ),
        (GPT2_WORDS,),
    ),
    Pretokenizer(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"),
        (DIGIT, GPT2_WORDS),
    ),
    Pretokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "falcon-h1", "midm-2.0", "lfm2", "jina-v5-nano"),
        (_LLAMA3_WORDS,),
        ignore_merges=True,
        adds_bos=True,
    ),
    Pretokenizer(("smaug-bpe", "dbrx", "chatglm-bpe"), (_LLAMA3_WORDS,)),
    Pretokenizer(("glm4", "glm5"), (_LLAMA3_WORDS,), ignore_merges=True),
    Pretokenizer(("minicpm5",), (_THREE_DIGITS, _LLAMA3_WORDS), ignore_merges=True),
    Pretokenizer(("jais-2",), ("|".join([_WORD, _THREE_DIGITS, _SIGNS, _JAIS2_WHITESPACE]),)),
    Pretokenizer(
        (
            *("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "kormo", "f2llmv2", "hunyuan", "solar-open"),
            *("grok-2", "bailingmoe", "bailingmoe2", "llada-moe"),
        ),
        (_QWEN2_WORDS,),
    ),
    Pretokenizer(("qwen35",), (_QWEN35_WORDS,)),
    Pretokenizer(("laguna",), (r"\n+", _QWEN2_WORDS)),
    Pretokenizer(("seed-coder",), (_SEED_WORDS,)),
    Pretokenizer(("ufakzeka",), (_UFAKZEKA_WORDS,)),
    Pretokenizer(("tekken",), (_TEKKEN_WORDS,), ignore_merges=True, adds_bos=True),
    Pretokenizer(("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"), (_GPT4O_WORDS,)),
    Pretokenizer(("granite-embed-multi-97m",), (_GPT4O_WORDS,), ignore_merges=True),
    Pretokenizer(("tiny_aya", "cohere2moe"), (_NUMBER_THAT_ENDS_A_WORD, _LEADING_DIGITS, _GPT4O_WORDS)),
    Pretokenizer(("youtu",), (_YOUTU_SCRIPTS, _YOUTU_WORDS), ignore_merges=True),
    Pretokenizer(("kimi-k2",), (_KIMI_WORDS,), ranks_by_id=True),
    Pretokenizer(("falcon",), (r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9][0-9][0-9]")),
    Pretokenizer(("deepseek-coder",), ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, DIGIT)),
    Pretokenizer(
        ("deepseek-llm",),
        (
            "[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            rf"\s?[{_DEEPSEEK_SIGNS}]+",
            _TRAILING_WHITESPACE,
            _DEEPSEEK_CJK,
            r"\p{N}+",
        ),
    ),
    Pretokenizer(
        ("deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"), (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3_WORDS)
    ),
    Pretokenizer(("spark2_5",), (_THREE_DIGITS, _HAN_AND_KANA, _SPARK_WORDS, DIGIT)),
    Pretokenizer(("afmoe",), (*_THOUSANDS, f"[{_ASIAN_SCRIPTS}]+", _DEEPSEEK3_WORDS)),
    Pretokenizer(("bloom", "poro-chat", "gpt3-finnish"), (_BLOOM_WORDS,)),
    Pretokenizer(("viking",), (_BLOOM_WORDS, DIGIT)),
    Pretokenizer(
        ("chameleon",),
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2_WORDS),
        adds_bos=True,
    ),
    Pretokenizer(("exaone-moe",), (_EXAONE_PHRASES,), cuts_at_spaces=False),
    Pretokenizer(("superbpe",), _THOUSANDS, cuts_at_spaces=False),
    # llama-server's default for a file from before the key existed. Here it has to be asked for.
    Pretokenizer(("default",), (r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def find_pretokenizer(name: str) -> Pretokenizer | None:
    """The pre-tokenizer that a value of tokenizer.ggml.pre selects, if it is a known one."""
    return next((pretokenizer for pretokenizer in PRETOKENIZERS if name in pretokenizer.names), None)
