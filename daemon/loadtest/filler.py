"""Makes the random text of prompts, at an exact length in one server's tokens."""

from collections.abc import Awaitable, Callable
from random import Random

# Each word keeps its leading space, so that every common tokenizer splits between words and their lengths add up.
_TEXT = """a I the of and to in is it on at we he she they was had not but with from old new long small good little
high last time year day night house water world hand room door road city river light fire book name word work life home
table town field tree stone ship king child man woman friend mother father people story music paper window garden great
see go come take make find give tell know think keep turn open walk read hold then here never always again under over"""
WORDS = tuple(f" {word}" for word in _TEXT.split())
WORDS_PER_PROBE = 16


class FillerText:
    """Strings random words together to a given number of tokens."""

    def __init__(self, word_tokens: dict[str, int] | None = None) -> None:
        """`word_tokens` has each word's length in tokens. If it is left out, every word is one token."""
        self._word_tokens = word_tokens or dict.fromkeys(WORDS, 1)
        self._longest_word_tokens = max(self._word_tokens.values())
        self._endings = {0: ""}  # a text for each short length that words can add up to
        for length in range(1, 3 * self._longest_word_tokens + 1):
            for word, tokens in self._word_tokens.items():
                if length - tokens in self._endings:
                    self._endings[length] = self._endings[length - tokens] + word

    def generate(self, random: Random, tokens: int) -> str:
        """Draws words until few tokens are left, and then adds the ending that comes closest to those."""
        longest = self._longest_word_tokens
        ending_tokens = 0 if longest == 1 else 2 * longest
        words: list[str] = []
        tokens_left = tokens
        while tokens_left - ending_tokens >= longest:
            drawn = random.choices(WORDS, k=(tokens_left - ending_tokens) // longest)
            words += drawn
            tokens_left -= sum(map(self._word_tokens.__getitem__, drawn))
        closest_length = min(self._endings, key=lambda length: abs(length - tokens_left))
        return "".join(words) + self._endings[closest_length]


async def calibrate_filler(count_tokens: Callable[[str], Awaitable[int]]) -> FillerText:
    """Measures each word with a server's tokenizer. `count_tokens` gives a text's tokens, plus any constant.

    Words are measured singly only where a group of them is not one token a word, so most tokenizers need few calls.
    """
    overhead_tokens = await count_tokens("")
    word_tokens: dict[str, int] = {}
    for start in range(0, len(WORDS), WORDS_PER_PROBE):
        group = WORDS[start : start + WORDS_PER_PROBE]
        group_tokens = await count_tokens("".join(group)) - overhead_tokens
        if group_tokens == len(group):
            word_tokens |= dict.fromkeys(group, 1)
            continue
        for word in group:
            tokens = await count_tokens(word) - overhead_tokens
            word_tokens[word] = min(max(1, tokens), 3 * len(word))  # within reason, whatever the server says
    return FillerText(word_tokens)
