"""Hides control tokens in a chat's messages, so that only the template's own markup can become control tokens.

Before rendering, the characters that open a control token in a message are swapped for masks. These are lone
surrogates, which no valid text holds. The rendered prompt is cut at its control tokens, and the characters are swapped
back in what lies between. So plain text is tokenised in the same runs as in the whole rendered string.
"""

import re

from treadle.workers.text.tokenizer import Tokenizer

_MASKS = range(0xDC00, 0xE000)  # low surrogates alone, so that JSON never joins two into a character
_JSON_ESCAPE = re.compile(r"\\\\|\\u(?P<code>[0-9a-fA-F]{4})")


class ControlTokenMasker:
    """Masks and unmasks the openers of one vocabulary: the characters with which its control tokens start."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._control_pattern = tokenizer.control_pattern
        openers = sorted({ord(text[0]) for text in tokenizer.vocabulary.control_tokens.values() if text})
        self._masks = dict(zip(openers, _MASKS, strict=False))  # by code point, as `str.translate` takes them
        # Templates compare words and trim spaces, so letters and spaces cannot be masked wherever they occur.
        self._symbol_masks = {
            opener: mask for opener, mask in self._masks.items() if not re.match(r"[\w\s]", chr(opener))
        }
        self._opener_or_escape = re.compile("|".join([*(re.escape(chr(opener)) for opener in openers), r"\\u"]))

    def needs_masks(self, text: str) -> bool:
        """Whether either of the two maskings could change the text."""
        return self._opener_or_escape.search(text) is not None

    def mask_control_tokens(self, text: str) -> str:
        """Mask the openers within each whole control token that the text spells."""
        return self._control_pattern.sub(lambda control_token: control_token[0].translate(self._masks), text)

    def mask_all_openers(self, text: str) -> str:
        """Mask every opener that is a symbol, and JSON's escapes of it too, since a template may decode them."""
        text = _JSON_ESCAPE.sub(self._mask_escape, text)
        for opener, mask in self._symbol_masks.items():  # On a long text, `translate` is a hundred times slower.
            text = text.replace(chr(opener), chr(mask))
        return text

    def unmask(self, text: str) -> str:
        if not text.isascii():
            for opener, mask in self._masks.items():
                text = text.replace(chr(mask), chr(opener))
        return text

    def _mask_escape(self, escape: re.Match[str]) -> str:
        mask = self._symbol_masks.get(int(escape["code"] or "0", 16))  # an escaped backslash has no code
        return chr(mask) if mask else escape[0]
